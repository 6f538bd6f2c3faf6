//! Writing a tree as one safetensors file, or as shards with an index.

use std::path::Path;

use super::across_hosts;
use super::draft::{BackgroundSaveLock, CheckpointDraft, SaveOptions};
use super::manifest::Manifest;
use crate::error::Result;
use crate::tree::Tree;

/// Writes the leaves of `tree` to a safetensors file. Each tensor is named by its leaf's path. See the example of the
/// [module](super).
///
/// A [`Stacked`](crate::Stacked) is stored as one tensor for each layer (`blocks.3.attn.weight`), and a random key as
/// its `u64` seed. Axis names are stored in the metadata. Static fields and the holes of a [`Part`](crate::Part) are
/// not stored. The file is synced and then renamed, so an existing file stays intact until the new one is complete.
///
/// If the tree is sharded across the hosts of a [`Job`](crate::devices::Job), every host must call this, with a path on
/// a disk that they all share. Each host writes its own shards.
///
/// # Errors
///
/// - [`NoValues`](crate::ErrorKind::NoValues) if a leaf has only a shape.
/// - [`Axis`](crate::ErrorKind::Axis) if a leaf in a stack lacks the stack's axis.
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if two leaves have the same name, or there are more than 250,000
///   tensors.
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `path` is a folder.
/// - [`Io`](crate::ErrorKind::Io) if the disk is full, or the file cannot be written.
pub fn save<T: Tree>(tree: &T, path: impl AsRef<Path>) -> Result<()> {
    save_with(tree, path, &SaveOptions::new())
}

/// Like [`save`], with [`SaveOptions`] that can split the checkpoint into shards.
///
/// ```
/// use axtree::checkpoint::{SaveOptions, save_with};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("step-0");
/// // Each leaf has 8 bytes, so two fit in a shard.
/// let weights = vec![NamedArray::from_slice(&[1.0f32, 2.0], [("embed", 2)])?; 3];
/// save_with(&weights, &path, &SaveOptions::new().shard_bytes(16))?;
/// assert!(path.join("model-00002-of-00002.safetensors").exists());
/// assert_eq!(checkpoint::load(&weights, &path)?[2].to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// The errors are those of [`save`], except that `path` names a folder when shards are requested. It then also fails if
/// `path` is a file or holds anything but an earlier checkpoint, or if the shard size is 0.
pub fn save_with<T: Tree>(tree: &T, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
    write(tree, path.as_ref(), options).map_err(|error| error.context("checkpoint::save"))
}

fn write(tree: &dyn Tree, path: &Path, options: &SaveOptions) -> Result<()> {
    let manifest = Manifest::of(tree)?;
    BackgroundSaveLock::wait();
    if let Some(member) = across_hosts::job_for(&manifest) {
        return across_hosts::save(member, manifest, path, options);
    }
    let (draft, leaves) = CheckpointDraft::begin(manifest, path, options)?;
    leaves.into_iter().try_for_each(|(leaf, spans)| spans.write(&leaf.in_stored_order()?))?;
    draft.commit()
}
