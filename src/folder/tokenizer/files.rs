//! The names of a tokenizer's files, and reading them.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::store::json::{JsonFile, read_text};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
pub(crate) const ADDED: &str = "added_tokens.json";

/// The key of [`TOKENIZER`] that lists added tokens.
pub(crate) const ADDED_TOKENS: &str = "added_tokens";
/// The key of [`CONFIG`] that maps ids to added tokens.
pub(crate) const DECODER: &str = "added_tokens_decoder";

/// The tokenizer files of one folder, any of which may be missing. A broken link is an error, not a missing file.
pub(crate) struct TokenizerFiles(PathBuf);

impl TokenizerFiles {
    pub fn new(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn json(&self, name: &str) -> Result<Option<JsonFile>> {
        self.read(name, JsonFile::read)
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.read(name, read_text)
    }

    /// Reads a file with `reader`, or returns `None` if it does not exist.
    pub fn read<T>(&self, name: &str, reader: fn(&Path) -> Result<T>) -> Result<Option<T>> {
        let path = self.path(name);
        path.symlink_metadata().is_ok().then(|| reader(&path)).transpose()
    }
}
