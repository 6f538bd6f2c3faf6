//! Output that appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tempfile::TempDir;

use super::span::Span;
use super::text::shown;
use crate::error::{Error, Result, bail, ensure};

const STAGE_PREFIX: &str = ".axtree-unfinished-";
const NEW: &str = "new";
/// Files are synced together at the end, unless so many are open that the process may run out.
const MOST_OPEN: usize = 64;

/// A file or folder in the making, in a hidden folder beside its target. Dropping it leaves nothing.
pub(crate) struct Output {
    target: PathBuf,
    stage: TempDir,
    /// Held for as long as the process lives, so that a free lock marks the remains of a kill.
    _lock: File,
    files: Vec<Span>,
    folders: Vec<PathBuf>,
}

/// The folder that holds `path`.
pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses an output of `bytes` that the disk of `target` has no room for.
pub(crate) fn check_room(target: &Path, bytes: u64) -> Result<()> {
    let folder = target.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(Path::new("."));
    // Some network file systems report no size at all.
    if let Some(disk) = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0) {
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(bytes <= free, Io, "{} needs {bytes} bytes, and its disk has {free} free", shown(target));
    }
    Ok(())
}

impl Output {
    /// Begins an output of about `bytes`, and makes the folders above it.
    pub fn begin(target: &Path, bytes: u64) -> Result<Self> {
        ensure!(target.file_name().is_some(), InvalidArgument, "`{}` is no name for an output", shown(target));
        let (folder, failed) = (parent(target), |cause| Error::io("write", target, cause));
        remove_abandoned(folder);
        check_room(target, bytes)?;
        fs::create_dir_all(folder).map_err(failed)?;
        loop {
            let stage = tempfile::Builder::new().prefix(STAGE_PREFIX).tempdir_in(folder).map_err(failed)?;
            // Until it is locked, another writer may take it for abandoned.
            let lock = match File::open(stage.path()) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                lock => lock.map_err(failed)?,
            };
            // Where there are no locks, nobody can take one to remove the folder either.
            let _ = lock.lock();
            if stage.path().exists() {
                // Without a final slash, which would not do for a file.
                let target = target.components().collect();
                return Ok(Self { target, stage, _lock: lock, files: Vec::new(), folders: Vec::new() });
            }
        }
    }

    /// Makes a file of `len` bytes: `name` in the output folder or, with `None`, the output itself.
    pub fn create(&mut self, name: Option<&str>, len: u64) -> Result<Span> {
        let inside = |root: PathBuf| name.map_or(root.clone(), |name| root.join(name));
        let (path, label) = (inside(self.stage.path().join(NEW)), inside(self.target.clone()));
        let failed = |cause| Error::io("write", &label, cause);
        fs::create_dir_all(parent(&path)).map_err(failed)?;
        for folder in path.ancestors().skip(1).take_while(|folder| *folder != self.stage.path()) {
            if !self.folders.iter().any(|known| known == folder) {
                self.folders.push(folder.into());
            }
        }
        let file = File::options().read(true).write(true).create_new(true).open(&path).map_err(failed)?;
        if self.files.len() >= MOST_OPEN {
            self.files.extract_if(.., |file| !file.is_shared()).try_for_each(|finished| finished.sync())?;
        }
        let span = Span::new(file, &label, len);
        span.reserve();
        self.files.push(span.clone());
        Ok(span)
    }

    /// A file of `len` bytes on the same disk, which is gone with its last span.
    pub fn scratch(&self, len: u64) -> Result<Span> {
        let file = tempfile::tempfile_in(self.stage.path()).map_err(|cause| Error::io("write", &self.target, cause))?;
        Ok(Span::new(file, &self.target, len))
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(&mut self) -> Result<()> {
        self.files.drain(..).try_for_each(|file| file.sync())
    }

    /// Syncs everything and gives it the target's name, in place of what is there if `replace`.
    pub fn commit(mut self, replace: bool) -> Result<()> {
        self.sync()?;
        let failed = |cause| Error::io("write", &self.target, cause);
        self.folders.iter().try_for_each(|folder| sync_folder(folder)).map_err(failed)?;
        let (new, old) = (self.stage.path().join(NEW), self.target.symlink_metadata().ok());
        match old {
            Some(_) if !replace => bail!(Io, "{} has appeared meanwhile, and is left as it is", shown(&self.target)),
            Some(old) if old.is_dir() || new.is_dir() => self.exchange(&new),
            Some(old) if old.is_file() => {
                fs::set_permissions(&new, old.permissions()).and_then(|()| fs::rename(&new, &self.target))
            }
            None if !replace => match renameat_with(CWD, &new, CWD, &self.target, RenameFlags::NOREPLACE) {
                Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::rename(&new, &self.target),
                result => result.map_err(Into::into),
            },
            _ => fs::rename(&new, &self.target),
        }
        .map_err(failed)?;
        sync_folder(parent(&self.target)).map_err(failed)
    }

    /// Swaps the old output into the stage, with which it is removed.
    fn exchange(&self, new: &Path) -> io::Result<()> {
        match renameat_with(CWD, new, CWD, &self.target, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                let old = self.stage.path().join("old");
                fs::rename(&self.target, &old)?;
                fs::rename(new, &self.target).or_else(|cause| fs::rename(&old, &self.target).and(Err(cause)))
            }
            result => result.map_err(Into::into),
        }
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// Removes what killed writers left in `folder`. Failing to is no reason not to write.
fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let is_stage = entry.file_name().to_string_lossy().starts_with(STAGE_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_stage
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
