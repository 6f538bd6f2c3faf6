//! Rematerialization: recomputing values in the backward pass to save memory.

use super::leaves::PendingTree;
use crate::error::Result;
use crate::ir::RematPolicy;
use crate::origin::Origin;
use crate::trace;
use crate::tree::Tree;

/// Returns the result of `f`, and rematerializes its intermediate values, like `jax.checkpoint`. A gradient recomputes
/// them in the backward pass instead of saving them as residuals.
///
/// ```
/// # use axtree::{RematPolicy, prelude::*, remat, remat_with};
/// let x = NamedArray::scalar(0.0f32);
/// assert_eq!(grad(&x, |x| remat(|| x.sin()?.sin()))?.item::<f32>()?, 1.0);
/// assert_eq!(grad(&x, |x| remat_with(RematPolicy::KeepProducts, || x.sin()?.sin()))?.item::<f32>()?, 1.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn remat<R: Tree>(f: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    remat_with(RematPolicy::KeepNothing, f)
}

/// Like [`remat`], but the intermediate values that `policy` selects are saved. Values computed in a loop or a branch
/// inside `f` are always recomputed. See the example of [`remat`].
#[track_caller]
pub fn remat_with<R: Tree>(policy: RematPolicy, f: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    let mut result = PendingTree::new();
    let leaves = trace::remat(policy, || result.hold(f()?))?;
    result.finish(leaves)
}
