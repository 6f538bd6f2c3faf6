//! Writing a tree as one safetensors file, or as shards with an index.

use std::path::Path;

use super::across_hosts;
use super::draft::{CheckpointDraft, SaveOptions, Turn};
use super::manifest::Manifest;
use crate::error::Result;
use crate::tree::Tree;

/// Writes the leaves of `tree` to a safetensors file, under their paths.
///
/// A [`Stacked`](crate::Stacked) is stored layer by layer (`blocks.3.attn.weight`), a key as its
/// `u64` seed, and the holes of a [`Part`](crate::Part) not at all. Axis names go in the metadata;
/// static fields are not stored. The file is synced and then renamed, so an earlier one stays whole
/// until the new one is.
///
/// If the tree is spread over the hosts of a [`Job`](crate::devices::Job), all of them must call this, with a path on a
/// disk that they share. Each writes its own part.
pub fn save<T: Tree>(tree: &T, path: impl AsRef<Path>) -> Result<()> {
    save_with(tree, path, &SaveOptions::new())
}

/// As [`save`], with a choice of shards.
pub fn save_with<T: Tree>(tree: &T, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
    write(tree, path.as_ref(), options).map_err(|error| error.context("checkpoint::save"))
}

fn write(tree: &dyn Tree, path: &Path, options: &SaveOptions) -> Result<()> {
    let manifest = Manifest::of(tree)?;
    Turn::wait();
    if let Some(member) = across_hosts::job_for(&manifest) {
        return across_hosts::save(member, manifest, path, options);
    }
    let (draft, leaves) = CheckpointDraft::begin(manifest, path, options)?;
    leaves.into_iter().try_for_each(|(leaf, parts)| parts.write(&leaf.in_stored_order()?))?;
    draft.commit()
}
