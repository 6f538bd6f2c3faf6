//! The public type for axis maps.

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

/// An axis map: names the dimensions of a model family's tensors, and the config fields that hold their sizes.
///
/// Maps for most of transformers' model types are built in, and are chosen by the config's `model_type`. To make your
/// own, parse a string or [read](Self::read) a file. `docs/axis-maps.md` describes the format.
///
/// ```
/// use axtree::checkpoint::{AxisMap, inspect};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir()?;
/// # let model = folder.path();
/// # let header = r#"{"table.weight":{"dtype":"F32","shape":[3,2],"data_offsets":[0,24]}}"#;
/// # let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 24]].concat();
/// # std::fs::write(model.join("model.safetensors"), bytes)?;
/// # std::fs::write(model.join("config.json"), r#"{"vocab_size": 3, "hidden_size": 2}"#)?;
/// // `model` has the tensor `table.weight` of shape [3, 2], and the config {"vocab_size": 3, "hidden_size": 2}.
/// let map: AxisMap = r#"
///     format = 2
///     axes = { vocab = { config = "vocab_size" }, embed = { config = "hidden_size" } }
///     tensors = { "table.weight" = ["vocab", "embed"] }
/// "#
/// .parse()?;
/// assert_eq!(inspect(model, Some(&map))?.axes, [Axis::new("vocab", 3), Axis::new("embed", 2)]);
///
/// // Here each size matches only one config field, so a draft finds the same names.
/// assert!(inspect(model, None)?.draft_map().contains(r#""table.weight" = ["vocab", "embed"]"#));
///
/// assert!(AxisMap::model_types()?.contains(&"llama".into()));
/// assert!(AxisMap::builtin("llama").is_ok() && AxisMap::builtin("lama").is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AxisMap {
    name: String,
    sections: Vec<Section>,
}

impl AxisMap {
    /// Reads a map from a TOML file.
    ///
    /// # Errors
    ///
    /// - [`Io`](crate::ErrorKind::Io) if the file cannot be read.
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if it is not valid TOML, has a newer `format`, extends an unknown
    ///   map, or has a mistake such as an undeclared axis.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&shown(path), &read_text(path)?).map_err(|error| error.context(shown(path)))
    }

    /// The built-in map for a `model_type`, such as `gpt2` or `llama`. See the example of [`AxisMap`].
    ///
    /// If the environment variable `AXTREE_MAPS` points to a folder, a file such as `llama.toml` in it takes
    /// precedence.
    ///
    /// # Errors
    ///
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if there is no map for `model_type`, or if the one in
    ///   `AXTREE_MAPS` has a mistake.
    /// - [`Io`](crate::ErrorKind::Io) if the folder in `AXTREE_MAPS` cannot be read.
    pub fn builtin(model_type: &str) -> Result<Self> {
        let map = Self::named(model_type)?.ok_or_else(|| library::unknown(model_type))?;
        map.checked().map_err(|error| error.context(format_args!("the axis map {}", quoted(model_type))))
    }

    /// As [`builtin`](Self::builtin), but returns `None` for an unknown type, and leaves the checks to
    /// [`rules`](Self::rules).
    pub(super) fn named(model_type: &str) -> Result<Option<Self>> {
        let mut sections = Sections::default();
        Ok(sections.add_named(model_type)?.then(|| Self { name: model_type.into(), sections: sections.list }))
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let mut sections = Sections::default();
        sections.add_text(text)?;
        Self { name: name.into(), sections: sections.list }.checked()
    }

    /// Checks the map without a model, so that mistakes are reported when it is read.
    fn checked(self) -> Result<Self> {
        let config = ModelConfig::default();
        // Variants can exclude each other, so with all of them applied the map only has to parse.
        resolve(&self.name, &self.sections, &config, Variants::All)?;
        resolve(&self.name, &self.sections, &config, Variants::Matching)?.iter().try_for_each(check)?;
        Ok(self)
    }

    /// Whether the map has this axis for a model with this config.
    pub(crate) fn has_axis(&self, name: &str, config: &ModelConfig) -> bool {
        self.rules(config).is_ok_and(|rules| rules.is_some_and(|rules| rules.axis(name).is_some()))
    }

    /// Resolves and checks the map for a model with this config. Returns `None` if the model's language component has a
    /// type with no map.
    pub(super) fn rules(&self, config: &ModelConfig) -> Result<Option<Rules>> {
        let rules = resolve(&self.name, &self.sections, config, Variants::Matching);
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
