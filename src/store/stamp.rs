//! Detecting that a file has changed, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::text::shown;
use crate::error::{Error, Result, err};

/// The identity of a file, and its state at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileStamp {
    device_and_inode: (u64, u64),
    len: u64,
    /// The mtime, in seconds and nanoseconds.
    modified: (i64, i64),
    /// The ctime, in seconds and nanoseconds.
    status_changed: (i64, i64),
    /// The number of links, the mode and the owners.
    status: (u64, u32, u32, u32),
}

impl FileStamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device_and_inode: (metadata.dev(), metadata.ino()),
            len: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            status_changed: (metadata.ctime(), metadata.ctime_nsec()),
            status: (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid()),
        }
    }

    /// Whether `now` is the same file with the same length and modification time. It may have been renamed.
    pub fn matches(&self, now: &Self) -> bool {
        (self.device_and_inode, self.len, self.modified) == (now.device_and_inode, now.len, now.modified)
    }

    /// Like [`matches`](Self::matches), but also detects a writer that has restored the modification time.
    fn matches_strictly(&self, now: &Self) -> bool {
        // A new hard link or a `chmod` also changes the ctime, but is harmless.
        self.matches(now) && (self.status_changed == now.status_changed || self.status != now.status)
    }
}

/// A path whose contents must not change while we work.
#[derive(Clone, Debug)]
pub(crate) struct Watched {
    pub path: PathBuf,
    pub stamp: FileStamp,
    /// Whether appending is allowed, as it is for a log.
    pub may_grow: bool,
}

impl Watched {
    pub fn new(path: PathBuf) -> Result<Self> {
        let metadata = path.metadata().map_err(|cause| Error::io("read", &path, cause))?;
        Ok(Self { path, stamp: FileStamp::of(&metadata), may_grow: false })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }

    /// Fails if the file has been modified, replaced or removed.
    pub fn check(&self) -> Result<()> {
        let has_grown =
            |now: &FileStamp| now.device_and_inode == self.stamp.device_and_inode && now.len > self.stamp.len;
        match self.path.metadata().map(|now| FileStamp::of(&now)) {
            Ok(now) if self.stamp.matches_strictly(&now) || (self.may_grow && has_grown(&now)) => Ok(()),
            _ => Err(changed(&self.path)),
        }
    }
}

pub(super) fn changed(path: &Path) -> Error {
    err!(Io, "{} has changed since it was opened; try again when nothing else is writing to it", shown(path))
}
