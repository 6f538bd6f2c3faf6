//! Which of a repository's files are fetched.

use std::path::Path;

use crate::error::Result;
use crate::folder::CONFIG;
use crate::folder::files::is_side_file;
use crate::store::json::JsonFile;
use crate::store::text::shown;
use crate::store::weights::{shard_names, weight_map};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileSelection {
    /// The weights and the side files.
    Model,
    /// The config, the tokenizer and the other small files.
    SideFiles,
    /// The weights and the config.
    Weights,
}

impl FileSelection {
    pub fn has_weights(self) -> bool {
        self != Self::SideFiles
    }

    /// Whether the selection includes `name` as a side file. Weights and their index are chosen separately.
    pub fn has_side_file(self, name: &str) -> bool {
        if self == Self::Weights { name == CONFIG } else { is_side_file(name) && !is_in_training_checkpoint(name) }
    }
}

/// Whether a file is inside a folder in which transformers' `Trainer` saved an intermediate checkpoint.
fn is_in_training_checkpoint(name: &str) -> bool {
    name.split('/').rev().skip(1).any(|folder| folder.starts_with("checkpoint-") || folder == "last-checkpoint")
}

/// Whether a file is only documentation, so that a model is complete without it.
pub(super) fn is_document(name: &str) -> bool {
    name.ends_with(".md") || name.starts_with("LICENSE") || name.starts_with("NOTICE")
}

/// The file names of the shards that the index at `path` lists.
pub(super) fn shards_of(path: &Path) -> Result<Vec<String>> {
    Ok(shard_names(&weight_map(&JsonFile::read(path)?).map_err(|error| error.context(shown(path)))?))
}
