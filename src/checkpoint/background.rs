//! Saving in a background thread while the program continues.

use std::path::Path;
use std::thread::JoinHandle;

use super::across_hosts;
use super::draft::{BackgroundSaveLock, CheckpointDraft, SaveOptions};
use super::leaf::LeafSpans;
use super::manifest::{Manifest, SavedLeaf};
use crate::error::{Error, Result, err, warn};
use crate::runtime::runtime;
use crate::trace::NamedArray;
use crate::tree::Tree;

const OPERATION: &str = "checkpoint::save_in_background";

/// A handle on a save that is running in the background. See the example of [`save_in_background`].
///
/// Call [`wait`](Self::wait) to get the result. Dropping the handle also waits, but can only print a failure as a
/// warning.
#[derive(Debug)]
#[must_use = "dropping this blocks until the save has finished; keep it, and call `wait` later"]
pub struct Saving(Option<JoinHandle<Result<()>>>);

/// Like [`save_with`](super::save_with), but writes the files in the background while the program continues.
///
/// The checkpoint holds the values that `tree` has now, even if the tree is updated or donated afterwards. If an
/// earlier background save is still running, this waits for it first.
///
/// On an accelerator, the values are copied to the host before this returns, so the save holds no device memory.
///
/// ```
/// use axtree::checkpoint::{SaveOptions, save_in_background};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("weights.safetensors");
/// let mut weights = vec![NamedArray::ones([("embed", 4)], DType::F32)?];
/// let saving = save_in_background(&weights, &path, &SaveOptions::new())?;
/// weights[0] = (&weights[0] * 0.5)?;
/// saving.wait()?;
/// assert_eq!(checkpoint::load(&weights, &path)?[0].to_vec::<f32>()?, [1.0; 4]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// The errors of [`save`](super::save) that can be found in advance are returned at once: an invalid tree or path, or a
/// disk without enough space. A failure while writing is returned by [`Saving::wait`].
pub fn save_in_background<T: Tree>(tree: &T, path: impl AsRef<Path>, options: &SaveOptions) -> Result<Saving> {
    start(tree, path.as_ref(), options).map_err(|error| error.context(OPERATION))
}

/// The values that a leaf had when the save began.
enum Snapshot {
    /// A buffer that has another reference is never donated, so holding the array preserves its values.
    Held(NamedArray),
    /// The bytes of an array on an accelerator, copied to the host.
    Copied(Vec<u8>),
}

impl Snapshot {
    fn of(leaf: SavedLeaf) -> Result<Self> {
        let leaf = leaf.in_stored_order()?;
        match leaf.storage().is_some() && runtime()?.client.is_cpu() {
            true => Ok(Self::Held(leaf)),
            false => leaf.read().map(Self::Copied),
        }
    }

    fn write(self, spans: &LeafSpans) -> Result<()> {
        match self {
            Self::Held(leaf) => spans.write(&leaf),
            Self::Copied(bytes) => spans.write_at(0, &bytes),
        }
    }
}

fn start(tree: &dyn Tree, path: &Path, options: &SaveOptions) -> Result<Saving> {
    // The program may change its working directory during the save.
    let path = std::path::absolute(path).map_err(|cause| Error::io("write", path, cause))?;
    let (manifest, lock) = (Manifest::of(tree)?, BackgroundSaveLock::take());
    if let Some(member) = across_hosts::job_for(&manifest) {
        return spawn(lock, &path, across_hosts::begin_in_background(member, manifest, &path, options)?);
    }
    let (draft, leaves) = CheckpointDraft::begin(manifest, &path, options)?;
    let snapshots = leaves.into_iter().map(|(leaf, spans)| Ok((Snapshot::of(leaf)?, spans)));
    let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
    spawn(lock, &path, move || {
        snapshots.into_iter().try_for_each(|(snapshot, spans)| snapshot.write(&spans))?;
        draft.commit()
    })
}

/// Runs `write` in a new thread, which holds the lock until it has finished.
fn spawn(lock: BackgroundSaveLock, path: &Path, write: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Saving> {
    let write = move || {
        let _lock = lock;
        write()
    };
    let thread = std::thread::Builder::new().name("axtree-save".into()).spawn(write);
    Ok(Saving(Some(thread.map_err(|cause| Error::io("start a thread to write", path, cause))?)))
}

impl Saving {
    /// Whether the save has ended, so that [`wait`](Self::wait) would not block.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits until the checkpoint is on the disk under its final name. If the save failed, this returns the error, and
    /// no partial output is left.
    pub fn wait(mut self) -> Result<()> {
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let outcome = self.0.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome
            .unwrap_or_else(|_| Err(err!(Io, "the thread that was writing the checkpoint panicked")))
            .map_err(|error| error.context(OPERATION))
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            warn(error);
        }
    }
}
