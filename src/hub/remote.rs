//! One commit of a model on the hub: fetching its files, or only an outline of them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::cache::{Cache, CommitFiles, Listed, size_of_file};
use super::client::{Ask, HubClient, Patience, Retries};
use super::download::RemoteFile;
use super::failure::RequestFailure;
use super::id::{ModelId, is_hexadecimal};
use super::notice::notify;
use super::options::{DownloadProgress, FetchOptions};
use super::selection::{FileSelection, shards_of};
use crate::error::{Error, Result};
use crate::store::text::{quoted, shown};
use crate::store::weights::{choose_weights, is_index};

/// What is escaped in one segment of a URL's path, and in a whole path.
const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const IN_PATH: &AsciiSet = &IN_SEGMENT.remove(b'/');
const MOST_INFO_BYTES: u64 = 64 << 20;

/// The part of the hub's description of a model that we use.
#[derive(Deserialize)]
struct Info {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

pub(super) struct Remote<'a> {
    id: ModelId<'a>,
    cache: &'a Cache,
    client: HubClient,
    /// For requests about files. Downloads are always retried.
    patience: Patience,
    commit: String,
    listing: CommitFiles,
}

impl<'a> Remote<'a> {
    /// Asks the hub which commit the revision is, and which files it has.
    pub fn connect(id: ModelId<'a>, cache: &'a Cache, patience: Patience) -> Result<Self, RequestFailure> {
        let client = HubClient::new()?;
        let path = format!("api/models/{}/revision/{}", id.repository, utf8_percent_encode(id.revision, IN_SEGMENT));
        let body = Retries::new(patience).run(|| client.send(Ask::Json, &path, "the model")?.bytes(MOST_INFO_BYTES))?;
        let Some(info) = serde_json::from_slice::<Info>(&body).ok().filter(|info| is_hexadecimal(&info.sha)) else {
            let problem = "the hub's answer names no commit and files; check HF_ENDPOINT and any proxy";
            return Err(RequestFailure::Malformed(problem.into()));
        };
        let known = cache.listing(&info.sha).unwrap_or_default();
        let listed = |Sibling { rfilename }| {
            let size = known.size(&rfilename);
            (rfilename, Listed { size })
        };
        let listing = CommitFiles { files: info.siblings.into_iter().map(listed).collect() };
        let patience = if patience == Patience::OneTry { patience } else { Patience::Retry };
        Ok(Self { id, cache, client, patience, commit: info.sha, listing })
    }

    /// Fetches `selection`, and gives its folder in the cache.
    pub fn download(&mut self, selection: FileSelection, options: &FetchOptions) -> Result<PathBuf, RequestFailure> {
        let report = options.report.as_deref();
        let (weights, small_files): (Vec<_>, Vec<_>) =
            self.files(selection)?.into_iter().partition(|name| is_weights(name));
        small_files.iter().try_for_each(|name| self.fetch(name, report))?;
        let are_cached = weights.iter().map(|name| self.is_cached(name)).collect::<Result<Vec<_>, _>>()?;
        if let Some(check) = options.check.as_ref().filter(|_| are_cached.contains(&false)) {
            self.with_outline(selection, |folder| check(folder))?;
        }
        weights.iter().try_for_each(|name| self.fetch(name, report))?;
        // Last, so that an interrupted download leaves the revision at its earlier, whole snapshot.
        let would_hide_weights =
            !selection.has_weights() && self.cache.complete_snapshot(self.id.revision, FileSelection::Model).is_ok();
        if !would_hide_weights {
            self.cache.record_revision(self.id.revision, &self.commit);
        }
        Ok(self.cache.snapshot(&self.commit))
    }

    /// Calls `read` with a temporary folder that looks like the model to a reader of headers. The
    /// weights that are not in the cache are sparse files there.
    pub fn with_outline<T>(
        &mut self,
        selection: FileSelection,
        read: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T, RequestFailure> {
        let folder = tempfile::tempdir().map_err(|cause| Error::io("write in", &std::env::temp_dir(), cause))?;
        for name in self.files(selection)? {
            let path = folder.path().join(&name);
            let failed = |cause| Error::io("write", &path, cause);
            path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
            if is_weights(&name) && !self.is_cached(&name)? {
                let file = self.describe(&name)?;
                if let Some(size) = file.size {
                    let header = file.safetensors_header()?;
                    let write = |mut file: File| file.write_all(&header).and_then(|()| file.set_len(size));
                    File::create(&path).and_then(write).map_err(failed)?;
                    continue;
                }
            }
            if name.ends_with(".bin") && !self.is_cached(&name)? {
                notify(format_args!("downloading {}, since a pickle has no header to read alone", quoted(&name)));
            }
            self.fetch(&name, None)?;
            let cached = std::path::absolute(self.cached_path(&name));
            cached.and_then(|cached| std::os::unix::fs::symlink(cached, &path)).map_err(failed)?;
        }
        // The user knows the model by its id, and has never seen this folder.
        Ok(read(folder.path()).map_err(|error| error.replacing(&shown(folder.path()), self.id.repository))?)
    }

    /// The names of the files in `selection`. The index is fetched to tell, if there is one.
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
        RemoteFile::describe(&self.client, name, path, self.patience)
    }

    /// Whether the snapshot has this file at its right size. The hub is asked for the size only once.
    fn is_cached(&mut self, name: &str) -> Result<bool, RequestFailure> {
        let path = self.cached_path(name);
        let Some(found) = size_of_file(&path) else { return Ok(false) };
        if self.listing.size(name) == Some(found) {
            return Ok(true);
        }
        let size = self.describe(name)?.size.unwrap_or(found);
        self.record_size(name, Some(size));
        Ok(size == found)
    }

    fn fetch(&mut self, name: &str, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        if !self.is_cached(name)? {
            self.describe(name)?.fetch(self.cache, &self.commit, report)?;
            self.record_size(name, size_of_file(&self.cached_path(name)));
        }
        Ok(())
    }

    fn record_size(&mut self, name: &str, size: Option<u64>) {
        self.listing.files.insert(name.into(), Listed { size });
        self.cache.record_listing(&self.commit, &self.listing);
    }
}

/// Whether a file holds weights whose header can be fetched without them.
fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}
