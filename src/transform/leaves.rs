//! Converting between trees and the flat lists of arrays that graphs work on.

use crate::axis::{Axis, Type};
use crate::error::{Result, ensure, err};
use crate::trace::{NamedArray, fused};
use crate::tree::{LeafMatch, SeenMut, Signature, Tree, fill, leaves, tree_leaves, walk_mut};

/// Clones the leaves of `tree`. The clones share their buffers with the originals.
pub(crate) fn owned_leaves(tree: &dyn Tree) -> Result<Vec<NamedArray>> {
    Ok(tree_leaves(tree)?.into_iter().cloned().collect())
}

/// A copy of `tree` with its leaves replaced by `leaves`.
pub(crate) fn with_leaves<T: Tree>(tree: &T, leaves: impl IntoIterator<Item = NamedArray>) -> Result<T> {
    let mut copy = dyn_clone::clone(tree);
    fill(&mut copy, &mut leaves.into_iter())?;
    Ok(copy)
}

/// Removes `axis` from the holes of `tree`. Call it after removing the axis from the leaves, so that `Part`s still
/// combine.
pub(crate) fn holes_without<T: Tree>(tree: T, axis: Axis) -> Result<T> {
    map_holes(tree, |ty| if ty.has(axis.name) { ty.unstacked(axis.name) } else { Ok(ty.clone()) })
}

/// Adds `axis` to the holes of `tree`: the inverse of [`holes_without`].
pub(crate) fn holes_with<T: Tree>(tree: T, axis: Axis) -> Result<T> {
    map_holes(tree, |ty| if ty.has(axis.name) { Ok(ty.clone()) } else { ty.stacked(axis) })
}

fn map_holes<T: Tree>(mut tree: T, f: impl Fn(&Type) -> Result<Type>) -> Result<T> {
    walk_mut(&mut tree, |_, seen| {
        if let SeenMut::Leaf(hole) = seen
            && hole.is_hole()
        {
            *hole = NamedArray::hole(f(hole.ty())?);
        }
        Ok(())
    })?;
    Ok(tree)
}

/// Stores the tree that a traced function returned, so that it can be rebuilt from the transform's flat outputs.
pub(crate) struct PendingTree<T>(Option<T>);

impl<T: Tree> PendingTree<T> {
    pub fn new() -> Self {
        Self(None)
    }

    /// Stores `tree`, and returns its leaves.
    pub fn hold(&mut self, tree: T) -> Result<Vec<NamedArray>> {
        owned_leaves(self.0.insert(tree))
    }

    /// The stored tree.
    pub fn tree(&self) -> Result<&T> {
        self.0.as_ref().ok_or_else(|| err!(Structure, "the traced function did not run"))
    }

    /// Returns the stored tree with its leaves replaced by `leaves`.
    pub fn finish(self, leaves: Vec<NamedArray>) -> Result<T> {
        let mut tree = self.0.ok_or_else(|| err!(Structure, "the traced function did not run"))?;
        fill(&mut tree, &mut leaves.into_iter())?;
        Ok(tree)
    }
}

/// Runs `work` as a single program instead of one for each operation. Inside a trace, it just calls `work`.
pub(crate) fn fused_tree<T: Tree>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut result = PendingTree::new();
    let leaves = fused(|| result.hold(work()?))?;
    result.finish(leaves)
}

/// Returns the leaves of `tree`, after checking that it has the structure, dtypes and axes of `template`. The order of
/// the axes may differ.
pub(super) fn leaves_like(template: &dyn Tree, tree: &dyn Tree) -> Result<Vec<NamedArray>> {
    let actual = Signature::of(&[template])?.leaves_of(tree, LeafMatch::Axes)?;
    let mut actual_leaves = actual.iter();
    leaves(template, |_, expected| {
        let dtype = actual_leaves.next().map_or(expected.dtype(), |leaf| leaf.dtype());
        ensure!(expected.dtype() == dtype, DType, "expected {}, but found the dtype {dtype}; cast it", expected.ty());
        Ok(())
    })?;
    Ok(actual.into_iter().cloned().collect())
}
