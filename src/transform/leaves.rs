//! Taking trees to the flat lists of arrays that graphs work on, and back.

use crate::axis::{Axis, Type};
use crate::error::{Result, ensure, err};
use crate::trace::{NamedArray, fused};
use crate::tree::{Likeness, SeenMut, Signature, Tree, fill, leaves, tree_leaves, walk_mut};

/// The leaves of `tree`, as arrays of their own.
pub(crate) fn owned_leaves(tree: &dyn Tree) -> Result<Vec<NamedArray>> {
    Ok(tree_leaves(tree)?.into_iter().cloned().collect())
}

/// A copy of `tree` with these leaves.
pub(crate) fn with_leaves<T: Tree>(tree: &T, leaves: impl IntoIterator<Item = NamedArray>) -> Result<T> {
    let mut copy = dyn_clone::clone(tree);
    fill(&mut copy, &mut leaves.into_iter())?;
    Ok(copy)
}

/// `tree`, whose leaves have lost `axis`, with its holes following them, so that parts still combine.
pub(crate) fn holes_without<T: Tree>(tree: T, axis: Axis) -> Result<T> {
    map_holes(tree, |ty| if ty.has(axis.name) { ty.unstacked(axis.name) } else { Ok(ty.clone()) })
}

/// The opposite of [`holes_without`].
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

/// A tree that a function returned inside a flat transform, waiting for the transform's outputs.
pub(crate) struct PendingTree<T>(Option<T>);

impl<T: Tree> PendingTree<T> {
    pub fn new() -> Self {
        Self(None)
    }

    /// Keeps `tree`, and gives its leaves.
    pub fn hold(&mut self, tree: T) -> Result<Vec<NamedArray>> {
        owned_leaves(self.0.insert(tree))
    }

    /// The tree that is held.
    pub fn tree(&self) -> Result<&T> {
        self.0.as_ref().ok_or_else(|| err!(Structure, "the traced function did not run"))
    }

    /// The tree, with these leaves.
    pub fn finish(self, leaves: Vec<NamedArray>) -> Result<T> {
        let mut tree = self.0.ok_or_else(|| err!(Structure, "the traced function did not run"))?;
        fill(&mut tree, &mut leaves.into_iter())?;
        Ok(tree)
    }
}

/// Computes the tree that `work` returns in one program, unless a trace is open already.
pub(crate) fn fused_tree<T: Tree>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut result = PendingTree::new();
    let leaves = fused(|| result.hold(work()?))?;
    result.finish(leaves)
}

/// The leaves of `tree`, if it has the structure, dtypes and axes of `like`. The axes may be in another order.
pub(super) fn leaves_like(like: &dyn Tree, tree: &dyn Tree) -> Result<Vec<NamedArray>> {
    let found = Signature::of(&[like])?.leaves_of(tree, Likeness::Axes)?;
    let mut others = found.iter();
    leaves(like, |_, expected| {
        let dtype = others.next().map_or(expected.dtype(), |other| other.dtype());
        ensure!(expected.dtype() == dtype, DType, "{} became {dtype}", expected.ty());
        Ok(())
    })?;
    Ok(found.into_iter().cloned().collect())
}
