//! What a map says about one axis, and about one tensor.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::formula::Formula;
use super::pattern::Pattern;
use crate::error::{Error, Result, ensure, err};
use crate::store::text::{Plain, quoted};

pub(super) fn malformed(cause: toml::de::Error) -> Error {
    err!(Checkpoint, "{}", Plain(cause.message()))
}

/// An entry of `[axes]`. `docs/axis-maps.md` explains each field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AxisRule {
    pub config: Option<String>,
    pub also: Vec<String>,
    pub default: Option<Formula>,
    pub reserved: Option<Formula>,
    pub same_as: Option<String>,
    pub follows: Option<String>,
    pub groups: Option<String>,
    pub multiple_of: Option<String>,
    pub lists: BTreeMap<String, Vec<String>>,
    pub fill: Option<Filling>,
    pub keeps_outputs: bool,
    pub config_only: bool,
    pub fixed: Option<String>,
}

/// What new entries hold.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Filling {
    Mean,
    Normal,
    Constant(f64),
    /// The old entries over again, from the first.
    Copy,
    /// The last old entry.
    Last,
    Interpolate,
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
            _ => return Err(format!("{value} is no fill; there are mean, normal, zeros, copy, last, and numbers")),
        })
    }
}

/// A tensor that is not learned, and so is never filled.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Buffer {
    /// Ones on and below the diagonal of the last two dimensions.
    Causal,
    /// 0, 1, 2, … along the last dimension.
    Arange,
    Zeros,
    /// Values that can be copied into a new layer, but not rebuilt.
    Constant,
}

/// One of the sizes whose product is a dimension.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Factor {
    Axis(String),
    Number(usize),
}

impl Factor {
    pub fn axis(&self) -> Option<&str> {
        if let Self::Axis(name) = self { Some(name) } else { None }
    }
}

/// An entry of `[tensors]`.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// The pattern as text, without the map's prefix.
    pub name: String,
    pub pattern: Pattern,
    /// The factors of each dimension, slowest first. A rule for a saved tree may leave them out.
    pub dims: Option<Vec<Vec<Factor>>>,
    /// The name of the rule whose tensor this one equals.
    pub tied: Option<String>,
    pub buffer: Option<Buffer>,
    pub fills: BTreeMap<String, Filling>,
    /// The last layer's values stay last when layers are added, and its old place is filled.
    pub stays_last: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Fields {
    axes: Option<Vec<String>>,
    tied: Option<String>,
    buffer: Option<Buffer>,
    fill: BTreeMap<String, Filling>,
    stays_last: bool,
}

impl Rule {
    /// A rule that only names dimensions.
    pub fn plain(pattern: Pattern, dims: Vec<Vec<Factor>>) -> Self {
        let name = pattern.to_string();
        Self { name, pattern, dims: Some(dims), tied: None, buffer: None, fills: BTreeMap::new(), stays_last: false }
    }

    /// Whether the tensor has `axis`, in a dimension or as a stack.
    pub fn has(&self, axis: &str) -> bool {
        let mut named = self.dims.iter().flatten().flatten().filter_map(Factor::axis);
        named.any(|own| own == axis) || self.pattern.stack_axes().any(|own| own == axis)
    }

    pub(super) fn parse(name: &str, value: toml::Value) -> Result<Self> {
        let Fields { axes, tied, buffer, fill, stays_last } = match value {
            toml::Value::Array(_) => Fields { axes: Some(value.try_into().map_err(malformed)?), ..Fields::default() },
            _ => value.try_into().map_err(|cause| match malformed(cause) {
                error if name.contains('.') => error,
                error => err!(Checkpoint, "{error}; a name with dots needs quotes"),
            })?,
        };
        let dimension = |text: &String| {
            let factor = |part: &str| {
                ensure!(
                    !part.is_empty(),
                    Checkpoint,
                    "{} is no dimension; write `embed` or `head * head_dim`",
                    quoted(text)
                );
                Ok(part.parse().map_or_else(|_| Factor::Axis(part.into()), Factor::Number))
            };
            text.split('*').map(str::trim).map(factor).collect()
        };
        let dims: Option<Vec<_>> = axes.map(|axes| axes.iter().map(dimension).collect()).transpose()?;
        let least = match buffer {
            Some(Buffer::Causal) => 2,
            Some(Buffer::Arange) => 1,
            _ => 0,
        };
        ensure!(dims.as_ref().map_or(0, Vec::len) >= least, Checkpoint, "such a buffer has at least {least} `axes`");
        Ok(Self { name: name.into(), pattern: Pattern::parse(name)?, dims, tied, buffer, fills: fill, stays_last })
    }
}
