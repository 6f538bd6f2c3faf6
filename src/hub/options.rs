//! The options of a download.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::error::Result;

/// Takes a file's name, the bytes received so far, and the file's size.
pub(super) type DownloadProgress = dyn Fn(&str, u64, u64) + Send + Sync;
type PreflightCheck = dyn Fn(&Path) -> Result<()> + Send + Sync;

/// The options of [`fetch_with`](super::fetch_with).
///
/// ```no_run
/// use axtree::hub::{FetchOptions, fetch_with};
///
/// let options = FetchOptions::new()
///     .without_weights()
///     .on_progress(|name, received, size| eprintln!("{name}: {received} of {size} bytes"));
/// let folder = fetch_with("distilbert/distilgpt2", &options)?;
/// assert!(folder.join("tokenizer.json").exists());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct FetchOptions {
    pub(super) without_weights: bool,
    pub(super) report: Option<Arc<DownloadProgress>>,
    pub(super) check: Option<Arc<PreflightCheck>>,
}

impl FetchOptions {
    /// The default options, which fetch the whole model and report no progress.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fetches only the config, the tokenizer and the other small files. See the example of [`FetchOptions`].
    #[must_use]
    pub fn without_weights(mut self) -> Self {
        self.without_weights = true;
        self
    }

    /// Calls `report` during each download with the file's name, the bytes received so far, and the file's size. See
    /// the example of [`FetchOptions`].
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.report = Some(Arc::new(report));
        self
    }

    /// Calls `check` before any weights are downloaded. If it returns an error, the fetch fails with that error.
    ///
    /// `check` gets a temporary folder with the model's side files and safetensors headers. The tensor data in that
    /// folder may be zeros. It is not called if there are no weights to download.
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
