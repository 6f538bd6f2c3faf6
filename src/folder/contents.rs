//! Deciding which files of a model folder are copied into a modified model.

use std::collections::HashSet;

use serde_json::Value;

use super::CONFIG;
use super::files::{files_under, is_extra_weights, is_other_weights};
use crate::error::Result;
use crate::store::header::Header;
use crate::store::json::JsonFile;
use crate::store::weights::{Weights, is_training_state};

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The config of a model in Meta's or Mistral's native format, whose weights are named `consolidated.*`.
pub(crate) const PARAMS: &str = "params.json";

/// The paths in a model's folder, apart from its weights and their index.
#[derive(Default)]
pub(crate) struct FolderContents {
    pub copied: Vec<String>,
    /// Other formats of the model, which would be stale, and the files that describe them. They are followed by
    /// everything that [`files_under`] skips.
    pub left_out: Vec<String>,
}

impl FolderContents {
    pub fn of(weights: &Weights) -> Result<Self> {
        if !weights.is_folder {
            return Ok(Self::default());
        }
        let (mut names, skipped) = files_under(&weights.path)?;
        names.retain(|name| !weights.has_file(name));
        let is_stale = |name: &&String| is_other_weights(name) || (is_extra_weights(name) && !adds_to(weights, name));
        let stale: HashSet<String> = names.iter().filter(is_stale).cloned().collect();
        let other_models = folders_of_other_models(&names, &stale);
        let has_adapter =
            is_adapter(weights) || names.iter().any(|name| name == ADAPTER_WEIGHTS && !stale.contains(name));
        let is_left_out = |name: &String| match name.as_str() {
            // If this file were copied alone, transformers would look for the adapter's weights.
            ADAPTER_CONFIG => !has_adapter,
            PARAMS => {
                let describes_stale_weights = || {
                    stale.iter().any(|name| name.starts_with("consolidated"))
                        || JsonFile::read(&weights.path.join(name)).is_ok_and(|file| states_sizes(&file))
                };
                !is_consolidated(weights) && describes_stale_weights()
            }
            _ => stale.contains(name) || folders_above(name).any(|folder| other_models.contains(folder)),
        };
        let (mut left_out, copied): (Vec<_>, Vec<_>) = names.into_iter().partition(is_left_out);
        left_out.extend(skipped);
        Ok(Self { copied, left_out })
    }
}

/// Whether these are the weights of a PEFT adapter, and not of a whole model.
pub(crate) fn is_adapter(weights: &Weights) -> bool {
    weights.shards.iter().any(|shard| shard.name.starts_with("adapter_model"))
        || (weights.tensors().all(|tensor| tensor.entry.name.starts_with("base_model."))
            && weights.path.join(ADAPTER_CONFIG).exists())
}

fn is_consolidated(weights: &Weights) -> bool {
    weights.shards.iter().any(|shard| shard.name.starts_with("consolidated"))
}

/// Whether the safetensors file `name` is readable and has no tensor name in common with the model.
fn adds_to(weights: &Weights, name: &str) -> bool {
    let header = Header::open(&weights.path.join(name));
    header.is_ok_and(|header| header.tensors.iter().all(|tensor| weights.get(&tensor.entry.name).is_none()))
}

/// Whether a [`PARAMS`] file describes a model. People also save a run's hyperparameters under that name.
pub(crate) fn states_sizes(params: &JsonFile) -> bool {
    ["dim", "n_layers"].iter().all(|key| params.get::<Value>(&[key]).is_some())
}

/// The subfolders that hold `stale` weights together with a config or training state, such as `checkpoint-500`.
fn folders_of_other_models(names: &[String], stale: &HashSet<String>) -> HashSet<String> {
    let with_weights: HashSet<&str> = stale.iter().filter_map(|name| Some(name.rsplit_once('/')?.0)).collect();
    let describes_weights = |name: &str| [CONFIG, PARAMS].contains(&name) || is_training_state(name);
    let described = names.iter().filter_map(|name| name.rsplit_once('/')).filter(|(_, name)| describes_weights(name));
    described.map(|(folder, _)| folder).filter(|folder| with_weights.contains(folder)).map(String::from).collect()
}

fn folders_above(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}
