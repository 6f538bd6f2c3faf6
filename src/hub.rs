//! Models by their Hugging Face id.
//!
//! Files go into the cache that Python's `huggingface_hub` uses. `HF_TOKEN`, `HF_HOME`,
//! `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` mean what they mean there.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::checkpoint::files::{choose_weights, is_index, is_side_file, shard_names, stays_inside, weight_map};
use crate::checkpoint::json::JsonFile;
use crate::checkpoint::text::{Plain, quoted, shown};
use crate::error::{Error, Result, bail, ensure, err};

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// The choices of [`fetch_with`].
#[derive(Clone, Default)]
pub struct FetchOptions {
    without_weights: bool,
    report: Option<Arc<Report>>,
}

impl FetchOptions {
    /// Fetches all that the model needs, silently.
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
}

impl fmt::Debug for FetchOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchOptions").field("without_weights", &self.without_weights).finish_non_exhaustive()
    }
}

/// The local path of a model: `source` itself if it exists, and otherwise the folder of the hub id
/// `owner/name` or `owner/name@revision`, downloaded if need be.
///
/// The safetensors weights and the side files are fetched, and weights in other formats are not.
/// The folder belongs to a shared cache: do not write to it.
///
/// ```no_run
/// let folder = axtree::hub::fetch("distilbert/distilgpt2")?;
/// assert!(folder.join("config.json").exists());
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn fetch(source: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_with(source, &FetchOptions::new())
}

/// As [`fetch`], with choices.
pub fn fetch_with(source: impl AsRef<Path>, options: &FetchOptions) -> Result<PathBuf> {
    let source = source.as_ref();
    if source.symlink_metadata().is_ok() {
        return Ok(source.into());
    }
    let Some(id) = source.to_str().and_then(Id::parse) else {
        bail!(Io, "there is no file or folder {}", shown(source))
    };
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    if offline {
        let absent = || {
            err!(Io, "{} is neither a file, a folder nor in the hub cache, and HF_HUB_OFFLINE is set", shown(source))
        };
        return id.cached().ok_or_else(absent);
    }
    // The client blocks on a runtime of its own, which a thread of the caller's runtime may not do.
    let fetched = std::thread::scope(|scope| scope.spawn(|| id.download(options)).join());
    fetched.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Id<'a> {
    repository: &'a str,
    revision: &'a str,
}

impl<'a> Id<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let fits = repository.split('/').count() <= 2 && repository.split('/').all(is_name);
        (fits && !repository.ends_with(".safetensors") && stays_inside(revision))
            .then_some(Self { repository, revision })
    }

    fn cache(&self) -> PathBuf {
        hf_hub::resolve_cache_dir().join(format!("models--{}", self.repository.replace('/', "--")))
    }

    fn cached(&self) -> Option<PathBuf> {
        let commit = std::fs::read_to_string(self.cache().join("refs").join(self.revision));
        let folder = self.cache().join("snapshots").join(commit.as_deref().map_or(self.revision, str::trim));
        folder.is_dir().then_some(folder)
    }

    fn download(&self, options: &FetchOptions) -> Result<PathBuf> {
        let (owner, name) = hf_hub::split_id(self.repository);
        let client = HFClient::builder().retry_max_attempts(2).build_sync().map_err(|cause| self.failure(cause))?;
        let repository = client.model(owner, name);
        let info = match repository.info().revision(self.revision).send() {
            Err(cause @ HFError::Request { .. }) => return self.cached().ok_or_else(|| self.failure(cause)),
            info => info.map_err(|cause| self.failure(cause))?,
        };
        let commit = info.sha.filter(|sha| !sha.is_empty() && sha.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let commit = commit.ok_or_else(|| err!(Io, "the hub names no commit for {}", self.repository))?;
        let names: Vec<String> = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        let get = |name: &str| self.download_file(&repository, &commit, name, options);

        if !options.without_weights {
            let entry = choose_weights(&names).map_err(|error| error.context(self.repository))?;
            let path = get(entry)?;
            if is_index(entry) {
                let listed = weight_map(&JsonFile::read(&path)?).map_err(|error| error.context(shown(&path)))?;
                shard_names(&listed).iter().try_for_each(|shard| get(shard).map(drop))?;
            }
        }
        names.iter().filter(|name| is_side_file(name)).try_for_each(|name| get(name).map(drop))?;
        if commit != self.revision {
            self.remember(&commit)?;
        }
        Ok(self.cache().join("snapshots").join(commit))
    }

    fn download_file(
        &self,
        repository: &HFRepositorySync<RepoTypeModel>,
        commit: &str,
        name: &str,
        options: &FetchOptions,
    ) -> Result<PathBuf> {
        ensure!(stays_inside(name), Io, "the hub lists {}, which is outside the model's folder", quoted(name));
        let progress = options.report.clone().map(|report| Progress::new(Reporter { name: name.into(), report }));
        loop {
            match repository.download_file().filename(name).revision(commit).maybe_progress(progress.clone()).send() {
                // Another process is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => {}
                result => return result.map_err(|cause| self.failure(cause)),
            }
        }
    }

    /// Notes which commit the revision was, for use offline.
    fn remember(&self, commit: &str) -> Result<()> {
        let path = self.cache().join("refs").join(self.revision);
        if std::fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        let mut output = crate::checkpoint::output::Output::begin(&path, 0)?;
        output.create(None, commit.len() as u64)?.write_at(0, commit.as_bytes())?;
        output.commit(true)
    }

    fn failure(&self, cause: HFError) -> Error {
        let Self { repository, revision } = self;
        let error = match &cause {
            HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => err!(
                Io,
                "{repository} is not a file or folder, and the hub has no such model, or no revision {} of it, that \
                 you may read; a private or gated model needs HF_TOKEN",
                quoted(revision)
            ),
            HFError::RevisionNotFound { .. } => err!(Io, "{repository} has no revision {}", quoted(revision)),
            _ => {
                err!(Io, "{repository} is not a file or folder, and fetching it failed: {}", Plain(&cause.to_string()))
            }
        };
        error.caused_by(cause)
    }
}

struct Reporter {
    name: String,
    report: Arc<Report>,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| (self.report)(&self.name, file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (self.report)(&self.name, *bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
