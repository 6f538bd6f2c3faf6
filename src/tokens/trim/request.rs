//! What a trim is asked to do.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::corpus::CorpusProgress;
use crate::checkpoint::Resize;
use crate::error::Result;

/// The corpus and the choices of [`trim`](super::trim).
#[derive(Clone, Default)]
#[must_use]
pub struct Trim {
    pub(super) files: Vec<PathBuf>,
    pub(super) fields: Vec<String>,
    pub(super) size: Option<usize>,
    pub(super) min_count: u64,
    pub(super) resize: Resize,
    pub(super) progress: Option<Arc<CorpusProgress>>,
}

impl Trim {
    /// No corpus yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the tokens that these files use. Each is read once, so it may be a pipe. They are plain text,
    /// unless a [`field`](Self::field) is named.
    pub fn corpus(mut self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.files.extend(files.into_iter().map(Into::into));
        self
    }

    /// Reads the corpus as JSON Lines, with texts in this field. It may be called for several. Dots lead into objects
    /// and through lists, as in `messages.content`.
    pub fn field(mut self, name: &str) -> Self {
        self.fields.push(name.into());
        self
    }

    /// Keeps exactly this many tokens: those that the corpus uses most, and if there is room, the tokenizer's first.
    pub fn size(mut self, tokens: usize) -> Self {
        self.size = Some(tokens);
        self
    }

    /// Takes a token to be unused if the corpus has it fewer times than this.
    pub fn min_count(mut self, count: u64) -> Self {
        self.min_count = count;
        self
    }

    /// Writes the output with the choices of `resize`, such as `force`, `dry_run` and an axis map. Of its changes to
    /// the vocabulary, [`Keep`](crate::checkpoint::Change::Keep) names tokens to keep, with or without a corpus; a
    /// smaller size is as [`size`](Self::size); and [`MultipleOf`](crate::checkpoint::Change::MultipleOf) pads the
    /// result.
    pub fn resize(mut self, resize: Resize) -> Self {
        self.resize = resize;
        self
    }

    /// Calls `report` while the corpus is read, from any thread, with the bytes done and their total. An error from
    /// it stops the trim.
    pub fn on_progress(mut self, report: impl Fn(u64, u64) -> Result<()> + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for Trim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trim")
            .field("corpus", &self.files)
            .field("fields", &self.fields)
            .field("size", &self.size)
            .field("min_count", &self.min_count)
            .field("resize", &self.resize)
            .finish_non_exhaustive()
    }
}
