//! Updating a tree through a `&mut`, when a trace may be open.
//!
//! State from outside a trace must not take the trace's values: they have no elements once it ends,
//! and the old ones would be lost.

use super::flatten::tree_leaves;
use super::signature::Signature;
use super::visit::Tree;
use super::walk::copy_of;
use crate::error::{Result, ensure};
use crate::trace::{NamedArray, innermost, is_tracing, only_shapes_matter};

/// Whether `new` may take the place of `old`. Under `eval_shape`, state from outside stays as it is,
/// since its shapes are the same. Under any other transform, updating it is an error.
pub(crate) fn may_replace(old: &dyn Tree, new: &dyn Tree) -> Result<bool> {
    if !is_tracing() {
        return Ok(true);
    }
    let (old_leaves, new_leaves) = (tree_leaves(old)?, tree_leaves(new)?);
    // Real values may take the place of any state, except where nothing at all is to happen.
    let loses_values = only_shapes_matter() || new_leaves.iter().any(|leaf| leaf.is_placeholder());
    let trace =
        if loses_values { Some(innermost()) } else { new_leaves.into_iter().filter_map(NamedArray::traced_by).max() };
    if trace.is_none_or(|trace| old_leaves.iter().all(|leaf| leaf.made_in() >= trace)) {
        return Ok(true);
    }
    ensure!(
        only_shapes_matter() && Signature::of(&[old])? == Signature::of(&[new])?,
        NoValues,
        "cannot update state from outside a traced function, since its values would be lost; it is unchanged. \
         Clone it inside the function, update the clone, and return that"
    );
    Ok(false)
}

/// Lets `change` work on `tree`, under the rule of [`may_replace`]. Outside a trace nothing is cloned, so
/// memory can be donated.
pub(crate) fn update<T: Tree>(tree: &mut T, change: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
    if !is_tracing() {
        return change(tree);
    }
    let mut copy = copy_of(tree)?;
    change(&mut copy)?;
    if may_replace(tree, &copy)? {
        *tree = copy;
    }
    Ok(())
}
