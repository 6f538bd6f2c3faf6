//! One commit of a model on the hub: fetching its files, or only their headers.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::cache::{CommitFiles, ListedFile, ModelCache, size_of_file};
use super::client::{HubClient, RequestKind, Retries, RetryPolicy};
use super::download::RemoteFile;
use super::failure::RequestFailure;
use super::id::{ModelId, is_hexadecimal};
use super::notice::notify;
use super::options::{DownloadProgress, FetchOptions};
use super::selection::{FileSelection, shards_of};
use crate::error::{Error, Result};
use crate::store::text::{quoted, shown};
use crate::store::weights::{choose_weights, is_index};

/// The characters to escape in one segment of a URL's path, and in a whole path.
const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const IN_PATH: &AsciiSet = &IN_SEGMENT.remove(b'/');
const MAX_INFO_BYTES: u64 = 64 << 20;

/// The fields that we use of the hub's description of a model.
#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

/// The hub's term for a file of a repository.
#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// A model on the hub, resolved to one commit.
pub(super) struct RemoteModel<'a> {
    id: ModelId<'a>,
    cache: &'a ModelCache,
    client: HubClient,
    /// Applies to requests for a file's metadata. Downloads are always retried.
    retry_policy: RetryPolicy,
    commit: String,
    listing: CommitFiles,
}

impl<'a> RemoteModel<'a> {
    /// Asks the hub which commit the revision refers to, and which files that commit has.
    pub fn connect(id: ModelId<'a>, cache: &'a ModelCache, retry_policy: RetryPolicy) -> Result<Self, RequestFailure> {
        let client = HubClient::new()?;
        let path = format!("api/models/{}/revision/{}", id.repository, utf8_percent_encode(id.revision, IN_SEGMENT));
        let body = Retries::new(retry_policy)
            .run(|| client.send(RequestKind::Json, &path, "the model")?.bytes(MAX_INFO_BYTES))?;
        let Some(info) = serde_json::from_slice::<ModelInfo>(&body).ok().filter(|info| is_hexadecimal(&info.sha))
        else {
            let problem = "the hub's response lacks the model's commit and file list; check HF_ENDPOINT and any proxy";
            return Err(RequestFailure::Malformed(problem.into()));
        };
        let cached_listing = cache.listing(&info.sha).unwrap_or_default();
        let listed = |Sibling { rfilename }| {
            let size = cached_listing.size(&rfilename);
            (rfilename, ListedFile { size })
        };
        let listing = CommitFiles { files: info.siblings.into_iter().map(listed).collect() };
        let retry_policy = if retry_policy == RetryPolicy::Never { retry_policy } else { RetryPolicy::Always };
        Ok(Self { id, cache, client, retry_policy, commit: info.sha, listing })
    }

    /// Fetches the files of `selection`, and returns their snapshot folder in the cache.
    pub fn download(&mut self, selection: FileSelection, options: &FetchOptions) -> Result<PathBuf, RequestFailure> {
        let report = options.report.as_deref();
        let (weights, small_files): (Vec<_>, Vec<_>) =
            self.files(selection)?.into_iter().partition(|name| is_safetensors(name));
        small_files.iter().try_for_each(|name| self.fetch(name, report))?;
        let are_cached = weights.iter().map(|name| self.is_cached(name)).collect::<Result<Vec<_>, _>>()?;
        if let Some(check) = options.check.as_ref().filter(|_| are_cached.contains(&false)) {
            self.with_header_only_copy(selection, |folder| check(folder))?;
        }
        weights.iter().try_for_each(|name| self.fetch(name, report))?;
        // The revision is updated last, so that an interrupted download leaves it at its earlier, complete snapshot.
        let would_hide_weights =
            !selection.has_weights() && self.cache.complete_snapshot(self.id.revision, FileSelection::Model).is_ok();
        if !would_hide_weights {
            self.cache.record_revision(self.id.revision, &self.commit);
        }
        Ok(self.cache.snapshot(&self.commit))
    }

