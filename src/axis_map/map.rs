//! Axis maps: data that names the dimensions of a published model's tensors.

use std::path::Path;
use std::str::FromStr;

use super::check::check;
use super::library;
use super::resolve::{Variants, resolve};
use super::rules::Rules;
use super::source::{Section, Sections};
use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::store::json::read_text;
use crate::store::text::{quoted, shown};

/// The names of a model family's axes, and where they stand in its tensors and its config.
///
/// Maps for most of transformers' families are built in, and are chosen by the config's `model_type`.
/// `docs/axis-maps.md` describes the format.
///
/// ```
/// let map: axtree::checkpoint::AxisMap = r#"
///     format = 2
///     axes = { vocab = { config = "vocab_size" }, embed = {} }
///     tensors = { "table.weight" = ["vocab", "embed"] }
/// "#
/// .parse()?;
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AxisMap {
    name: String,
    sections: Vec<Section>,
}

impl AxisMap {
    /// Reads a map from a TOML file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&shown(path), &read_text(path)?).map_err(|error| error.context(shown(path)))
    }

    /// The built-in map for a `model_type`, such as `gpt2` or `llama`. If the variable `AXTREE_MAPS` names a folder,
    /// a file such as `llama.toml` there takes its place.
    pub fn builtin(model_type: &str) -> Result<Self> {
        let map = Self::named(model_type)?.ok_or_else(|| library::unknown(model_type))?;
        map.checked().map_err(|error| error.context(format_args!("the axis map {}", quoted(model_type))))
    }

    /// As [`builtin`](Self::builtin), with the checks left to [`rules`](Self::rules).
    pub(super) fn named(model_type: &str) -> Result<Option<Self>> {
        let mut sections = Sections::default();
        Ok(sections.add_named(model_type)?.then(|| Self { name: model_type.into(), sections: sections.list }))
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let mut sections = Sections::default();
        sections.add_text(text)?;
        Self { name: name.into(), sections: sections.list }.checked()
    }

    fn checked(self) -> Result<Self> {
        let config = ModelConfig::default();
        // Variants may exclude each other, so together they need only be well-formed.
        resolve(&self.name, &self.sections, &config, Variants::All)?;
        resolve(&self.name, &self.sections, &config, Variants::ThatHold)?.iter().try_for_each(check)?;
        Ok(self)
    }

    /// Whether the map has this axis for a model with this config.
    pub(crate) fn has_axis(&self, name: &str, config: &ModelConfig) -> bool {
        self.rules(config).is_ok_and(|rules| rules.is_some_and(|rules| rules.axis(name).is_some()))
    }

    /// What the map says of a model with this config, or `None` if its language model is of a type that has no map.
    pub(super) fn rules(&self, config: &ModelConfig) -> Result<Option<Rules>> {
        let rules = resolve(&self.name, &self.sections, config, Variants::ThatHold);
        let rules = rules.and_then(|rules| rules.iter().try_for_each(check).map(|()| rules));
        rules.map_err(|error| error.context(format_args!("the axis map ({})", self.name)))
    }
}

impl FromStr for AxisMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse("the given one", text.trim_start_matches('\u{feff}')).map_err(|error| error.context("axis map"))
    }
}
