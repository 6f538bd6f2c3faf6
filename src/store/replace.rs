//! Renaming a finished output to its target, without losing any file except those that were meant to be replaced.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::stamp::FileStamp;
use super::text::shown;
use crate::error::{Error, Result, bail, ensure, err};

/// The files that were at an output's path when we decided to replace them. The default is empty.
#[derive(Default)]
pub(crate) struct Inventory {
    /// Every entry except folders, by its path relative to the output. Links are not followed.
    files: HashMap<PathBuf, FileStamp>,
}

impl Inventory {
    /// Records what is at `target` now.
    pub fn take(target: &Path) -> Result<Self> {
        let entries = entries_under(target).map_err(|cause| Error::io("read", target, cause))?;
        let files = entries.into_iter().filter(|(_, metadata)| !metadata.is_dir());
        Ok(Self { files: files.map(|(name, metadata)| (name, FileStamp::of(&metadata))).collect() })
    }

    fn has_unchanged(&self, name: &Path, now: &Metadata) -> bool {
        self.files.get(name).is_some_and(|stamp| stamp.matches(&FileStamp::of(now)))
    }

    /// Fails if `target` holds a file that is new or modified since the inventory was taken.
    fn check(&self, target: &Path) -> Result<()> {
        let entries = entries_under(target).map_err(|cause| Error::io("read", target, cause))?;
        match entries.iter().find(|(name, now)| !now.is_dir() && !self.has_unchanged(name, now)) {
            Some((name, _)) => Err(written_meanwhile(&join_relative(target, name), target)),
            None => Ok(()),
        }
    }

    /// Removes the unchanged files of the inventory from `root`, and then each folder that has become empty.
    fn remove_from(&self, root: &Path) {
        for (name, now) in entries_under(root).unwrap_or_default().iter().rev() {
            if now.is_dir() {
                let _ = fs::remove_dir(join_relative(root, name));
            } else if self.has_unchanged(name, now) {
                let _ = fs::remove_file(join_relative(root, name));
            }
        }
    }
}

/// The error for a `file` that another program wrote at or under `target`.
fn written_meanwhile(file: &Path, target: &Path) -> Error {
    err!(
        Io,
        "something else wrote {} during this run, so {} was left as it is and nothing was written; choose another \
         output, or try again",
        shown(file),
        if file == target { "it".into() } else { shown(target) }
    )
}

/// Like `root.join(name)`, but adds no trailing slash when `name` is empty.
fn join_relative(root: &Path, name: &Path) -> PathBuf {
    if name.as_os_str().is_empty() { root.into() } else { root.join(name) }
}

