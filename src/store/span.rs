//! Byte ranges of files.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::handle::{FileHandle, FilePool};
use super::stamp::{Watched, changed};
use crate::error::{Error, Result};

/// A byte range of a file. All reads and writes are positional, so threads can share the file.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    handle: Arc<FileHandle>,
    start: u64,
    len: u64,
}

impl Span {
    /// Opens a regular file for reading, as one span.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_in(path, &FilePool::default())
    }

    /// Like [`open`](Self::open), for one of many files that cannot all stay open.
    pub(super) fn open_in(path: &Path, pool: &FilePool) -> Result<Self> {
        FileHandle::source(path, pool).map(|(handle, len)| Self::new(handle, len))
    }

    /// Opens a watched file with the length that it had when the watch began.
    pub fn open_watched(file: &Watched) -> Result<Self> {
        file.check()?;
        Ok(Self { len: file.len(), ..Self::open(&file.path)? })
    }

    /// The first `len` bytes of a file.
    pub(super) fn new(handle: Arc<FileHandle>, len: u64) -> Self {
        Self { handle, start: 0, len }
    }

    /// A span of `len` bytes that `compute` produces whenever they are read. Messages call it the tensor `name` in the
    /// file of `origin`.
    pub fn computed(
        origin: &Self,
        name: &str,
        len: u64,
        compute: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let label = format!("{} ({name})", origin.path().display());
        Self::new(FileHandle::computed(Path::new(&label), Box::new(compute)), len)
    }

    /// The concatenation of `first` and `second`. Messages call it the tensor `name`.
    pub fn joined(name: &str, first: Self, second: Self) -> Self {
        Self::computed(&first.clone(), name, first.len + second.len, move |offset, out| {
            let (front, back) = out.split_at_mut(first.len.saturating_sub(offset).min(out.len() as u64) as usize);
            first.read_at(offset.min(first.len), front)?;
            second.read_at(offset.saturating_sub(first.len), back)
        })
    }

    /// Whether `other` is exactly the same range of the same open file.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.handle, &other.handle) && (self.start, self.len) == (other.start, other.len)
    }

    /// Whether the bytes are computed instead of being read from a file.
    pub fn is_computed(&self) -> bool {
        self.handle.computation().is_some()
    }

    pub fn path(&self) -> &Path {
        &self.handle.label
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The `len` bytes at `offset` in this range.
    pub fn part(&self, offset: u64, len: u64) -> Self {
        debug_assert!(offset + len <= self.len);
        Self { handle: self.handle.clone(), start: self.start + offset, len }
    }

    /// Fills `out` from `offset` in this range.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        debug_assert!(offset + out.len() as u64 <= self.len);
        if let Some(compute) = self.handle.computation() {
            return if out.is_empty() { Ok(()) } else { compute(self.start + offset, out) };
        }
        self.handle.file()?.read_exact_at(out, self.start + offset).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => changed(self.path()),
            _ => Error::io("read", self.path(), cause),
        })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = crate::host::try_vec(self.len as usize)?;
        bytes.resize(self.len as usize, 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        debug_assert!(offset + bytes.len() as u64 <= self.len);
        self.handle
            .write(|file| file.write_all_at(bytes, self.start + offset))?
            .map_err(|cause| Error::io("write", self.path(), cause))
    }

    /// Copies this range into `to`, inside the kernel where it can.
    pub fn copy_to(&self, to: &Self) -> Result<()> {
        if self.is_computed() {
            return to.write_at(0, &self.read()?);
        }
        #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
        let mut done = 0;
        #[cfg(target_os = "linux")]
        while done < self.len {
            let (mut source_offset, mut target_offset, len) =
                (self.start + done, to.start + done, (self.len - done) as usize);
            let source = self.handle.file()?;
            match to.handle.write(|file| {
                rustix::fs::copy_file_range(&source, Some(&mut source_offset), file, Some(&mut target_offset), len)
            })? {
                Ok(copied) if copied > 0 => done += copied as u64,
                // Fall back to read and write, which either works (as between file systems) or reports which side
                // failed.
                _ => break,
            }
        }
        to.write_at(done, &self.part(done, self.len - done).read()?)
    }

    /// Asks the file system to allocate this range at once, which is cheaper than allocating on each write.
    pub fn reserve(&self) {
        #[cfg(target_os = "linux")]
        if let Some(file) = self.handle.if_open() {
            let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, self.start, self.len);
        }
    }

    /// Asks the kernel to start writing this range to the disk, and does not wait for it.
    pub fn start_flush(&self) {
        #[cfg(target_os = "linux")]
        if let Some(file) = self.handle.if_open() {
            let _ = rustix::fs::fadvise(file, self.start, self.len.try_into().ok(), rustix::fs::Advice::DontNeed);
        }
    }

    /// Waits until the whole file is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.handle.sync()
    }

    /// Fails if the underlying file has been modified since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.handle.check_unchanged()
    }

    /// The underlying file, with the state that it had when it was opened.
    pub(super) fn watched(&self) -> Option<&Watched> {
        self.handle.watched()
    }
}
