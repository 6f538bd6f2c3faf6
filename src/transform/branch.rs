//! Branches and loops that depend on values.

use super::leaves::{PendingTree, fused_tree, leaves_like, owned_leaves, with_leaves};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Binary;
use crate::origin::Origin;
use crate::trace::{self, NamedArray};
use crate::tree::Tree;

/// The result of `if_true` if `predicate`, a boolean scalar, is true, and that of `if_false` otherwise.
///
/// Both are traced, and must give the same structure, dtypes and axes. Only one runs, and the other
/// leaves no NaN in a gradient. Under [`vmap`](crate::vmap), each entry takes its own branch.
///
/// ```
/// # use axtree::{cond, prelude::*};
/// let root = |x: &NamedArray| cond(&x.gt(0.0)?, || x.sqrt(), || x * 3.0);
/// assert_eq!(grad(&NamedArray::scalar(-4.0f32), root)?.item::<f32>()?, 3.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn cond<T: Tree>(
    predicate: &NamedArray,
    if_true: impl FnOnce() -> Result<T>,
    if_false: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _origin = Origin::enter_caller();
    check_predicate("cond", predicate)?;
    let branches: [Box<dyn FnOnce() -> Result<T>>; 2] = [Box::new(if_true), Box::new(if_false)];
    fused_tree(|| choose("cond", &(!predicate)?.convert(DType::I32)?, branches.into_iter().map(|branch| branch())))
}

/// The result of `branch(index)`, for an integer scalar `index`, which is clamped to `0..count`.
///
/// `branch` is traced once for each number. All else is as in [`cond`].
///
/// ```
/// # use axtree::{prelude::*, switch};
/// let (x, functions) = (NamedArray::scalar(-4.0f32), [NamedArray::sign, NamedArray::abs, NamedArray::square]);
/// assert_eq!(switch(&NamedArray::scalar(2), 3, |branch| functions[branch](&x))?.item::<f32>()?, 16.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn switch<T: Tree>(index: &NamedArray, count: usize, branch: impl FnMut(usize) -> Result<T>) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(index.dtype().is_integer(), DType, "switch: the index must be an integer, not {}", index.ty());
    ensure!(
        index.axes().is_empty(),
        Axis,
        "switch: the index must be a scalar, not {}; use `vmap` to choose for each entry",
        index.ty()
    );
    ensure!((1..=i32::MAX as usize).contains(&count), InvalidArgument, "switch: cannot choose among {count} branches");
    fused_tree(|| {
        let last = index.dtype().integer_range().1.min(count as i128 - 1) as usize;
        let index = index.with(Binary::Max, 0)?.with(Binary::Min, last)?.convert(DType::I32)?;
        choose("switch", &index, (0..count).map(branch))
    })
}

/// Each step of `branches` traces one.
fn choose<T: Tree>(
    name: &str,
    index: &NamedArray,
    mut branches: impl ExactSizeIterator<Item = Result<T>>,
) -> Result<T> {
    let mut first = PendingTree::new();
    let leaves = trace::switch(index, branches.len(), |number| match branches.next().transpose()? {
        Some(result) if number == 0 => first.hold(result),
        Some(result) => leaves_like(first.tree()?, &result)
            .map_err(|error| error.context(format_args!("{name}: the branches give different results"))),
        None => Ok(Vec::new()),
    })?;
    first.finish(leaves)
}

/// Passes `state` through `step` for as long as `predicate` gives a true scalar, in one XLA loop.
///
/// `step` must keep the state's structure, dtypes and axes. Under [`vmap`](crate::vmap), each entry
/// stops by itself. The loop has a [`jvp`](crate::jvp), but a [`grad`](crate::grad) through it is an
/// error: use [`scan`](crate::scan) for that.
///
/// ```
/// # use axtree::{prelude::*, while_loop};
/// let power = while_loop(&NamedArray::scalar(1), |x| x.lt(100), |x| x * 3)?;
/// assert_eq!(power.item::<i32>()?, 243);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn while_loop<T: Tree>(
    state: &T,
    predicate: impl FnOnce(&T) -> Result<NamedArray>,
    step: impl FnOnce(&T) -> Result<T>,
) -> Result<T> {
    let _origin = Origin::enter_caller();
    let condition = |leaves| {
        let goes_on = predicate(&with_leaves(state, leaves)?)?;
        check_predicate("while_loop", &goes_on).map(|()| goes_on)
    };
    let body = |leaves| {
        let next = step(&with_leaves(state, leaves)?)?;
        leaves_like(state, &next).map_err(|error| error.context("while_loop: a step changes the state"))
    };
    with_leaves(state, trace::while_loop(&owned_leaves(state)?, condition, body)?)
}

fn check_predicate(name: &str, predicate: &NamedArray) -> Result<()> {
    let ty = predicate.ty();
    ensure!(ty.dtype() == DType::Bool, DType, "{name}: the predicate must be a boolean, not {ty}");
    ensure!(
        ty.axes().is_empty(),
        Axis,
        "{name}: the predicate must be a scalar, not {ty}; use `any` or `all`, or `vmap` to decide for each entry"
    );
    Ok(())
}
