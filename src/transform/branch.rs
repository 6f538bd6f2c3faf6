//! Control flow that depends on array values: `cond`, `switch` and `while_loop`.

use super::leaves::{PendingTree, fused_tree, leaves_like, owned_leaves, with_leaves};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Binary;
use crate::origin::Origin;
use crate::trace::{self, NamedArray};
use crate::tree::Tree;

/// Returns the result of `if_true` if the boolean scalar `predicate` is true, and the result of `if_false` otherwise,
/// like `jax.lax.cond`.
///
/// Both branches are traced, but only one runs, and the other cannot put a NaN into a gradient. Under
/// [`vmap`](crate::vmap), each entry of the batch takes its own branch.
///
/// ```
/// # use axtree::{cond, prelude::*};
/// let root = |x: &NamedArray| cond(&x.gt(0.0)?, || x.sqrt(), || x * 3.0);
/// assert_eq!(grad(&NamedArray::scalar(-4.0f32), root)?.item::<f32>()?, 3.0);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `predicate` is not a boolean scalar, if either branch fails while it is traced, or if the results of the
/// branches differ in structure, dtypes or axes.
#[track_caller]
pub fn cond<T: Tree>(
    predicate: &NamedArray,
    if_true: impl FnOnce() -> Result<T>,
    if_false: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _origin = Origin::enter_caller();
    check_predicate("cond", predicate)?;
    let branches: [Box<dyn FnOnce() -> Result<T>>; 2] = [Box::new(if_true), Box::new(if_false)];
    fused_tree(|| {
        trace_branches("cond", &(!predicate)?.convert(DType::I32)?, branches.into_iter().map(|branch| branch()))
    })
}

/// Returns the result of `branch(index)`, like `jax.lax.switch`. `index` is an integer scalar, and is clamped to
/// `0..count`.
///
/// `branch` is traced once for each number in `0..count`. Gradients and `vmap` work as they do for [`cond`].
///
/// ```
/// # use axtree::{prelude::*, switch};
/// let (x, functions) = (NamedArray::scalar(-4.0f32), [NamedArray::sign, NamedArray::abs, NamedArray::square]);
/// assert_eq!(switch(&NamedArray::scalar(2), 3, |branch| functions[branch](&x))?.item::<f32>()?, 16.0);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `index` is not an integer scalar, if `count` is zero or above `i32::MAX`, if a branch fails while it is
/// traced, or if the results of the branches differ in structure, dtypes or axes.
#[track_caller]
pub fn switch<T: Tree>(index: &NamedArray, count: usize, branch: impl FnMut(usize) -> Result<T>) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(index.dtype().is_integer(), DType, "switch: the index must be an integer, but it is {}", index.ty());
    ensure!(
        index.axes().is_empty(),
        Axis,
        "switch: the index must be a scalar, but it is {}; use `vmap` to choose a branch for each entry",
        index.ty()
    );
    ensure!(
        (1..=i32::MAX as usize).contains(&count),
        InvalidArgument,
        "switch: got {count} branches, but the count must be from 1 to {}",
        i32::MAX
    );
    fused_tree(|| {
        let max_index = index.dtype().integer_range().1.min(count as i128 - 1) as usize;
        let index = index.with(Binary::Max, 0)?.with(Binary::Min, max_index)?.convert(DType::I32)?;
        trace_branches("switch", &index, (0..count).map(branch))
    })
}

/// Traces all branches, and selects one by `index`. `branches` must be lazy: each call of `next` traces one branch.
fn trace_branches<T: Tree>(
    operation: &str,
    index: &NamedArray,
    mut branches: impl ExactSizeIterator<Item = Result<T>>,
) -> Result<T> {
    let mut first_result = PendingTree::new();
    let leaves = trace::switch(index, branches.len(), |number| match branches.next().transpose()? {
        Some(result) if number == 0 => first_result.hold(result),
        Some(result) => leaves_like(first_result.tree()?, &result).map_err(|error| {
            error.context(format_args!("{operation}: all branches must return the same structure, dtypes and axes"))
        }),
        None => Ok(Vec::new()),
    })?;
    first_result.finish(leaves)
}

/// Applies `step` to `state` repeatedly while `predicate` returns true, in one XLA loop, like `jax.lax.while_loop`.
///
/// Under [`vmap`](crate::vmap), each entry of the batch stops independently. The loop supports [`jvp`](crate::jvp) but
/// not [`grad`](crate::grad): use [`scan`](crate::scan) if you need a reverse-mode gradient.
///
/// ```
/// # use axtree::{prelude::*, while_loop};
/// let power = while_loop(&NamedArray::scalar(1), |x| x.lt(100), |x| x * 3)?;
/// assert_eq!(power.item::<i32>()?, 243);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if either function fails while it is traced, if `predicate` does not return a boolean scalar, or if `step`
/// changes the structure, dtypes or axes of the state.
#[track_caller]
pub fn while_loop<T: Tree>(
    state: &T,
    predicate: impl FnOnce(&T) -> Result<NamedArray>,
    step: impl FnOnce(&T) -> Result<T>,
) -> Result<T> {
    let _origin = Origin::enter_caller();
    let condition = |leaves| {
        let should_continue = predicate(&with_leaves(state, leaves)?)?;
        check_predicate("while_loop", &should_continue).map(|()| should_continue)
    };
    let body = |leaves| {
        let next = step(&with_leaves(state, leaves)?)?;
        leaves_like(state, &next).map_err(|error| {
            error.context("while_loop: the step must keep the structure, dtypes and axes of the state")
        })
    };
    with_leaves(state, trace::while_loop(&owned_leaves(state)?, condition, body)?)
}

fn check_predicate(operation: &str, predicate: &NamedArray) -> Result<()> {
    let ty = predicate.ty();
    ensure!(ty.dtype() == DType::Bool, DType, "{operation}: the predicate must be a boolean, but it is {ty}");
    ensure!(
        ty.axes().is_empty(),
        Axis,
        "{operation}: the predicate must be a scalar, but it is {ty}; reduce it with `any` or `all`, or use `vmap` to \
         decide for each entry"
    );
    Ok(())
}
