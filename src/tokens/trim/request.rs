//! The request for a trim.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::corpus::CorpusProgress;
use crate::checkpoint::Resize;
use crate::error::Result;

/// The corpus and options for [`trim`](super::trim). See the example there.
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
    /// An empty request. Give it a corpus, a size, or a list of ids to keep.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the tokens that these files use. Each file is read only once, so it may be a pipe. The files are read as
    /// plain text, unless a [`field`](Self::field) is given.
    pub fn corpus(mut self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.files.extend(files.into_iter().map(Into::into));
        self
    }

    /// Reads the corpus as JSON Lines, with the text in this field. Call it again to read several fields. A dot
    /// descends into objects and through lists, as in `messages.content`.
    pub fn field(mut self, name: &str) -> Self {
        self.fields.push(name.into());
        self
    }

    /// Keeps exactly this many tokens. The corpus's most frequent tokens are preferred, and any remaining room is
    /// filled with the lowest ids.
    pub fn size(mut self, tokens: usize) -> Self {
        self.size = Some(tokens);
        self
    }

    /// Treats a token as unused if it occurs fewer than `count` times in the corpus.
    pub fn min_count(mut self, count: u64) -> Self {
        self.min_count = count;
        self
    }

    /// Writes the output with the options of `resize`, such as `force`, `dry_run` and an axis map. It may also change
    /// the vocabulary axis:
    ///
    /// - [`Keep`](crate::checkpoint::Change::Keep) lists token ids to keep, with or without a corpus.
    /// - A smaller size has the same effect as [`size`](Self::size).
    /// - [`MultipleOf`](crate::checkpoint::Change::MultipleOf) pads the trimmed vocabulary.
    pub fn resize(mut self, resize: Resize) -> Self {
        self.resize = resize;
        self
    }

    /// Calls `report` while the corpus is read, with the bytes read so far and the total. It may be called from any
    /// thread. If it returns an error, the trim stops.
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
