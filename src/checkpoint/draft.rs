//! A checkpoint's files while they are being written.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::leaf::LeafSpans;
use super::manifest::{Files, Layered, Manifest, is_file_name};
use crate::error::{Result, bail, ensure};
use crate::store::output::StagedOutput;
use crate::store::replace::Inventory;
use crate::store::span::Span;
use crate::store::text::{quoted, shown};
use crate::store::weights::names_in;

/// How [`save_with`](super::save_with) and [`save_in_background`](super::save_in_background) write a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct SaveOptions {
    pub(super) shard_bytes: Option<u64>,
}

impl SaveOptions {
    /// One file, as [`save`](super::save) writes it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes a folder of shards with an index, named as transformers names them. Each holds at most `bytes` of data,
    /// or one tensor. If one shard is enough, it is `model.safetensors` and needs no index.
    ///
    /// The folder replaces an earlier one only if that holds nothing but such files.
    #[must_use]
    pub fn shard_bytes(mut self, bytes: u64) -> Self {
        self.shard_bytes = Some(bytes);
        self
    }

    pub(super) fn is_folder(&self) -> bool {
        self.shard_bytes.is_some()
    }

    pub(super) fn files(&self, manifest: &Manifest) -> Result<Files> {
        ensure!(self.shard_bytes != Some(0), InvalidArgument, "`shard_bytes` must be at least 1");
        manifest.files(self.shard_bytes.unwrap_or(u64::MAX))
    }
}

/// Held by a save in the background. Any later save waits for it, and so is never overwritten by an earlier one.
pub(super) struct Turn(());

static IS_TAKEN: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

impl Turn {
    fn when_free() -> MutexGuard<'static, bool> {
        let is_taken = IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        RELEASED.wait_while(is_taken, |is_taken| *is_taken).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait() {
        drop(Self::when_free());
    }

    pub fn take() -> Self {
        *Self::when_free() = true;
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner) = false;
        RELEASED.notify_all();
    }
}

/// A checkpoint that has its headers, and is still hidden. Dropping it leaves nothing.
pub(super) struct CheckpointDraft {
    output: StagedOutput,
    /// For a folder, the files of the earlier checkpoint.
    replaces: Option<Inventory>,
}

impl CheckpointDraft {
    /// Makes the files, and says where in them each leaf goes.
    pub fn begin(manifest: Manifest, path: &Path, options: &SaveOptions) -> Result<(Self, Vec<(Layered, LeafSpans)>)> {
        let files = options.files(&manifest)?;
        let (draft, shards) = Self::create(&files, path, options)?;
        Ok((draft, manifest.placed_in(&files, &shards)))
    }

    /// Makes the files, and gives the whole of each shard.
    pub fn create(files: &Files, path: &Path, options: &SaveOptions) -> Result<(Self, Vec<Span>)> {
        let is_folder = options.is_folder();
        ensure!(is_folder || !path.is_dir(), InvalidArgument, "{} is a folder; name a file in it", shown(path));
        let replaces = is_folder.then(|| earlier_shards(path)).transpose()?;
        let mut output = StagedOutput::begin(path, files.shards.iter().map(|(_, header)| header.file_len).sum())?;
        let mut shards = Vec::new();
        for (name, header) in &files.shards {
            shards.push_mut(output.create(is_folder.then_some(name), header.file_len)?).write_at(0, &header.bytes)?;
        }
        if let Some((name, text)) = &files.index {
            output.create(Some(name), text.len() as u64)?.write_at(0, text.as_bytes())?;
        }
        Ok((Self { output, replaces }, shards))
    }

    /// Waits until the headers are on the disk, and closes the files.
    pub fn synced(mut self) -> Result<Self> {
        self.output.sync(|| Ok(()))?;
        Ok(self)
    }

    pub fn stage_name(&self) -> &OsStr {
        self.output.stage_name()
    }

    pub fn commit(self) -> Result<()> {
        match self.replaces {
            Some(earlier) => self.output.commit_over(&earlier),
            None => self.output.commit(true),
        }
    }
}

/// What a folder of shards at `path` would replace. It fails if that is anything but an earlier one.
pub(super) fn earlier_shards(path: &Path) -> Result<Inventory> {
    let earlier = Inventory::take(path)?;
    if path.symlink_metadata().is_ok() {
        ensure!(
            path.is_dir(),
            InvalidArgument,
            "{} is no folder, and shards go in one; name another path",
            shown(path)
        );
        let (names, undecodable) = names_in(path)?;
        let is_other = |name: &&String| !is_file_name(name) || path.join(name).is_dir();
        if let Some(other) = names.iter().find(is_other).or(undecodable.first()) {
            bail!(
                Io,
                "{} holds {}, which is no shard or index, so it is left as it is; save to a folder of the checkpoint's own",
                shown(path),
                quoted(other)
            );
        }
    }
    Ok(earlier)
}
