//! Atomic output: a file or folder appears complete, or not at all.
//!
//! The output is written in a hidden staging folder (the "stage") beside its target, synced, and then renamed.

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
/// The age at which another machine's stage counts as abandoned. We cannot wait for that machine to remove it, because
/// a container may never have the same hostname again.
const FOREIGN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// The name of the output inside its stage.
const NEW: &str = "new";
/// How many times to retry when another writer's cleanup removes a folder that we have just created.
const ATTEMPTS: usize = 100;
/// An output with this many files is synced by syncing its whole file system, where that is possible. That is much
/// faster than syncing file by file, but it also waits for the writes of other programs.
const MANY_FILES: usize = if cfg!(target_os = "linux") { 1000 } else { usize::MAX };

/// A file or folder that is being written, in a stage beside its target. Dropping it removes everything that was
/// written.
pub(crate) struct StagedOutput {
    target: PathBuf,
    pool: FilePool,
    /// The files and the folders that are still to be synced.
    files: Vec<Span>,
    folders: BTreeSet<PathBuf>,
    // The last three fields are dropped in this order: the stage is removed while it is still locked, and its parent
    // folders are removed after that.
    stage: TempDir,
    /// A lock on the stage. It is held while the process lives, so an unlocked stage was left by a killed process.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    lock: File,
    parents: NewFolders,
}

/// The parent folders that were created for an output, outermost first. Dropping this removes those that are empty.
#[derive(Default)]
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    /// Creates `folder` and its missing ancestors, and records which ones were created.
    fn make(&mut self, folder: &Path) -> io::Result<()> {
        let missing = folder.ancestors().take_while(|ancestor| !ancestor.as_os_str().is_empty() && !ancestor.is_dir());
        for folder in missing.collect::<Vec<_>>().into_iter().rev() {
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

/// Fails if the disk that holds `target` has fewer than `bytes` free.
pub(crate) fn check_room(target: &Path, bytes: u64) -> Result<()> {
    let folder = target.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(Path::new("."));
    // Some network file systems report no size at all.
    if let Some(disk) = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0) {
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(
            bytes <= free,
            Io,
            "{} needs {bytes} bytes, but its disk has only {free} free; free some space, or write to another disk",
            shown(target)
        );
    }
    Ok(())
}

impl StagedOutput {
    /// Starts an output of about `bytes` bytes, and creates its parent folders.
    pub fn begin(target: &Path, bytes: u64) -> Result<Self> {
        ensure!(
            target.file_name().is_some(),
            InvalidArgument,
            "`{}` cannot be used as an output; the path must end in a file or folder name",
            shown(target)
        );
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
        // This removes a trailing slash, which is not valid in the path of a file.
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

    /// Creates a file of `len` bytes. It is `name` in the output folder or, with `None`, the output itself.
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

    /// The name of the stage, which a [`JoinedOutput`] needs to find the files.
    pub fn stage_name(&self) -> &OsStr {
        self.stage.path().file_name().unwrap_or_default()
    }

    /// A temporary file of `len` bytes on the same disk. It is deleted when its last span is dropped.
    pub fn scratch(&self, len: u64) -> Result<Span> {
        FileHandle::scratch(self.stage.path(), &self.target).map(|handle| Span::new(handle, len))
    }

    /// Waits until everything that was written is on the disk. `check_cancelled` is called before each file and folder,
    /// and an error from it stops the sync.
    pub fn sync(&mut self, check_cancelled: impl Fn() -> Result<()>) -> Result<()> {
        #[cfg(target_os = "linux")]
        if self.files.len() == MANY_FILES {
            check_cancelled()?;
            // This reports any write that has failed since the lock was opened.
            rustix::fs::syncfs(&self.lock).map_err(|cause| Error::io("write", &self.target, cause.into()))?;
            self.files.clear();
            self.folders.clear();
        }
        self.files.drain(..).try_for_each(|file| check_cancelled().and_then(|()| file.sync()))?;
        for folder in std::mem::take(&mut self.folders) {
            check_cancelled()?;
            sync_folder(&folder).map_err(|cause| Error::io("write", &self.target, cause))?;
        }
        Ok(())
    }

    /// Syncs the output and renames it to the target. With `overwrites`, a file replaces any file that is there.
    /// Without it, the target must not exist.
    pub fn commit(self, overwrites: bool) -> Result<()> {
        if overwrites { self.finish(overwrite) } else { self.commit_over(&Inventory::default()) }
    }

    /// Like [`commit`](Self::commit), but replaces the files listed in `earlier`, and fails if the target holds any
    /// others.
    pub fn commit_over(self, earlier: &Inventory) -> Result<()> {
        self.finish(|new, target| replace(new, target, earlier))
    }

    fn finish(mut self, rename: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        self.sync(|| Ok(()))?;
        rename(&self.stage.path().join(NEW), &self.target)?;
        let mut new_paths = self.parents.0.iter().chain([&self.target]);
        new_paths
            .try_for_each(|path| sync_folder(parent(path)))
            .map_err(|cause| Error::io("write", &self.target, cause))
    }
}

/// Access to the files of a [`StagedOutput`] that several processes write. One of them began it, and will commit it.
pub(crate) struct JoinedOutput {
    target: PathBuf,
    new: PathBuf,
    pool: FilePool,
    files: Vec<Span>,
}

impl JoinedOutput {
    pub fn new(target: &Path, stage_name: &OsStr) -> Self {
        let new = parent(target).join(stage_name).join(NEW);
        Self { target: target.into(), new, pool: FilePool::default(), files: Vec::new() }
    }

    /// Opens the file that [`StagedOutput::create`] created for the same arguments.
    pub fn open(&mut self, name: Option<&str>, len: u64) -> Result<Span> {
        let [path, label] = [&self.new, &self.target].map(|root| name.map_or(root.clone(), |name| root.join(name)));
        Ok(self.files.push_mut(Span::new(FileHandle::shared_output(path, &label, &self.pool)?, len)).clone())
    }

    /// Waits until everything that this process wrote is on the disk.
    pub fn sync(self) -> Result<()> {
        self.files.iter().try_for_each(Span::sync)
    }
}

/// The hostname, reduced to characters that are safe in a file name. It is empty if it cannot be read.
fn machine_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.chars().filter(|&letter| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '.')).collect()
}

