//! Axis maps: data that names the dimensions of a published model's tensors.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use serde::Deserialize;

use super::formula;
use super::rules::{AxisRule, Factor, Rule, malformed};
use crate::error::{Error, Result, ensure, err, list};
use crate::store::format::check_format;
use crate::store::json::read_text;
use crate::store::text::{quoted, shown};

macro_rules! shipped {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("shipped/", $name, ".toml")))),*] };
}

/// Each is named for the `model_type` that it describes.
const SHIPPED: [(&str, &str); 12] = shipped!(
    "bert",
    "distilbert",
    "gemma",
    "gemma2",
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "roberta",
    "t5",
    "xlm-roberta"
);

/// The names of a model family's axes, and where they stand in its tensors and its config.
///
/// Maps for the common families are built in, and are chosen by the config's `model_type`.
/// `docs/axis-maps.md` describes the format.
///
/// ```
/// let map: axtree::checkpoint::AxisMap = r#"
///     format = 1
///     axes = { vocab = { config = "vocab_size" }, embed = {} }
///     tensors = { "table.weight" = ["vocab", "embed"] }
/// "#
/// .parse()?;
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AxisMap {
    pub(crate) name: String,
    /// What tensor names may begin with, beyond the rules' own.
    pub(crate) prefixes: Vec<String>,
    /// Other endings of tensor names, each with the ending that the rules use.
    pub(crate) aliases: Vec<(String, String)>,
    /// The values of config keys that a config may leave out.
    pub(crate) defaults: Vec<(String, usize)>,
    pub(crate) axes: Vec<(String, AxisRule)>,
    pub(crate) rules: Vec<Arc<Rule>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: u64,
    extends: Option<String>,
    prefixes: Option<Vec<String>>,
    #[serde(default)]
    aliases: std::collections::BTreeMap<String, String>,
    #[serde(default)]
    defaults: std::collections::BTreeMap<String, usize>,
    #[serde(default)]
    axes: toml::Table,
    #[serde(default)]
    tensors: toml::Table,
}

