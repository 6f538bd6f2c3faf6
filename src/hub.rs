//! Models by their Hugging Face id.
//!
//! Files go into the cache that Python's `huggingface_hub` uses. `HF_TOKEN`, `HF_HOME`,
//! `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` mean what they mean there.

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::checkpoint::{self, AxisMap, Summary};
use crate::error::{Error, Result, bail, err};
use crate::folder::CONFIG;
use crate::folder::files::is_side_file;
use crate::store::header::MAX_HEADER_BYTES;
use crate::store::json::JsonFile;
use crate::store::output::{Output, parent};
use crate::store::text::{Plain, quoted, shown};
use crate::store::weights::{choose_weights, is_index, shard_names, stays_inside, weight_map};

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
    reach(source.as_ref(), |path| Ok(path.into()), |remote| remote.download(options))
}

/// As [`checkpoint::inspect`], for a path or a hub id. Of weights that are not in the cache, only the
/// headers are fetched.
pub fn inspect(source: impl AsRef<Path>, map: Option<&AxisMap>) -> Result<Summary> {
    reach(
        source.as_ref(),
        |path| checkpoint::inspect(path, map),
        |remote| {
            let folder = tempfile::tempdir().map_err(|cause| Error::io("write in", &std::env::temp_dir(), cause))?;
            remote.outline(folder.path())?;
            checkpoint::inspect(folder.path(), map).map_err(|error| error.context(remote.id.repository))
        },
    )
}

/// Calls `local` with a path that exists or, where the hub is out of reach, with the cached model.
/// Otherwise calls `remote`.
fn reach<T: Send>(
    source: &Path,
    local: impl FnOnce(&Path) -> Result<T> + Send,
    remote: impl FnOnce(&Remote) -> Result<T> + Send,
) -> Result<T> {
    if source.symlink_metadata().is_ok() {
        return local(source);
    }
    let Some(id) = source.to_str().and_then(Id::parse) else {
        bail!(Io, "there is no file or folder {}", shown(source))
    };
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(is_on) {
        let absent =
            || err!(Io, "{} is not a file or folder, nor in the hub cache, and HF_HUB_OFFLINE is set", shown(source));
        return local(&id.cached().ok_or_else(absent)?);
    }
    let work = || match Remote::connect(id) {
        Ok(connected) => remote(&connected),
        Err(cause @ HFError::Request { .. }) => local(&id.cached().ok_or_else(|| id.failure(cause))?),
        Err(cause) => Err(id.failure(cause)),
    };
    // The client blocks on a runtime of its own, which a thread of the caller's runtime may not do.
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[derive(Clone, Copy)]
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

    /// Notes which commit the revision was, for use offline.
    fn remember(&self, commit: &str) -> Result<()> {
        let path = self.cache().join("refs").join(self.revision);
        if std::fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        let mut output = Output::begin(&path, 0)?;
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

/// One commit of a model on the hub.
struct Remote<'a> {
    id: Id<'a>,
    repository: HFRepositorySync<RepoTypeModel>,
    commit: String,
    names: Vec<String>,
}

impl<'a> Remote<'a> {
    fn connect(id: Id<'a>) -> Result<Self, HFError> {
        let (owner, name) = hf_hub::split_id(id.repository);
        let repository = HFClient::builder().retry_max_attempts(2).build_sync()?.model(owner, name);
        let info = repository.info().revision(id.revision).send()?;
        let commit = info.sha.filter(|sha| !sha.is_empty() && sha.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let commit = commit.ok_or_else(|| HFError::Other("the hub names no commit for it".into()))?;
        let names = info.siblings.into_iter().flatten().map(|file| file.rfilename).filter(|name| stays_inside(name));
        Ok(Self { id, repository, commit, names: names.collect() })
    }

    fn snapshot(&self) -> PathBuf {
        self.id.cache().join("snapshots").join(&self.commit)
    }

    /// The index, if there is one, which is fetched; and the safetensors files.
    fn weights(&self, options: &FetchOptions) -> Result<(Option<&str>, Vec<String>)> {
        let entry = choose_weights(&self.names).map_err(|error| error.context(self.id.repository))?;
        if !is_index(entry) {
            return Ok((None, vec![entry.into()]));
        }
        let path = self.download_file(entry, options)?;
        let listed = weight_map(&JsonFile::read(&path)?).map_err(|error| error.context(shown(&path)))?;
        Ok((Some(entry), shard_names(&listed)))
    }

    fn download(&self, options: &FetchOptions) -> Result<PathBuf> {
        let weights = if options.without_weights { Vec::new() } else { self.weights(options)?.1 };
        for name in weights.iter().chain(self.names.iter().filter(|name| is_side_file(name))) {
            self.download_file(name, options)?;
        }
        if self.commit != self.id.revision {
            self.id.remember(&self.commit)?;
        }
        Ok(self.snapshot())
    }

    fn download_file(&self, name: &str, options: &FetchOptions) -> Result<PathBuf> {
        let progress = options.report.clone().map(|report| Progress::new(Reporter { name: name.into(), report }));
        loop {
            let request = self.repository.download_file().filename(name).revision(&self.commit);
            match request.maybe_progress(progress.clone()).send() {
                // Another process is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => {}
                result => return result.map_err(|cause| self.id.failure(cause)),
            }
        }
    }

    /// Makes `folder` look like the model to a reader of headers. The weights in it are holes.
    fn outline(&self, folder: &Path) -> Result<()> {
        let (options, failed) = (FetchOptions::new(), |cause| Error::io("write in", folder, cause));
        let (index, shards) = self.weights(&options)?;
        let config = self.names.iter().map(String::as_str).find(|name| *name == CONFIG);
        for name in index.into_iter().chain(config).chain(shards.iter().map(String::as_str)) {
            let path = folder.join(name);
            std::fs::create_dir_all(parent(&path)).map_err(failed)?;
            if !name.ends_with(".safetensors") || self.snapshot().join(name).exists() {
                let cached = std::path::absolute(self.download_file(name, &options)?);
                cached.and_then(|cached| std::os::unix::fs::symlink(cached, path)).map_err(failed)?;
                continue;
            }
            let start = |len: u64| {
                let request = self.repository.download_file_to_bytes().filename(name).revision(&self.commit);
                request.range(0..len).send().map_err(|cause| self.id.failure(cause))
            };
            let mut bytes = start(8)?;
            // A server that takes no ranges has sent the whole file.
            if let Ok(length) = <[u8; 8]>::try_from(&bytes[..]) {
                bytes = start(8 + u64::from_le_bytes(length).min(MAX_HEADER_BYTES))?;
            }
            let metadata = self.repository.get_file_metadata().filepath(name).revision(&self.commit).send();
            let len = metadata.map_err(|cause| self.id.failure(cause))?.file_size.max(bytes.len() as u64);
            let write = |mut file: std::fs::File| file.write_all(&bytes).and_then(|()| file.set_len(len));
            std::fs::File::create(path).and_then(write).map_err(failed)?;
        }
        Ok(())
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