/// Creates a stage in `folder`, and locks it.
fn locked_stage(folder: &Path) -> io::Result<(TempDir, File)> {
    let prefix = format!("{STAGE_PREFIX}{}-", machine_name());
    let stage = tempfile::Builder::new().prefix(&prefix).tempdir_in(folder)?;
    let lock = File::open(stage.path())?;
    // A failure is harmless: on a file system without locks, no other writer can lock the stage to remove it either.
    let _ = lock.lock();
    // Before we locked the stage, another writer may have removed it as abandoned.
    stage.path().metadata().map(|_| (stage, lock))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// Whether a stage may be in use on another machine. On NFS, a lock on a folder is visible only on the machine that
/// took it.
fn may_be_live_elsewhere(stage: &fs::DirEntry) -> bool {
    let name = stage.file_name().to_string_lossy().into_owned();
    let machine_and_random = name.strip_prefix(STAGE_PREFIX).and_then(|suffix| suffix.rsplit_once('-'));
    let age = stage.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    machine_and_random.is_some_and(|(machine, _)| machine != machine_name())
        && age.is_none_or(|age| age < FOREIGN_LIFETIME)
}

/// Removes the stages that killed writers left in `folder`. Errors are ignored, since they do not prevent writing.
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
        let machine = machine_name();
        let stages = [
            format!("{machine}-aaaaaa"),
            "bbbbbb".into(),
            format!("{machine}-2-cccccc"),
            format!("{machine}-2-dddddd"),
        ]
        .map(|name| folder.path().join(format!("{STAGE_PREFIX}{name}")));
        for stage in &stages {
            fs::create_dir(stage).unwrap();
        }
        File::open(&stages[3]).unwrap().set_modified(SystemTime::now() - 2 * FOREIGN_LIFETIME).unwrap();
        remove_abandoned(folder.path());
        assert_eq!(stages.map(|stage| stage.exists()), [false, false, true, false]);
    }
}
