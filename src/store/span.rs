//! Byte ranges of open files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result, ensure};

/// A range of an open file. It is read by position, so threads can share the file.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    /// Writers take the mutex. The kernel admits one at a time anyway, but the others would spin.
    file: Arc<(File, PathBuf, Mutex<()>)>,
    start: u64,
    len: u64,
}

impl Span {
    /// The whole of a regular file, for reading.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io("read", path, cause);
        // Opening a pipe would wait for ever.
        ensure!(path.metadata().map_err(failed)?.is_file(), Io, "{} is not a file", crate::store::text::shown(path));
        let file = File::open(path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len();
        Ok(Self::new(file, path, len))
    }

    /// The first `len` bytes of `file`, which messages call `path`.
    pub fn new(file: File, path: &Path, len: u64) -> Self {
        Self { file: Arc::new((file, path.into(), Mutex::new(()))), start: 0, len }
    }

    pub fn path(&self) -> &Path {
        &self.file.1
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
        Self { file: self.file.clone(), start: self.start + offset, len }
    }

    /// Fills `out` from `offset` in this range.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        debug_assert!(offset + out.len() as u64 <= self.len);
        self.file.0.read_exact_at(out, self.start + offset).map_err(|cause| Error::io("read", self.path(), cause))
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = crate::host::try_vec(self.len as usize)?;
        bytes.resize(self.len as usize, 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        debug_assert!(offset + bytes.len() as u64 <= self.len);
        let _turn = self.file.2.lock();
        self.file.0.write_all_at(bytes, self.start + offset).map_err(|cause| Error::io("write", self.path(), cause))
    }

    /// Copies this range into `to`, inside the kernel where it can.
    pub fn copy_to(&self, to: &Self) -> Result<()> {
        #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
        let mut done = 0;
        #[cfg(target_os = "linux")]
        while done < self.len {
            let (mut from, mut into, len) = (self.start + done, to.start + done, (self.len - done) as usize);
            let _turn = to.file.2.lock();
            match rustix::fs::copy_file_range(&self.file.0, Some(&mut from), &to.file.0, Some(&mut into), len) {
                Ok(copied) if copied > 0 => done += copied as u64,
                // The plain way either works, as between file systems, or tells which side failed.
                _ => break,
            }
        }
        to.write_at(done, &self.part(done, self.len - done).read()?)
    }

    /// Has the file system find room for this range at once, which is cheaper than write by write.
    pub fn reserve(&self) {
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fallocate(&self.file.0, rustix::fs::FallocateFlags::KEEP_SIZE, self.start, self.len);
    }

    /// Has the disk begin on this range, without waiting for it.
    pub fn start_flush(&self) {
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file.0, self.start, self.len.try_into().ok(), rustix::fs::Advice::DontNeed);
    }

    /// Whether any other span of this file is left.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.file) > 1
    }

    /// Waits until the whole file is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.file.0.sync_all().map_err(|cause| Error::io("write", self.path(), cause))
    }
}
