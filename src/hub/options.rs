//! What a caller can choose about a download.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::error::Result;

pub(super) type DownloadProgress = dyn Fn(&str, u64, u64) + Send + Sync;
type Check = dyn Fn(&Path) -> Result<()> + Send + Sync;

/// The choices of [`fetch_with`](super::fetch_with).
#[derive(Clone, Default)]
pub struct FetchOptions {
    pub(super) without_weights: bool,
    pub(super) report: Option<Arc<DownloadProgress>>,
    pub(super) check: Option<Arc<Check>>,
}

impl FetchOptions {
    /// Fetches all that the model needs, and reports no progress.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fetches the config, the tokenizer and the other small files only.
    #[must_use]
    pub fn without_weights(mut self) -> Self {
        self.without_weights = true;
        self
    }

    /// Calls `report` during downloads with a file's name, the bytes that have come, and its size.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.report = Some(Arc::new(report));
        self
    }

    /// Calls `check` before any weights are downloaded, and gives up with its error if it fails.
    ///
    /// `check` gets a temporary folder with the model's side files and its safetensors headers. The
    /// tensors' data in that folder may be zeros. It is not called if there are no weights to download.
    #[must_use]
    #[doc(hidden)]
    pub fn check_first(mut self, check: impl Fn(&Path) -> Result<()> + Send + Sync + 'static) -> Self {
        self.check = Some(Arc::new(check));
        self
    }
}

impl fmt::Debug for FetchOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchOptions").field("without_weights", &self.without_weights).finish_non_exhaustive()
    }
}