    /// Calls `read` with a temporary copy of the model in which uncached safetensors files are sparse: they have the
    /// right size and header, but no data.
    pub fn with_header_only_copy<T>(
        &mut self,
        selection: FileSelection,
        read: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T, RequestFailure> {
        let folder = tempfile::tempdir().map_err(|cause| Error::io("write in", &std::env::temp_dir(), cause))?;
        for name in self.files(selection)? {
            let path = folder.path().join(&name);
            let failed = |cause| Error::io("write", &path, cause);
            path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
            if is_safetensors(&name) && !self.is_cached(&name)? {
                let file = self.describe(&name)?;
                if let Some(size) = file.size {
                    let header = file.safetensors_header()?;
                    let write = |mut file: File| file.write_all(&header).and_then(|()| file.set_len(size));
                    File::create(&path).and_then(write).map_err(failed)?;
                    continue;
                }
            }
            if name.ends_with(".bin") && !self.is_cached(&name)? {
                notify(format_args!(
                    "downloading all of {}, since a PyTorch pickle has no separate header",
                    quoted(&name)
                ));
            }
            self.fetch(&name, None)?;
            let cached = std::path::absolute(self.cached_path(&name));
            cached.and_then(|cached| std::os::unix::fs::symlink(cached, &path)).map_err(failed)?;
        }
        // In errors, replace the temporary folder, which the user has never seen, with the model's id.
        Ok(read(folder.path()).map_err(|error| error.replacing(&shown(folder.path()), self.id.repository))?)
    }

    /// The names of the files in `selection`. For a sharded checkpoint, this fetches the index to learn the shards'
    /// names.
    fn files(&mut self, selection: FileSelection) -> Result<Vec<String>, RequestFailure> {
        let names = self.listing.names();
        let mut files: Vec<String> = names.iter().filter(|name| selection.has_side_file(name)).cloned().collect();
        if selection.has_weights() {
            let entry = choose_weights(&names).map_err(|error| error.context(self.id.repository))?;
            files.push(entry.into());
            if is_index(entry) {
                self.fetch(entry, None)?;
                files.extend(shards_of(&self.cached_path(entry))?);
            }
        }
        files.sort();
        files.dedup();
        Ok(files)
    }

    fn cached_path(&self, name: &str) -> PathBuf {
        self.cache.snapshot(&self.commit).join(name)
    }

    fn describe<'b>(&'b self, name: &'b str) -> Result<RemoteFile<'b>, RequestFailure> {
        let path = format!("{}/resolve/{}/{}", self.id.repository, self.commit, utf8_percent_encode(name, IN_PATH));
        RemoteFile::describe(&self.client, name, path, self.retry_policy)
    }

    /// Whether the snapshot has this file with the right size. The size is recorded, so the hub is asked for it only
    /// once.
    fn is_cached(&mut self, name: &str) -> Result<bool, RequestFailure> {
        let path = self.cached_path(name);
        let Some(cached_size) = size_of_file(&path) else { return Ok(false) };
        if self.listing.size(name) == Some(cached_size) {
            return Ok(true);
        }
        let size = self.describe(name)?.size.unwrap_or(cached_size);
        self.record_size(name, Some(size));
        Ok(size == cached_size)
    }

    fn fetch(&mut self, name: &str, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        if !self.is_cached(name)? {
            self.describe(name)?.fetch(self.cache, &self.commit, report)?;
            self.record_size(name, size_of_file(&self.cached_path(name)));
        }
        Ok(())
    }

    fn record_size(&mut self, name: &str, size: Option<u64>) {
        self.listing.files.insert(name.into(), ListedFile { size });
        self.cache.record_listing(&self.commit, &self.listing);
    }
}

/// Whether a file is in the safetensors format, whose header can be fetched without the tensor data.
fn is_safetensors(name: &str) -> bool {
    name.ends_with(".safetensors")
}
