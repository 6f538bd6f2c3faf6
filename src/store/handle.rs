//! File handles that are closed and reopened on demand, because a process can only have a limited number of open files.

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
    /// How many files a pool keeps open. It leaves most of the process's limit to other checkpoints and to the program.
    fn capacity() -> usize {
        (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8).clamp(2, 1024) as usize
    }

    /// Adds a file that was just opened, and closes the oldest one if the pool is then over capacity.
    fn admit(&self, handle: &Arc<FileHandle>) -> Result<()> {
        let mut open = lock(&self.0);
        open.push_back(Arc::downgrade(handle));
        let oldest = if open.len() > Self::capacity() { open.pop_front() } else { None };
        drop(open);
        oldest.and_then(|oldest| oldest.upgrade()).map_or(Ok(()), |oldest| oldest.close())
    }
}

/// Where a handle's bytes come from, which decides how it is reopened and synced.
#[derive(Debug)]
enum FileRole {
    /// An input file, with the state that it had when it was first opened.
    Source(Watched),
    /// A file that we are writing. If `is_shared` is set, other processes write to it too.
    Output { path: PathBuf, syncs_itself: bool, is_shared: bool },
    /// A temporary file with no name. It cannot be reopened, so it stays open.
    Scratch,
    /// There is no file: the bytes are computed when they are read.
    Computed(ComputedBytes),
}

/// A function that fills a buffer with the bytes that start at an offset.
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
    /// The name of the file in messages.
    pub label: PathBuf,
    role: FileRole,
    pool: FilePool,
    file: Mutex<Option<Arc<File>>>,
    /// The kernel only allows one writer at a time, and without this lock the waiting threads would spin.
    write_lock: Mutex<()>,
    needs_sync: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_to_read(path: &Path) -> io::Result<(File, std::fs::Metadata)> {
    // Without `O_NONBLOCK`, opening a named pipe would block forever.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Opens an existing file for writing.
///
/// Linux's NFS client rounds a write out to whole pages, which overwrites the neighboring bytes that another machine
/// wrote with zeros or stale data. It does not do that while it holds a shared lock on the file. The lock is taken only
/// on NFS: other file systems do not need it, and SMB would reject all writes while it is held.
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
    /// Opens a regular file for reading, and returns it with its length.
    pub fn source(path: &Path, pool: &FilePool) -> Result<(Arc<Self>, u64)> {
        let failed = |cause| Error::io("read", path, cause);
        ensure!(
            path.metadata().map_err(failed)?.is_file(),
            Io,
            "{} is not a file; expected a regular file, not a folder, a pipe or a device",
            shown(path)
        );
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

    /// Creates a file at `path`. If `syncs_itself` is false, the caller must sync the whole file system instead.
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

    /// Opens an existing file at `path` that several processes write to.
    pub fn shared_output(path: PathBuf, label: &Path, pool: &FilePool) -> Result<Arc<Self>> {
        let file = open_to_write(&path, true).map_err(|cause| Error::io("write", label, cause))?;
        let handle = Self::new(file, label, FileRole::Output { path, syncs_itself: true, is_shared: true }, pool);
        pool.admit(&handle).map(|()| handle)
    }

    /// Creates a temporary file in `folder`, which is deleted when the handle is dropped.
    pub fn scratch(folder: &Path, label: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder).map_err(|cause| Error::io("write", label, cause))?;
        Ok(Self::new(file, label, FileRole::Scratch, &FilePool::default()))
    }

    /// A handle whose bytes come from `compute` instead of a file.
    pub fn computed(label: &Path, compute: Box<Compute>) -> Arc<Self> {
        Self::new(None, label, FileRole::Computed(ComputedBytes(compute)), &FilePool::default())
    }

    /// The function that computes the bytes, if they do not come from a file.
    pub fn computation(&self) -> Option<&Compute> {
        if let FileRole::Computed(ComputedBytes(compute)) = &self.role { Some(compute) } else { None }
    }

    fn new(file: impl Into<Option<File>>, label: &Path, role: FileRole, pool: &FilePool) -> Arc<Self> {
        let (label, file) = (label.into(), Mutex::new(file.into().map(Arc::new)));
        Arc::new(Self { label, role, pool: pool.clone(), file, write_lock: Mutex::new(()), needs_sync: false.into() })
    }

    /// Returns the open file, and reopens it if necessary. It fails if a source changed while it was closed.
    pub fn file(self: &Arc<Self>) -> Result<Arc<File>> {
        let mut slot = lock(&self.file);
        if let Some(file) = &*slot {
            return Ok(file.clone());
        }
        let file = slot.insert(Arc::new(self.open_again()?)).clone();
        drop(slot);
        self.pool.admit(self).map(|()| file)
    }

    /// The file, if it is open. This is for hints to the kernel, which are not worth reopening a file for.
    #[cfg(target_os = "linux")]
    pub fn if_open(&self) -> Option<Arc<File>> {
        lock(&self.file).clone()
    }

    fn open_again(&self) -> Result<File> {
        match &self.role {
            FileRole::Source(source) => match open_to_read(&source.path) {
                Ok((file, now)) if source.stamp.matches(&FileStamp::of(&now)) => Ok(file),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io("read", &self.label, cause)),
                _ => Err(changed(&self.label)),
            },
            FileRole::Output { path, is_shared, .. } => {
                open_to_write(path, *is_shared).map_err(|cause| Error::io("write", &self.label, cause))
            }
            FileRole::Scratch => unreachable!("a scratch file is in no pool, so it is never closed"),
            FileRole::Computed(_) => {
                bail!(Io, "{} is computed as it is read, so there is no file to open", shown(&self.label))
            }
        }
    }

    /// Syncs and closes the file. A write that fails after the file is closed might never be reported.
    fn close(&self) -> Result<()> {
        let file = lock(&self.file).take();
        file.map_or(Ok(()), |file| self.sync_open(&file))
    }

    /// Calls `write` with the file, while holding the lock that excludes other writing threads.
    pub fn write<T>(self: &Arc<Self>, write: impl FnOnce(&File) -> T) -> Result<T> {
        let (file, _guard) = (self.file()?, lock(&self.write_lock));
        let result = write(&file);
        self.needs_sync.store(true, Ordering::SeqCst);
        Ok(result)
    }

    /// Waits until everything that was written is on the disk.
    pub fn sync(self: &Arc<Self>) -> Result<()> {
        if self.needs_sync.load(Ordering::SeqCst) { self.sync_open(&*self.file()?) } else { Ok(()) }
    }

    fn sync_open(&self, file: &File) -> Result<()> {
        let syncs_itself = matches!(self.role, FileRole::Output { syncs_itself: true, .. });
        let needed_sync = self.needs_sync.swap(false, Ordering::SeqCst);
        if needed_sync && syncs_itself {
            file.sync_all().map_err(|cause| Error::io("write", &self.label, cause))?;
        }
        Ok(())
    }

    /// The path of a source, with the state that it had when it was first opened.
    pub fn watched(&self) -> Option<&Watched> {
        if let FileRole::Source(source) = &self.role { Some(source) } else { None }
    }

    /// Fails if a source has been modified since it was opened. While it is open, it is harmless for another file to be
    /// renamed over it.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some(source) = self.watched() else { return Ok(()) };
        let now = lock(&self.file).as_ref().map_or_else(|| source.path.metadata(), |file| file.metadata());
        if now.is_ok_and(|now| source.stamp.matches(&FileStamp::of(&now))) { Ok(()) } else { Err(changed(&self.label)) }
    }
}
