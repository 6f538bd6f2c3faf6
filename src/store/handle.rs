//! Files that are closed and opened again as needed, since a process may have only so many open.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, io};

use rustix::process::{Resource, getrlimit};

use super::stamp::{FileStamp, Watched, changed};
use super::text::shown;
use crate::error::{Error, Result, bail, ensure};

/// The files of one checkpoint or one output. When too many are open, the oldest is closed.
#[derive(Clone, Debug, Default)]
pub(crate) struct FilePool(Arc<Mutex<VecDeque<Weak<FileHandle>>>>);

impl FilePool {
    /// A share of the process's limit that leaves room for other checkpoints, and for the program's own files.
    fn capacity() -> usize {
        (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8).clamp(2, 1024) as usize
    }

    fn admit(&self, handle: &Arc<FileHandle>) -> Result<()> {
        let mut open = lock(&self.0);
        open.push_back(Arc::downgrade(handle));
        let oldest = if open.len() > Self::capacity() { open.pop_front() } else { None };
        drop(open);
        oldest.and_then(|oldest| oldest.upgrade()).map_or(Ok(()), |oldest| oldest.close())
    }
}

#[derive(Debug)]
enum FileRole {
    /// A file of someone else's, as it was when it was first opened.
    Source(Watched),
    /// A file that we are writing. Other processes write to one that `is_shared`, too.
    Output { path: PathBuf, syncs_itself: bool, is_shared: bool },
    /// A file with no name, which therefore stays open.
    Scratch,
    /// No file at all.
    Computed(ComputedBytes),
}

/// Fills a buffer with the bytes from an offset on.
pub(super) type Compute = dyn Fn(u64, &mut [u8]) -> Result<()> + Send + Sync;

struct ComputedBytes(Box<Compute>);

impl fmt::Debug for ComputedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Computation")
    }
}

/// A file that is open or can be opened again.
#[derive(Debug)]
pub(super) struct FileHandle {
    /// What messages call the file.
    pub label: PathBuf,
    origin: FileRole,
    pool: FilePool,
    file: Mutex<Option<Arc<File>>>,
    /// The kernel admits one writer at a time anyway, but without this the others would spin.
    turn: Mutex<()>,
    needs_sync: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_to_read(path: &Path) -> io::Result<(File, std::fs::Metadata)> {
    // Opening a pipe would otherwise wait for ever.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Opens a file that exists, to write in it.
///
/// Linux's NFS client rounds a write out to whole pages, and so puts zeros or stale bytes over what another machine has
/// written beside it, unless it holds a lock on the file that lets others in. Other file systems need none, and SMB
/// would refuse all writes under it.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn open_to_write(path: &Path, is_shared: bool) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path)?;
    #[cfg(target_os = "linux")]
    if is_shared && rustix::fs::fstatfs(&file).is_ok_and(|disk| disk.f_type == rustix::fs::NFS_SUPER_MAGIC) {
        file.lock_shared()?;
    }
    Ok(file)
}

impl FileHandle {
    /// A regular file to read, and its length.
    pub fn source(path: &Path, pool: &FilePool) -> Result<(Arc<Self>, u64)> {
        let failed = |cause| Error::io("read", path, cause);
        ensure!(path.metadata().map_err(failed)?.is_file(), Io, "{} is not a file", shown(path));
        let (file, metadata) = open_to_read(path).map_err(failed)?;
        // The program may have another working directory by the time the file is opened again.
        let watched = Watched {
            path: std::path::absolute(path).map_err(failed)?,
            stamp: FileStamp::of(&metadata),
            may_grow: false,
        };
        let handle = Self::new(file, path, FileRole::Source(watched), pool);
        pool.admit(&handle).map(|()| (handle, metadata.len()))
    }

    /// A new file at `path`. Unless it `syncs_itself`, the caller must sync its whole file system.
    pub fn output(path: PathBuf, label: &Path, pool: &FilePool, syncs_itself: bool) -> Result<Arc<Self>> {
        let file = File::options().read(true).write(true).create_new(true).open(&path);
        let handle = Self::new(
            file.map_err(|cause| Error::io("write", label, cause))?,
            label,
            FileRole::Output { path, syncs_itself, is_shared: false },
            pool,
        );
        handle.needs_sync.store(true, Ordering::SeqCst);
        pool.admit(&handle).map(|()| handle)
    }

