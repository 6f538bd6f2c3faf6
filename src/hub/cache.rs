//! One model's folder in the cache of `huggingface_hub`.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` is a link to a blob, and `refs/REVISION` holds a commit
//! hash. A process that writes a blob holds the lock on `../.locks/MODEL/ETAG.lock`.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::id::{ModelId, is_hexadecimal};
use super::notice::notify;
use super::selection::{FileSelection, is_document, shards_of};
use super::settings;
use crate::error::{Error, Result, warn};
use crate::folder::CONFIG;
use crate::folder::contents::ADAPTER_CONFIG;
use crate::store::text::{quoted, some};
use crate::store::weights::{choose_weights, is_index, stays_inside};

/// The folder in which `huggingface_hub` lists the files of each commit. We only read it, since its entries have fields
/// that we do not fetch.
const PYTHON_LISTINGS: &str = "trees";
/// The folder in which we write the same lists.
const OUR_LISTINGS: &str = ".axtree";

/// The folders of one model in the cache.
pub(super) struct ModelCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The list of a commit's files. Offline, it distinguishes a complete snapshot from a partial or damaged one.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct CommitFiles {
    pub files: BTreeMap<String, ListedFile>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ListedFile {
    /// The size is known only for files that the hub has been asked about.
    pub size: Option<u64>,
}

impl CommitFiles {
    pub fn size(&self, name: &str) -> Option<u64> {
        self.files.get(name)?.size
    }

    /// The names of the files, except any that would lead out of the snapshot's folder.
    pub fn names(&self) -> Vec<String> {
        self.files.keys().filter(|name| stays_inside(name)).cloned().collect()
    }
}

/// Why the cache cannot supply a model without the hub. The messages continue "X is not a file or folder, ...".
#[derive(Debug, thiserror::Error)]
pub(super) enum CacheMiss {
    #[error("nor in the hub cache")]
    NoSnapshot,
    #[error("its copy in the hub cache has no safetensors weights")]
    NoWeights,
    /// These files are missing, or have the wrong size.
    #[error("its copy in the hub cache is incomplete ({} missing or damaged)", some(.0.iter().map(quoted)))]
    Files(Vec<String>),
}

/// The size of the file at `path`, following links, or `None` if there is no such file.
pub(super) fn size_of_file(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len())
}