impl AxisMap {
    /// Reads a map from a TOML file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&shown(path), &read_text(path)?).map_err(|error| error.context(shown(path)))
    }

    /// The built-in map for a `model_type`, such as `gpt2` or `llama`.
    pub fn builtin(model_type: &str) -> Result<Self> {
        let known = || list(SHIPPED.iter().map(|map| map.0));
        let (name, text) = SHIPPED.iter().find(|map| map.0 == model_type).ok_or_else(|| {
            err!(Checkpoint, "no axis map is built in for {}; there are {}", quoted(model_type), known())
        })?;
        Self::parse(name, text)
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let table: toml::Table = text.parse().map_err(|cause: toml::de::Error| {
            let before = &text.as_bytes()[..cause.span().map_or(0, |span| span.start.min(text.len()))];
            malformed(cause).context(format_args!("line {}", before.split(|&byte| byte == b'\n').count()))
        })?;
        // First of all, since a newer format may have any other keys.
        let format = table.get("format").and_then(toml::Value::as_integer).and_then(|format| format.try_into().ok());
        check_format(format.ok_or_else(|| err!(Checkpoint, "an axis map begins with `format = 1`"))?)?;
        let file: File = table.try_into().map_err(malformed)?;

        let mut map = file.extends.as_deref().map(Self::builtin).transpose()?.unwrap_or_default();
        map.name = name.into();
        map.prefixes = file.prefixes.unwrap_or(map.prefixes);
        map.aliases.splice(..0, file.aliases);
        map.defaults.splice(..0, file.defaults);
        for (name, value) in file.axes {
            let rule =
                value.try_into().map_err(|cause| malformed(cause).context(format_args!("axis {}", quoted(&name))))?;
            match map.axes.iter_mut().find(|axis| axis.0 == name) {
                Some(inherited) => inherited.1 = rule,
                None => map.axes.push((name, rule)),
            }
        }
        map.rules.retain(|inherited| !file.tensors.contains_key(&inherited.name));
        for (name, value) in file.tensors {
            let rule =
                Rule::parse(&name, value).map_err(|error| error.context(format_args!("tensor {}", quoted(&name))))?;
            map.rules.push(Arc::new(rule));
        }
        map.check().map(|()| map)
    }

    /// Catches a misspelt name, which would otherwise keep a tensor from being resized.
    fn check(&self) -> Result<()> {
        let declared = |axis: &str, user: &str| {
            ensure!(axis != "?", Checkpoint, "{} still has a draft's `?`; name that dimension's axis", quoted(user));
            ensure!(
                self.axis(axis).is_some(),
                Checkpoint,
                "{} uses {}, which is not in [axes]",
                quoted(user),
                quoted(axis)
            );
            Ok(())
        };
        for (name, axis) in &self.axes {
            ensure!(
                formula::is_name(name),
                Checkpoint,
                "{} is no name for an axis; use letters, digits and `_`",
                quoted(name)
            );
            for other in [&axis.same_as, &axis.follows, &axis.groups].into_iter().flatten() {
                declared(other, name)?;
                let leads = self.axis(other).is_some_and(|other| other.same_as.is_none() && other.follows.is_none());
                ensure!(
                    leads && other != name,
                    Checkpoint,
                    "{} depends on {}, which depends on an axis itself",
                    quoted(name),
                    quoted(other)
                );
            }
            axis.multiple_of.iter().try_for_each(|other| declared(other, name))?;
        }
        for rule in &self.rules {
            let Some(dims) = &rule.dims else { continue };
            let named = dims.iter().flatten().filter_map(Factor::axis);
            let axes: Vec<&str> = rule.pattern.stack_axes().chain(named).collect();
            for (position, axis) in axes.iter().enumerate() {
                declared(axis, &rule.name)?;
                ensure!(
                    !axes[..position].contains(axis),
                    Checkpoint,
                    "{} has {} twice; declare a second axis with `same_as`",
                    quoted(&rule.name),
                    quoted(axis)
                );
            }
            if let Some(axis) = rule.fills.keys().find(|axis| !axes.contains(&axis.as_str())) {
                return Err(err!(
                    Checkpoint,
                    "{} has a fill for {}, but not that axis",
                    quoted(&rule.name),
                    quoted(axis)
                ));
            }
            if let Some(tied) = &rule.tied {
                let alike = self.rule(tied).is_some_and(|other| other.dims == rule.dims && other.tied.is_none());
                ensure!(
                    alike,
                    Checkpoint,
                    "{} is tied to {}, which must be listed, untied, with the same axes",
                    quoted(&rule.name),
                    quoted(tied)
                );
            }
        }
        Ok(())
    }

    pub(crate) fn axis(&self, name: &str) -> Option<&AxisRule> {
        self.axes.iter().find(|axis| axis.0 == name).map(|axis| &axis.1)
    }

    /// The rule that the map lists under `name`, placeholders and all.
    pub(crate) fn rule(&self, name: &str) -> Option<&Arc<Rule>> {
        self.rules.iter().find(|rule| rule.name == name)
    }

    /// The rule for a stored tensor, and the numbers of its layers.
    pub(crate) fn find(&self, stored: &str) -> Option<(&Arc<Rule>, Vec<usize>)> {
        let alias =
            |(other, usual): &(String, String)| Some(format!("{}{usual}", stored.strip_suffix(other.as_str())?));
        let name = self.aliases.iter().find_map(alias).unwrap_or_else(|| stored.into());
        let bare = self.prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix.as_str()));
        bare.chain([name.as_str()]).find_map(|name| {
            let matches = self.rules.iter().filter_map(|rule| Some((rule, rule.pattern.matches(name)?)));
            // A name that is spelled out wins over a placeholder.
            matches.min_by_key(|found| found.1.len())
        })
    }
}

impl FromStr for AxisMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse("the given one", text.trim_start_matches('\u{feff}')).map_err(|error| error.context("axis map"))
    }
}
