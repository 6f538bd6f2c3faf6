//! Output that appears whole or not at all.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::handle::{FileHandle, FilePool};
use super::replace::{Inventory, overwrite, replace};
use super::span::Span;
use super::text::shown;
use crate::error::{Error, Result, ensure};

const STAGE_PREFIX: &str = ".axtree-unfinished-";
/// The age at which another machine's stage counts as abandoned. A container may never get its old name again.
const FOREIGN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const NEW: &str = "new";
/// How often to begin again when another writer, tidying up, has removed a folder that was just made.
const ATTEMPTS: usize = 100;
/// An output of so many files is synced with its whole file system, where that can be done. It is far quicker
/// than file by file, but also waits for what other programs have written.
const MANY_FILES: usize = if cfg!(target_os = "linux") { 1000 } else { usize::MAX };

/// A file or folder in the making, in a hidden folder beside its target. Dropping it leaves nothing.
pub(crate) struct StagedOutput {
    target: PathBuf,
    pool: FilePool,
    /// The files and the folders that are still to be synced.
    files: Vec<Span>,
    folders: BTreeSet<PathBuf>,
    // The last three are dropped in this order: the stage goes while it is locked, and then its parents.
    stage: TempDir,
    /// Held for as long as the process lives, so that a free lock marks the remains of a kill.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    lock: File,
    parents: NewFolders,
}

/// The folders that were made to hold an output, outermost first. Dropping this removes those that are empty.
#[derive(Default)]
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    fn make(&mut self, folder: &Path) -> io::Result<()> {
        let absent = folder.ancestors().take_while(|above| !above.as_os_str().is_empty() && !above.is_dir());
        for folder in absent.collect::<Vec<_>>().into_iter().rev() {
            match fs::create_dir(folder) {
                Ok(()) => self.0.push(folder.into()),
                Err(_) if folder.is_dir() => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}

impl Drop for NewFolders {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|folder| _ = fs::remove_dir(folder));
    }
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

impl StagedOutput {
    /// Begins an output of about `bytes`, and makes the folders above it.
    pub fn begin(target: &Path, bytes: u64) -> Result<Self> {
        ensure!(target.file_name().is_some(), InvalidArgument, "`{}` is no name for an output", shown(target));
        let (folder, failed) = (parent(target), |cause| Error::io("write", target, cause));
        remove_abandoned(folder);
        check_room(target, bytes)?;
        let (mut parents, mut attempts) = (NewFolders::default(), 1..ATTEMPTS);
        let (stage, lock) = loop {
            match parents.make(folder).and_then(|()| locked_stage(folder)) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && attempts.next().is_some() => {}
                result => break result.map_err(failed)?,
            }
        };
        // Without a final slash, which would not do for a file.
        let target = target.components().collect();
        Ok(Self {
            target,
            pool: FilePool::default(),
            files: Vec::new(),
            folders: BTreeSet::new(),
            stage,
            lock,
            parents,
        })
    }

    /// Makes a file of `len` bytes: `name` in the output folder or, with `None`, the output itself.
    pub fn create(&mut self, name: Option<&str>, len: u64) -> Result<Span> {
        let inside = |root: PathBuf| name.map_or(root.clone(), |name| root.join(name));
        let (path, label) = (inside(self.stage.path().join(NEW)), inside(self.target.clone()));
        let failed = |cause| Error::io("write", &label, cause);
        fs::create_dir_all(parent(&path)).map_err(failed)?;
        self.folders.extend(path.ancestors().skip(1).take_while(|folder| *folder != self.stage.path()).map(Into::into));
        let syncs_itself = self.files.len() < MANY_FILES;
        let span = Span::new(FileHandle::output(path, &label, &self.pool, syncs_itself)?, len);
        if syncs_itself {
            span.reserve();
            self.files.push(span.clone());
        }
        Ok(span)
    }

    /// What a [`Guest`] must be told to find the files.
    pub fn stage_name(&self) -> &OsStr {
        self.stage.path().file_name().unwrap_or_default()
    }

    /// A file of `len` bytes on the same disk, which is gone with its last span.
    pub fn scratch(&self, len: u64) -> Result<Span> {
        FileHandle::scratch(self.stage.path(), &self.target).map(|handle| Span::new(handle, len))
    }

    /// Waits until all that was written is on the disk. Before each file and folder, `go_on` may stop it.
    pub fn sync(&mut self, go_on: impl Fn() -> Result<()>) -> Result<()> {
        #[cfg(target_os = "linux")]
        if self.files.len() == MANY_FILES {
            go_on()?;
            // This reports any write that has failed since the lock was opened.
            rustix::fs::syncfs(&self.lock).map_err(|cause| Error::io("write", &self.target, cause.into()))?;
            self.files.clear();
            self.folders.clear();
        }
        self.files.drain(..).try_for_each(|file| go_on().and_then(|()| file.sync()))?;
        for folder in std::mem::take(&mut self.folders) {
            go_on()?;
            sync_folder(&folder).map_err(|cause| Error::io("write", &self.target, cause))?;
        }
        Ok(())
    }

    /// Syncs everything and gives it the target's name. With `overwrites`, a file takes the place of any file
    /// that is there; without, the name must still be free.
    pub fn commit(self, overwrites: bool) -> Result<()> {
        if overwrites { self.finish(overwrite) } else { self.commit_over(&Inventory::default()) }
    }

    /// As [`commit`](Self::commit), in place of the files in `earlier` and of nothing else.
    pub fn commit_over(self, earlier: &Inventory) -> Result<()> {
        self.finish(|new, target| replace(new, target, earlier))
    }

    fn finish(mut self, rename: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        self.sync(|| Ok(()))?;
        rename(&self.stage.path().join(NEW), &self.target)?;
        let mut named = self.parents.0.iter().chain([&self.target]);
        named.try_for_each(|path| sync_folder(parent(path))).map_err(|cause| Error::io("write", &self.target, cause))
    }
}