    /// A file at `path` that has been made for several processes to write.
    pub fn shared_output(path: PathBuf, label: &Path, pool: &FilePool) -> Result<Arc<Self>> {
        let file = open_to_write(&path, true).map_err(|cause| Error::io("write", label, cause))?;
        let handle = Self::new(file, label, FileRole::Output { path, syncs_itself: true, is_shared: true }, pool);
        pool.admit(&handle).map(|()| handle)
    }

    /// A new file in `folder` that is gone with its handle.
    pub fn scratch(folder: &Path, label: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder).map_err(|cause| Error::io("write", label, cause))?;
        Ok(Self::new(file, label, FileRole::Scratch, &FilePool::default()))
    }

    pub fn computed(label: &Path, compute: Box<Compute>) -> Arc<Self> {
        Self::new(None, label, FileRole::Computed(ComputedBytes(compute)), &FilePool::default())
    }

    /// What gives the bytes, if no file does.
    pub fn computation(&self) -> Option<&Compute> {
        if let FileRole::Computed(ComputedBytes(compute)) = &self.origin { Some(compute) } else { None }
    }

    fn new(file: impl Into<Option<File>>, label: &Path, origin: FileRole, pool: &FilePool) -> Arc<Self> {
        let (label, file) = (label.into(), Mutex::new(file.into().map(Arc::new)));
        Arc::new(Self { label, origin, pool: pool.clone(), file, turn: Mutex::new(()), needs_sync: false.into() })
    }

    /// The open file. A source that had been closed must not have changed meanwhile.
    pub fn file(self: &Arc<Self>) -> Result<Arc<File>> {
        let mut slot = lock(&self.file);
        if let Some(file) = &*slot {
            return Ok(file.clone());
        }
        let file = slot.insert(Arc::new(self.open_again()?)).clone();
        drop(slot);
        self.pool.admit(self).map(|()| file)
    }

    /// The file, for a hint that is not worth opening it for.
    #[cfg(target_os = "linux")]
    pub fn if_open(&self) -> Option<Arc<File>> {
        lock(&self.file).clone()
    }

    fn open_again(&self) -> Result<File> {
        match &self.origin {
            FileRole::Source(source) => match open_to_read(&source.path) {
                Ok((file, now)) if source.stamp.matches(&FileStamp::of(&now)) => Ok(file),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io("read", &self.label, cause)),
                _ => Err(changed(&self.label)),
            },
            FileRole::Output { path, is_shared, .. } => {
                open_to_write(path, *is_shared).map_err(|cause| Error::io("write", &self.label, cause))
            }
            FileRole::Scratch => unreachable!("a scratch file is in no pool, so it is never closed"),
            FileRole::Computed(_) => bail!(Io, "{} is computed as it is read, and is in no file", shown(&self.label)),
        }
    }

    /// Syncs the file first, since a write that fails after the file is closed may never be reported.
    fn close(&self) -> Result<()> {
        let file = lock(&self.file).take();
        file.map_or(Ok(()), |file| self.sync_open(&file))
    }

    /// Calls `write` with the file, while no other thread does.
    pub fn write<T>(self: &Arc<Self>, write: impl FnOnce(&File) -> T) -> Result<T> {
        let (file, _turn) = (self.file()?, lock(&self.turn));
        let result = write(&file);
        self.needs_sync.store(true, Ordering::SeqCst);
        Ok(result)
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(self: &Arc<Self>) -> Result<()> {
        if self.needs_sync.load(Ordering::SeqCst) { self.sync_open(&*self.file()?) } else { Ok(()) }
    }

    fn sync_open(&self, file: &File) -> Result<()> {
        let syncs_itself = matches!(self.origin, FileRole::Output { syncs_itself: true, .. });
        match self.needs_sync.swap(false, Ordering::SeqCst) && syncs_itself {
            true => file.sync_all().map_err(|cause| Error::io("write", &self.label, cause)),
            false => Ok(()),
        }
    }

    /// A source's path, with the state in which it was first opened.
    pub fn watched(&self) -> Option<&Watched> {
        if let FileRole::Source(source) = &self.origin { Some(source) } else { None }
    }

    /// Fails if a source has been written since it was opened. While it is open, another may take its name.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some(source) = self.watched() else { return Ok(()) };
        let now = lock(&self.file).as_ref().map_or_else(|| source.path.metadata(), |file| file.metadata());
        if now.is_ok_and(|now| source.stamp.matches(&FileStamp::of(&now))) { Ok(()) } else { Err(changed(&self.label)) }
    }
}
