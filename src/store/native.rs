//! The safetensors metadata that describes a saved tree: its axis names, its stacks and its random keys.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::json;

use super::format::{FORMAT, check_format};
use super::header::HeaderMetadata;
use super::text::{Plain, quoted, shown};
use super::weights::Weights;
use crate::error::{Result, err};

const FORMAT_KEY: &str = "axtree.format";
const AXES_KEY: &str = "axtree.axes";
const SIZES_KEY: &str = "axtree.sizes";
const KEYS_KEY: &str = "axtree.keys";
const ZEROS_KEY: &str = "axtree.zeros";
const SETTINGS_KEY: &str = "axtree.settings";

/// The metadata of a checkpoint that axtree saved. Its keys are path patterns, such as `blocks.{layer}.weight`.
#[derive(Clone, Debug, Default)]
pub(crate) struct TreeMetadata {
    /// For each leaf, the names of its tensors' dimensions.
    pub axes: BTreeMap<String, Vec<String>>,
    /// For each stack and each `Axis` field, the axis's name and size.
    pub sizes: BTreeMap<String, (String, usize)>,
    /// The leaves that are random keys.
    pub keys: BTreeSet<String>,
    /// The leaves whose new entries are always zeros, whatever fill is requested, such as an optimizer's moments.
    pub zeros: BTreeSet<String>,
    /// For each optimizer, the settings that it ran with, as text.
    pub settings: BTreeMap<String, BTreeMap<String, String>>,
}

impl TreeMetadata {
    /// Reads the metadata of `weights`, or returns `None` if axtree did not save them.
    pub fn of(weights: &Weights) -> Result<Option<Self>> {
        let mut shard_metadata = weights.shards.iter().filter_map(|shard| shard.header.metadata.as_ref());
        let with_format = shard_metadata.find(|metadata| metadata.contains_key(FORMAT_KEY));
        with_format.map(Self::read).transpose().map_err(|error| error.context(shown(&weights.path)))
    }

    fn read(metadata: &HeaderMetadata) -> Result<Self> {
        fn field<T: DeserializeOwned + Default>(metadata: &HeaderMetadata, key: &str) -> Result<T> {
            let Some(text) = metadata.get(key).and_then(|value| value.as_str()) else { return Ok(T::default()) };
            serde_json::from_str(text).map_err(|cause| {
                err!(Checkpoint, "the metadata entry {} is damaged: {}", quoted(key), Plain(&cause.to_string()))
            })
        }
        check_format(field(metadata, FORMAT_KEY)?, FORMAT)?;
        Ok(Self {
            axes: field(metadata, AXES_KEY)?,
            sizes: field(metadata, SIZES_KEY)?,
            keys: field(metadata, KEYS_KEY)?,
            zeros: field(metadata, ZEROS_KEY)?,
            settings: field(metadata, SETTINGS_KEY)?,
        })
    }

    /// Updates the sizes in `metadata`, if it records any.
    pub fn update(&self, metadata: &mut HeaderMetadata) {
        if let Some(sizes) = metadata.get_mut(SIZES_KEY) {
            *sizes = json!(self.sizes).to_string().into();
        }
    }

    /// Writes these entries into `metadata`, and keeps its other entries.
    pub fn write(&self, metadata: &mut HeaderMetadata) {
        let fields = [
            (FORMAT_KEY, json!(FORMAT)),
            (AXES_KEY, json!(self.axes)),
            (SIZES_KEY, json!(self.sizes)),
            (KEYS_KEY, json!(self.keys)),
            (ZEROS_KEY, json!(self.zeros)),
        ];
        metadata.extend(fields.map(|(key, value)| (key.to_owned(), value.to_string().into())));
        if !self.settings.is_empty() {
            metadata.insert(SETTINGS_KEY.into(), json!(self.settings).to_string().into());
        }
    }
}
