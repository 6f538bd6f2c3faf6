//! The description of one axis in an axis map.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::entry::string_list;
use super::formula::{Formula, Namespace};
use crate::folder::config::ConfigScope;

/// The purpose of an axis. Code checks the role, never the axis's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Vocab,
    Position,
    Layer,
    Mlp,
    Label,
    Head,
    KvHead,
    HeadDim,
    Embed,
    Expert,
    Image,
    TokenType,
}

impl Role {
    /// The role called `name`. An axis that declares no role gets the role of its own name.
    pub fn named(name: &str) -> Option<Self> {
        Self::deserialize(name.into_deserializer()).map_err(|_: serde::de::value::Error| ()).ok()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Vocab => "vocab",
            Self::Position => "position",
            Self::Layer => "layer",
            Self::Mlp => "mlp",
            Self::Label => "label",
            Self::Head => "head",
            Self::KvHead => "kv_head",
            Self::HeadDim => "head_dim",
            Self::Embed => "embed",
            Self::Expert => "expert",
            Self::Image => "image",
            Self::TokenType => "token_type",
        }
    }

    /// Whether the axis indexes a lookup table or a list of logits, whose entries do not affect each other.
    pub fn is_table(self) -> bool {
        matches!(self, Self::Vocab | Self::Position | Self::Label)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An entry of `[axes]`. `docs/axis-maps.md` explains each field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AxisRule {
    pub role: Option<Role>,
    /// The config keys that may hold the axis's size: alternative spellings, in order of preference.
    #[serde(deserialize_with = "string_list")]
    pub config: Vec<String>,
    pub also: Vec<String>,
    pub default: Option<Formula>,
    pub reserved: Option<Formula>,
    pub trailing: Option<Formula>,
    pub same_as: Option<String>,
    pub follows: Option<String>,
    pub groups: Option<String>,
    pub multiple_of: Option<String>,
    pub fill: Option<Filling>,
    pub keeps_outputs: bool,
    pub config_only: bool,
    pub warning: Option<String>,
    pub fixed: Option<String>,
    pub repeats: Option<String>,
    pub scaled: BTreeMap<String, Formula>,
    #[serde(deserialize_with = "string_list")]
    pub unnormed: Vec<String>,
    #[serde(deserialize_with = "string_list")]
    pub head_norm: Vec<String>,
    /// Whether `widens` lists the axis in its map and in every map that mounts it. `None` until one of those has been
    /// read.
    #[serde(skip)]
    pub(super) widens: Option<bool>,
    #[serde(skip)]
    pub namespace: Namespace,
}

impl AxisRule {
    /// The config object that holds the axis's size.
    pub fn scope(&self) -> ConfigScope {
        self.config.first().map_or_else(|| self.namespace.scope.clone(), |key| ConfigScope::of(key).0)
    }

    /// Whether it has been verified that growing this width, using the map's norms, keeps the outputs.
    pub fn is_proved_to_widen(&self) -> bool {
        self.widens == Some(true)
    }

    /// Qualifies the rule's config keys, tensor names and axis names for the component that it is mounted in.
    pub(super) fn mount(&mut self, namespace: &Namespace, rename: &impl Fn(&mut String)) {
        self.config.iter_mut().chain(&mut self.also).for_each(|key| *key = namespace.scope.key(key));
        self.unnormed.iter_mut().chain(&mut self.head_norm).for_each(|name| *name = namespace.axis(name));
        self.scaled =
            std::mem::take(&mut self.scaled).into_iter().map(|(name, roots)| (namespace.axis(&name), roots)).collect();
        let sizes = [&mut self.default, &mut self.reserved, &mut self.trailing];
        for formula in sizes.into_iter().flatten().chain(self.scaled.values_mut()) {
            formula.namespace = namespace.clone();
        }
        [&mut self.same_as, &mut self.follows, &mut self.groups, &mut self.multiple_of]
            .into_iter()
            .flatten()
            .for_each(rename);
        self.namespace = namespace.clone();
    }
}

/// How new entries are initialized.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Filling {
    Mean,
    Normal,
    Constant(f64),
    /// Copies of the old entries, repeated in order from the first.
    Copy,
    /// Copies of the last old entry.
    Last,
    Interpolate,
    Sinusoid(Sinusoid),
}

/// The layout of a sinusoidal position embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sinusoid {
    /// Sines and cosines alternate.
    Alternating,
    /// The same frequencies, with all sines before all cosines.
    Halves,
    /// All sines before all cosines, with exponents that go up to exactly 1, as in Whisper.
    Inclusive,
}

impl TryFrom<toml::Value> for Filling {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        Ok(match (&value, value.as_str()) {
            (toml::Value::Integer(number), _) => Self::Constant(*number as f64),
            (toml::Value::Float(number), _) => Self::Constant(*number),
            (_, Some("mean")) => Self::Mean,
            (_, Some("normal")) => Self::Normal,
            (_, Some("zeros")) => Self::Constant(0.0),
            (_, Some("copy")) => Self::Copy,
            (_, Some("last")) => Self::Last,
            (_, Some("sinusoid")) => Self::Sinusoid(Sinusoid::Alternating),
            (_, Some("sinusoid_halves")) => Self::Sinusoid(Sinusoid::Halves),
            (_, Some("sinusoid_inclusive")) => Self::Sinusoid(Sinusoid::Inclusive),
            _ => {
                return Err(format!(
                    "{value} is not a fill; expected a number, or one of mean, normal, zeros, copy, last, sinusoid, \
                     sinusoid_halves and sinusoid_inclusive"
                ));
            }
        })
    }
}
