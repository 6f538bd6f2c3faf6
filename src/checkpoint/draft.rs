//! A checkpoint's files while they are being written.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::leaf::LeafSpans;
use super::manifest::{EncodedFiles, Manifest, SavedLeaf, is_checkpoint_file};
use crate::error::{Result, bail, ensure};
use crate::store::output::StagedOutput;
use crate::store::replace::Inventory;
use crate::store::span::Span;
use crate::store::text::{quoted, shown};
use crate::store::weights::names_in;

/// Options for [`save_with`](super::save_with) and [`save_in_background`](super::save_in_background). See the example
/// of [`save_with`](super::save_with).
#[derive(Clone, Debug, Default)]
pub struct SaveOptions {
    pub(super) shard_bytes: Option<u64>,
}

impl SaveOptions {
    /// The default options, which write a single file as [`save`](super::save) does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes a folder of shards and an index, with the file names that transformers uses. Each shard holds at most
    /// `bytes` of data, except that a larger tensor gets a shard to itself. If one shard is enough, it is named
    /// `model.safetensors` and there is no index.
    ///
    /// An existing folder is replaced only if it holds nothing but such shards and their index.
    #[must_use]
    pub fn shard_bytes(mut self, bytes: u64) -> Self {
        self.shard_bytes = Some(bytes);
        self
    }

    pub(super) fn is_folder(&self) -> bool {
        self.shard_bytes.is_some()
    }

    /// Divides the tensors of `manifest` among files, and encodes the headers.
    pub(super) fn files(&self, manifest: &Manifest) -> Result<EncodedFiles> {
        ensure!(self.shard_bytes != Some(0), InvalidArgument, "`shard_bytes` is 0, but must be at least 1");
        manifest.files(self.shard_bytes.unwrap_or(u64::MAX))
    }
}

/// The lock that a background save holds. Every later save waits for it, so an earlier save never overwrites a later
/// one.
pub(super) struct BackgroundSaveLock(());

static IS_TAKEN: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

impl BackgroundSaveLock {
    fn when_free() -> MutexGuard<'static, bool> {
        let is_taken = IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        RELEASED.wait_while(is_taken, |is_taken| *is_taken).unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until no background save is running.
    pub fn wait() {
        drop(Self::when_free());
    }

    pub fn take() -> Self {
        *Self::when_free() = true;
        Self(())
    }
}

impl Drop for BackgroundSaveLock {
    fn drop(&mut self) {
        *IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner) = false;
        RELEASED.notify_all();
    }
}

/// A checkpoint whose files and headers exist in a hidden folder. Dropping it removes them.
pub(super) struct CheckpointDraft {
    output: StagedOutput,
    /// When a folder of shards is written, the files of the earlier checkpoint that it will replace.
    replaces: Option<Inventory>,
}

impl CheckpointDraft {
    /// Creates the files, and returns each leaf with the byte ranges that it must be written to.
    pub fn begin(
        manifest: Manifest,
        path: &Path,
        options: &SaveOptions,
    ) -> Result<(Self, Vec<(SavedLeaf, LeafSpans)>)> {
        let files = options.files(&manifest)?;
        let (draft, shards) = Self::create(&files, path, options)?;
        Ok((draft, manifest.placed_in(&files, &shards)))
    }

    /// Creates the files and writes their headers. It returns a span for each shard file.
    pub fn create(files: &EncodedFiles, path: &Path, options: &SaveOptions) -> Result<(Self, Vec<Span>)> {
        let is_folder = options.is_folder();
        ensure!(
            is_folder || !path.is_dir(),
            InvalidArgument,
            "{} is a folder, but a single file is being saved; give the path of a file, or set `shard_bytes` to save \
             a folder",
            shown(path)
        );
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

/// The files that a folder of shards at `path` would replace. It fails if `path` holds anything but shards and their
/// index.
pub(super) fn earlier_shards(path: &Path) -> Result<Inventory> {
    let earlier = Inventory::take(path)?;
    if path.symlink_metadata().is_ok() {
        ensure!(
            path.is_dir(),
            InvalidArgument,
            "{} is not a folder, but shards are saved in a folder; choose another path",
            shown(path)
        );
        let (names, undecodable) = names_in(path)?;
        let is_unrelated = |name: &&String| !is_checkpoint_file(name) || path.join(name).is_dir();
        if let Some(unrelated) = names.iter().find(is_unrelated).or(undecodable.first()) {
            bail!(
                Io,
                "{} holds {}, which is not a shard or an index, so the folder was left as it is; save to a folder \
                 that holds only the checkpoint",
                shown(path),
                quoted(unrelated)
            );
        }
    }
    Ok(earlier)
}
