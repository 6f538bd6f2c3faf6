//! Saving while the program goes on.

use std::io::Write;
use std::path::Path;
use std::thread::JoinHandle;

use super::across_hosts;
use super::draft::{CheckpointDraft, SaveOptions, Turn};
use super::leaf::LeafSpans;
use super::manifest::{Layered, Manifest};
use crate::error::{Error, Result, err};
use crate::runtime::runtime;
use crate::trace::NamedArray;
use crate::tree::Tree;

const OPERATION: &str = "checkpoint::save_in_background";

/// A save that is going on in the background. Dropping it waits too, but can only print a failure.
#[derive(Debug)]
#[must_use = "dropping this waits for the save; keep it, and `wait` for it later"]
pub struct Saving(Option<JoinHandle<Result<()>>>);

/// As [`save_with`](super::save_with), but the files are written while the program goes on. They get the values that
/// `tree` has now, whatever becomes of it. An earlier save in the background is waited for first.
///
/// From an accelerator, the values are copied to the host before this returns, so no device memory is held.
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
pub fn save_in_background<T: Tree>(tree: &T, path: impl AsRef<Path>, options: &SaveOptions) -> Result<Saving> {
    start(tree, path.as_ref(), options).map_err(|error| error.context(OPERATION))
}

/// The values that a leaf had when the save began.
enum Snapshot {
    /// Memory that is shared is never donated, so holding the array keeps its values.
    Held(NamedArray),
    Copied(Vec<u8>),
}

impl Snapshot {
    fn of(leaf: Layered) -> Result<Self> {
        let leaf = leaf.in_stored_order()?;
        match leaf.storage().is_some() && runtime()?.client.is_cpu() {
            true => Ok(Self::Held(leaf)),
            false => leaf.read().map(Self::Copied),
        }
    }

    fn write(self, parts: &LeafSpans) -> Result<()> {
        match self {
            Self::Held(leaf) => parts.write(&leaf),
            Self::Copied(bytes) => parts.write_at(0, &bytes),
        }
    }
}

fn start(tree: &dyn Tree, path: &Path, options: &SaveOptions) -> Result<Saving> {
    // The program may change its working folder meanwhile.
    let path = std::path::absolute(path).map_err(|cause| Error::io("write", path, cause))?;
    let (manifest, turn) = (Manifest::of(tree)?, Turn::take());
    if let Some(member) = across_hosts::job_for(&manifest) {
        return spawn(turn, &path, across_hosts::begin_in_background(member, manifest, &path, options)?);
    }
    let (draft, leaves) = CheckpointDraft::begin(manifest, &path, options)?;
    let snapshots = leaves.into_iter().map(|(leaf, parts)| Ok((Snapshot::of(leaf)?, parts)));
    let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
    spawn(turn, &path, move || {
        snapshots.into_iter().try_for_each(|(snapshot, parts)| snapshot.write(&parts))?;
        draft.commit()
    })
}

fn spawn(turn: Turn, path: &Path, write: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Saving> {
    let write = move || {
        let _turn = turn;
        write()
    };
    let thread = std::thread::Builder::new().name("axtree-save".into()).spawn(write);
    Ok(Saving(Some(thread.map_err(|cause| Error::io("start a thread to write", path, cause))?)))
}

impl Saving {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits until the checkpoint is on the disk under its name, or has failed and left nothing.
    pub fn wait(mut self) -> Result<()> {
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let outcome = self.0.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|_| Err(err!(Io, "its thread panicked"))).map_err(|error| error.context(OPERATION))
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            tracing::warn!("{error}");
            let _ = writeln!(std::io::stderr(), "axtree: warning: {error}");
        }
    }
}
