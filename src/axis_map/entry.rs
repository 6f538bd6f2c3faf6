//! Helpers for deserializing the entries of an axis map.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::error::{Error, Result, err};
use crate::store::text::Plain;

/// Converts a TOML error to ours.
pub(super) fn malformed(cause: toml::de::Error) -> Error {
    err!(Checkpoint, "{}", Plain(cause.message()))
}

pub(super) fn read<T: DeserializeOwned>(value: toml::Value) -> Result<T> {
    value.try_into().map_err(malformed)
}

/// A list of strings, which a map may also write as a single string.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct StringList(pub Vec<String>);

impl<'de> Deserialize<'de> for StringList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(only) => Ok(Self(vec![only])),
            several => several
                .try_into()
                .map(Self)
                .map_err(|_| serde::de::Error::custom("expected a string or a list of strings")),
        }
    }
}

pub(super) fn string_list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    StringList::deserialize(deserializer).map(|list| list.0)
}
