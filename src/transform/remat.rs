//! Trading time for memory in a gradient.

use super::leaves::PendingTree;
use crate::error::Result;
use crate::ir::RematPolicy;
use crate::origin::Origin;
use crate::trace;
use crate::tree::Tree;

/// Gives what `f` gives. A gradient through it computes the values inside again, instead of keeping
/// them in memory.
///
/// ```
/// # use axtree::{prelude::*, remat};
/// let x = NamedArray::scalar(0.0f32);
/// assert_eq!(grad(&x, |x| remat(|| x.sin()?.sin()))?.item::<f32>()?, 1.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn remat<R: Tree>(f: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    remat_with(RematPolicy::KeepNothing, f)
}

/// As [`remat`], keeping some of the values inside. Those in a loop or a branch inside are not kept.
#[track_caller]
pub fn remat_with<R: Tree>(keep: RematPolicy, f: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    let mut result = PendingTree::new();
    let leaves = trace::remat(keep, || result.hold(f()?))?;
    result.finish(leaves)
}