/// Lists `root` and everything under it, each folder before its contents. Entries that vanish meanwhile are skipped.
fn entries_under(root: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let (mut entries, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(name) = pending.pop() {
        let path = join_relative(root, &name);
        let visited = path.symlink_metadata().and_then(|metadata| {
            for entry in metadata.is_dir().then(|| path.read_dir()).transpose()?.into_iter().flatten() {
                pending.push(name.join(entry?.file_name()));
            }
            Ok(metadata)
        });
        match visited {
            Ok(metadata) => entries.push((name, metadata)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(entries)
}

fn is_unsupported(errno: Errno) -> bool {
    [Errno::INVAL, Errno::NOSYS, Errno::NOTSUP].contains(&errno)
}

/// Renames `new` to `target` unless `target` exists, and returns whether it did. The kernel makes the check, so exactly
/// one of several writers succeeds. A folder may replace an empty folder.
fn rename_if_free(new: &Path, target: &Path) -> io::Result<bool> {
    use io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, NotADirectory};
    let renamed = match new.symlink_metadata()?.is_dir() {
        true => fs::rename(new, target),
        false => match renameat_with(CWD, new, CWD, target, RenameFlags::NOREPLACE) {
            // This happens on NFS, where a hard link is the atomic alternative. Without hard links there is no atomic
            // way, and we fall back to a plain rename.
            Err(errno) if is_unsupported(errno) => match fs::hard_link(new, target) {
                Ok(()) => fs::remove_file(new),
                Err(_) if target.symlink_metadata().is_ok() => Err(AlreadyExists.into()),
                Err(_) => fs::rename(new, target),
            },
            result => result.map_err(Into::into),
        },
    };
    match renamed {
        Err(cause) if matches!(cause.kind(), AlreadyExists | DirectoryNotEmpty | NotADirectory) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Renames the file `new` over any file or link at `target`. It fails if `target` is anything else, such as a folder.
pub(super) fn overwrite(new: &Path, target: &Path) -> Result<()> {
    let failed = |cause| Error::io("write", target, cause);
    if let Ok(old) = target.symlink_metadata() {
        ensure!(
            old.is_file() || old.is_symlink(),
            Io,
            "{} exists and is not a file, so it was left as it is; choose another output",
            shown(target)
        );
    }
    inherit_permissions(new, target).and_then(|()| fs::rename(new, target)).map_err(failed)
}

fn inherit_permissions(new: &Path, target: &Path) -> io::Result<()> {
    match target.symlink_metadata() {
        Ok(old) if old.is_file() && new.is_file() => fs::set_permissions(new, old.permissions()),
        _ => Ok(()),
    }
}

/// Renames `new` to `target`. It fails if `target` holds any file that `earlier` does not list unchanged.
pub(super) fn replace(new: &Path, target: &Path, earlier: &Inventory) -> Result<()> {
    let failed = |cause| Error::io("write", target, cause);
    if rename_if_free(new, target).map_err(failed)? {
        return Ok(());
    }
    let _lock = lock_target(target);
    earlier.check(target)?;
    if earlier.files.is_empty() {
        return Err(written_meanwhile(target, target));
    }
    inherit_permissions(new, target).map_err(failed)?;
    let old = exchange(new, target)?;
    earlier.remove_from(&old);
    rescue_late_writes(&old, target)
}

/// Waits for other runs that are replacing the same target. It gives up after five seconds, because the lock may be
/// held by an unrelated program.
fn lock_target(target: &Path) -> Option<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(target).ok()?;
    for _ in 0..500 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            _ => break,
        }
    }
    Some(file)
}

/// Swaps `new` into `target`, and returns the path in the stage where the old output now is.
fn exchange(new: &Path, target: &Path) -> Result<PathBuf> {
    let failed = |cause| Error::io("write", target, cause);
    match renameat_with(CWD, new, CWD, target, RenameFlags::EXCHANGE) {
        Ok(()) => Ok(new.into()),
        Err(errno) if is_unsupported(errno) => {
            let old = new.with_file_name("old");
            fs::rename(target, &old).map_err(failed)?;
            let claimed = rename_if_free(new, target);
            if !matches!(claimed, Ok(true)) && !rename_if_free(&old, target).unwrap_or(false) {
                let kept = keep_beside(&old, target)?;
                bail!(Io, "cannot write {}; its previous contents were moved to {}", shown(target), shown(&kept));
            }
            if claimed.map_err(failed)? { Ok(old) } else { Err(written_meanwhile(target, target)) }
        }
        Err(errno) => Err(failed(errno.into())),
    }
}

/// Saves files that were written to the old output between the last check and the exchange. Each moves into the new
/// output, where it would have been written a moment later. If its name is taken there, it is kept beside the output.
fn rescue_late_writes(old: &Path, target: &Path) -> Result<()> {
    for entry in old.read_dir().into_iter().flatten().flatten().filter(|_| !old.is_symlink()) {
        let _ = rename_if_free(&entry.path(), &target.join(entry.file_name()));
    }
    if old.symlink_metadata().is_err() || fs::remove_dir(old).is_ok() {
        return Ok(());
    }
    let kept = keep_beside(old, target)?;
    bail!(
        Io,
        "{} was written, but some files of the output that it replaced had just changed or could not be removed; they \
         are now in {}",
        shown(target),
        shown(&kept)
    )
}

/// Moves `old` to the first free name of the form `TARGET.kept-N`, and returns that path.
fn keep_beside(old: &Path, target: &Path) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let kept = target.with_added_extension(format!("kept-{number}"));
        if rename_if_free(old, &kept).map_err(|cause| Error::io("write", &kept, cause))? {
            return Ok(kept);
        }
        number += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_just_before_the_exchange_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let (new, target) = (root.path().join("new"), root.path().join("out"));
        for (folder, text) in [(&new, "new"), (&target, "old")] {
            fs::create_dir(folder).unwrap();
            ["config.json", "weights"].iter().for_each(|name| fs::write(folder.join(name), text).unwrap());
        }
        let earlier = Inventory::take(&target).unwrap();
        ["notes.txt", "config.json"].iter().for_each(|name| fs::write(target.join(name), "mine").unwrap());

        let old = exchange(&new, &target).unwrap();
        earlier.remove_from(&old);
        assert!(rescue_late_writes(&old, &target).unwrap_err().to_string().ends_with("out.kept-1"));
        let texts = ["out/notes.txt", "out/weights", "out/config.json", "out.kept-1/config.json"];
        assert_eq!(
            texts.map(|name| fs::read_to_string(root.path().join(name)).unwrap()),
            ["mine", "new", "new", "mine"]
        );
        assert!(!root.path().join("out.kept-1/weights").exists());
    }
}