/// Writes into the files of an [`Output`] beside other processes, one of which has begun it and will commit it.
pub(crate) struct Guest {
    target: PathBuf,
    new: PathBuf,
    pool: FilePool,
    files: Vec<Span>,
}

impl Guest {
    pub fn new(target: &Path, stage_name: &OsStr) -> Self {
        let new = parent(target).join(stage_name).join(NEW);
        Self { target: target.into(), new, pool: FilePool::default(), files: Vec::new() }
    }

    /// The file that [`Output::create`] has made for the same arguments.
    pub fn open(&mut self, name: Option<&str>, len: u64) -> Result<Span> {
        let [path, label] = [&self.new, &self.target].map(|root| name.map_or(root.clone(), |name| root.join(name)));
        Ok(self.files.push_mut(Span::new(FileHandle::shared_output(path, &label, &self.pool)?, len)).clone())
    }

    /// Waits until all that this process wrote is on the disk.
    pub fn sync(self) -> Result<()> {
        self.files.iter().try_for_each(Span::sync)
    }
}

/// This machine's name, as a part of a file's name. It is empty where it cannot be read.
fn machine_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.chars().filter(|&letter| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '.')).collect()
}

/// A new hidden folder in `folder`, and its lock.
fn locked_stage(folder: &Path) -> io::Result<(TempDir, File)> {
    let prefix = format!("{STAGE_PREFIX}{}-", machine_name());
    let stage = tempfile::Builder::new().prefix(&prefix).tempdir_in(folder)?;
    let lock = File::open(stage.path())?;
    // Where there are no locks, nobody can take one to remove the folder either.
    let _ = lock.lock();
    // Until it was locked, another writer may have taken it for abandoned.
    stage.path().metadata().map(|_| (stage, lock))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// Whether a stage may be in use on another machine. On NFS, a lock on a folder holds only on the machine that took it.
fn may_be_live_elsewhere(stage: &fs::DirEntry) -> bool {
    let name = stage.file_name().to_string_lossy().into_owned();
    let machine_and_random = name.strip_prefix(STAGE_PREFIX).and_then(|rest| rest.rsplit_once('-'));
    let age = stage.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    machine_and_random.is_some_and(|(machine, _)| machine != machine_name())
        && age.is_none_or(|age| age < FOREIGN_LIFETIME)
}

/// Removes what killed writers left in `folder`. Failing to is no reason not to write.
fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let is_stage = entry.file_name().to_string_lossy().starts_with(STAGE_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_stage
            && !may_be_live_elsewhere(&entry)
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn the_stage_of_another_machine_is_removed_only_when_it_is_old() {
        let folder = tempfile::tempdir().unwrap();
        let own = machine_name();
        let stages = [format!("{own}-aaaaaa"), "bbbbbb".into(), format!("{own}-2-cccccc"), format!("{own}-2-dddddd")]
            .map(|name| folder.path().join(format!("{STAGE_PREFIX}{name}")));
        for stage in &stages {
            fs::create_dir(stage).unwrap();
        }
        File::open(&stages[3]).unwrap().set_modified(SystemTime::now() - 2 * FOREIGN_LIFETIME).unwrap();
        remove_abandoned(folder.path());
        assert_eq!(stages.map(|stage| stage.exists()), [false, false, true, false]);
    }
}