impl ModelCache {
    pub fn of(id: ModelId) -> Result<Self> {
        let (root, name) = (settings::cache_folder()?, format!("models--{}", id.repository.replace('/', "--")));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The snapshot folder of `revision`, if it has every file of `selection` at the right size.
    pub fn complete_snapshot(&self, revision: &str, selection: FileSelection) -> Result<PathBuf, CacheMiss> {
        let reference = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = reference.as_deref().map_or(revision, str::trim);
        let snapshot = self.snapshot(commit);
        if !is_hexadecimal(commit) || !snapshot.is_dir() {
            return Err(CacheMiss::NoSnapshot);
        }
        let listing = self.listing(commit).unwrap_or_else(|| guess_listing(&snapshot, selection));
        let is_intact = |name: &str| {
            size_of_file(&snapshot.join(name))
                .is_some_and(|size| listing.size(name).is_none_or(|listed| listed == size))
        };
        let names = listing.names();
        let mut needed: Vec<String> =
            names.iter().filter(|name| selection.has_side_file(name) && !is_document(name)).cloned().collect();
        if selection.has_weights() {
            let entry = choose_weights(&names).map_err(|_| CacheMiss::NoWeights)?;
            needed.push(entry.into());
            if is_index(entry) && is_intact(entry) {
                needed.extend(shards_of(&snapshot.join(entry)).map_err(|_| CacheMiss::Files(vec![entry.into()]))?);
            }
        }
        needed.retain(|name| !is_intact(name));
        if needed.is_empty() { Ok(snapshot) } else { Err(CacheMiss::Files(needed)) }
    }

    /// The files of `commit`, merged from Python's listing and ours.
    pub fn listing(&self, commit: &str) -> Option<CommitFiles> {
        let read = |folder: &str| {
            serde_json::from_slice::<CommitFiles>(&fs::read(self.listing_path(folder, commit)).ok()?).ok()
        };
        [PYTHON_LISTINGS, OUR_LISTINGS].into_iter().filter_map(read).reduce(|mut merged, later| {
            for (name, listed) in later.files {
                let entry = merged.files.entry(name).or_default();
                entry.size = listed.size.or(entry.size);
            }
            merged
        })
    }

    fn listing_path(&self, folder: &str, commit: &str) -> PathBuf {
        self.folder.join(folder).join(format!("{commit}.json"))
    }

    pub fn record_listing(&self, commit: &str, listing: &CommitFiles) {
        write_atomically(&self.listing_path(OUR_LISTINGS, commit), &serde_json::json!(listing).to_string());
    }

    /// Records the commit that `revision` refers to, for offline use.
    pub fn record_revision(&self, revision: &str, commit: &str) {
        if revision != commit {
            write_atomically(&self.folder.join("refs").join(revision), commit);
        }
    }

    /// Takes the lock for writing a blob, waiting if necessary. The lock is held until the returned file is dropped.
    /// Returns `None` on a file system without locks.
    pub fn lock(&self, etag: &str, name: &str) -> Result<Option<File>> {
        let path = self.locks.join(format!("{etag}.lock"));
        // This is the mode that Python uses, so that a group of users can share the cache.
        let open = |()| File::options().write(true).create(true).truncate(false).mode(0o664).open(&path);
        let file = fs::create_dir_all(&self.locks).and_then(open).map_err(|cause| Error::io("create", &path, cause))?;
        let _ = file.set_permissions(Permissions::from_mode(0o664));
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                notify(format_args!("waiting for another process that is downloading {}", quoted(name)));
                file.lock().map_err(|cause| Error::io("lock", &path, cause))?;
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        Ok(Some(file))
    }

    /// Makes the blob `etag` the file `name` of a snapshot, replacing any existing file.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let (path, blob) = (self.snapshot(commit).join(name), self.blob(etag));
        let relative = Path::new(&"../".repeat(Path::new(name).components().count() + 1)).join("blobs").join(etag);
        let replace = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let link = || tempfile::Builder::new().make_in(self.blob(""), |link| symlink(&relative, link)).ok();
            match if settings::symlinks_are_disabled() { None } else { link() } {
                Some(link) => Ok(link.persist(&path)?),
                // Without symlinks, make a hard link or a copy. The blob is not moved, since another snapshot may link
                // to it.
                None => {
                    let copy = |copy: &Path| {
                        fs::hard_link(blob.canonicalize()?, copy).or_else(|_| fs::copy(&blob, copy).map(drop))
                    };
                    Ok(tempfile::Builder::new().make_in(self.blob(""), copy)?.persist(&path)?)
                }
            }
        };
        replace().map_err(|cause| Error::io("write", &path, cause))
    }
}

/// Guesses the files of a snapshot that has no listing: those that are present, plus the config if one is needed.
fn guess_listing(snapshot: &Path, selection: FileSelection) -> CommitFiles {
    let entries = snapshot.read_dir().into_iter().flatten().flatten().filter(|entry| !entry.path().is_dir());
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if !has(ADAPTER_CONFIG) && (selection.has_weights() || !has("tokenizer.json")) {
        names.push(CONFIG.into());
    }
    CommitFiles { files: names.into_iter().map(|name| (name, ListedFile::default())).collect() }
}

/// Replaces a small file atomically. A failure is only a warning, since a read-only cache is still usable.
fn write_atomically(path: &Path, text: &str) {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        Ok(file.persist(path).map(drop)?)
    };
    if !fs::read_to_string(path).is_ok_and(|existing| existing == text)
        && let Err(cause) = write()
    {
        warn(Error::io("write", path, cause));
    }
}
