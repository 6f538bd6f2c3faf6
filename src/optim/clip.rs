//! The global norm of a tree, and gradient clipping by that norm.

use crate::array::operation;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, constant};
use crate::transform::fused_tree;
use crate::tree::{Tree, tree_leaves, tree_map};

/// The Euclidean norm of all float leaves together, as if they were one vector. It is an f32 scalar, or f64 if any leaf
/// is f64. See the example of [`clip_by_global_norm`].
#[track_caller]
pub fn global_norm(tree: &dyn Tree) -> Result<NamedArray> {
    operation("global_norm", || {
        let mut floats = tree_leaves(tree)?;
        floats.retain(|leaf| leaf.dtype().is_float());
        let dtype = if floats.iter().any(|leaf| leaf.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
        floats.iter().try_fold(constant(dtype, 0)?, |sum, leaf| sum + leaf.cast(dtype)?.square()?.sum(..))?.sqrt()
    })
}

/// Scales all float leaves by the same factor, so that their [`global_norm`] is at most `max_norm`, which must be
/// positive. A tree whose norm is already within the limit keeps its values.
///
/// ```
/// # use axtree::{optim::{clip_by_global_norm, global_norm}, prelude::*};
/// let grads = [NamedArray::scalar(6.0f32), NamedArray::scalar(8.0f32)];
/// assert_eq!(global_norm(&grads)?.item::<f32>()?, 10.0);
///
/// let clipped = clip_by_global_norm(&grads, 5.0)?;
/// assert_eq!([clipped[0].item::<f32>()?, clipped[1].item()?], [3.0, 4.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn clip_by_global_norm<T: Tree>(tree: &T, max_norm: f64) -> Result<T> {
    let _origin = Origin::enter_caller();
    fused_tree(|| {
        let factor = clip_factor(tree, max_norm).map_err(|error| error.during("clip_by_global_norm"))?;
        tree_map(tree, |leaf| match leaf.dtype() {
            dtype if dtype.is_float() => {
                (leaf.cast(dtype.accumulator()) * factor.cast(dtype.accumulator())?)?.cast(dtype)
            }
            _ => Ok(leaf.clone()),
        })
    })
}

pub(super) fn check_max_norm(max_norm: f64) -> Result<()> {
    ensure!(max_norm > 0.0, InvalidArgument, "the maximum norm for clipping must be positive, not {max_norm}");
    Ok(())
}

/// The factor, at most 1, that brings the global norm of `tree` down to `max_norm`.
pub(super) fn clip_factor(tree: &dyn Tree, max_norm: f64) -> Result<NamedArray> {
    check_max_norm(max_norm)?;
    (max_norm / global_norm(tree)?)?.minimum(1)
}
