//! Reading one entry of a map's tables.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::error::{Error, Result, err};
use crate::store::text::Plain;

pub(super) fn malformed(cause: toml::de::Error) -> Error {
    err!(Checkpoint, "{}", Plain(cause.message()))
}

pub(super) fn read<T: DeserializeOwned>(value: toml::Value) -> Result<T> {
    value.try_into().map_err(malformed)
}

/// A text, or a list of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Texts(pub Vec<String>);

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(only) => Ok(Self(vec![only])),
            several => {
                several.try_into().map(Self).map_err(|_| serde::de::Error::custom("expected a text or a list of texts"))
            }
        }
    }
}

pub(super) fn texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Texts::deserialize(deserializer).map(|texts| texts.0)
}
