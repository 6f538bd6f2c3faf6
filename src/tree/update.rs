//! Updating a tree through a `&mut` while a trace may be open.
//!
//! A tree from outside a trace must not be overwritten with that trace's tracers. They have no values once the trace
//! ends, so the tree's old values would be lost.

use super::flatten::tree_leaves;
use super::signature::Signature;
use super::visit::Tree;
use super::walk::copy_of;
use crate::error::{Result, ensure};
use crate::trace::{NamedArray, innermost, is_tracing, only_shapes_matter};

/// Decides whether `new` may overwrite `old`.
///
/// If `old` comes from outside the trace that `new` belongs to, this is an error. The exception is `eval_shape`: if the
/// update changes no shapes, the result is `Ok(false)`, and the caller skips the update.
pub(crate) fn may_replace(old: &dyn Tree, new: &dyn Tree) -> Result<bool> {
    if !is_tracing() {
        return Ok(true);
    }
    let (old_leaves, new_leaves) = (tree_leaves(old)?, tree_leaves(new)?);
    // The trace inside which `old` must have been created. Concrete arrays may overwrite any state, so they need none,
    // except under `eval_shape`, which must have no side effects.
    let owning_trace = if only_shapes_matter() || new_leaves.iter().any(|leaf| leaf.is_placeholder()) {
        Some(innermost())
    } else {
        new_leaves.into_iter().filter_map(NamedArray::traced_by).max()
    };
    if owning_trace.is_none_or(|trace| old_leaves.iter().all(|leaf| leaf.made_in() >= trace)) {
        return Ok(true);
    }
    ensure!(
        only_shapes_matter() && Signature::of(&[old])? == Signature::of(&[new])?,
        NoValues,
        "cannot update state from outside a traced function, because tracers would overwrite its values; the state is \
         unchanged. Clone it inside the function, update the clone, and return the clone"
    );
    Ok(false)
}

/// Applies `change` to `tree`, subject to [`may_replace`]. Outside a trace the tree is not cloned, so its buffers can
/// be donated.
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
