//! Loops along an axis.

use super::leaves::{Pending, holes_with, holes_without, owned_leaves, with_leaves};
use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::ir::Loop;
use crate::trace::{self, NamedArray};
use crate::tree::{Likeness, Signature, Tree, common_axis, leaves};

/// Passes a carry along `axis`, and stacks what each step gives besides. It is one XLA loop: `f` is
/// traced once, however long the axis.
///
/// `f` sees the carry, and the leaves of `inputs` less that axis; leaves that lack it are the same
/// in every step. The carry that it returns must have the structure, dtypes and axes of `init`,
/// though the axes may come in another order.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[1, 2, 3], [("time", 3)])?;
/// let (total, before) = scan("time", &NamedArray::scalar(0), &x, |sum, x| Ok(((sum + x)?, sum.clone())))?;
/// assert_eq!((total.item::<i32>()?, before.to_vec::<i32>()?), (6, vec![0, 1, 3]));
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn scan<C: Tree, X: Tree, Y: Tree>(
    axis: &str,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let axis = common_axis(inputs, axis).map_err(|error| error.context("scan"))?;
    check_layered(inputs, axis)?;
    scan_along(axis, init, inputs, f)
}

/// A [`scan`] that gives only the last carry.
pub fn fold<C: Tree, X: Tree>(axis: &str, init: &C, inputs: &X, f: impl FnOnce(&C, &X) -> Result<C>) -> Result<C> {
    Ok(scan(axis, init, inputs, |carry, input| Ok((f(carry, input)?, ())))?.0)
}

/// Refuses a leaf that is in a stack along `axis` and has lost that axis.
pub(crate) fn check_layered(tree: &dyn Tree, axis: Axis) -> Result<()> {
    let checked = leaves(tree, |path, leaf| {
        let intact = leaf.axes().contains(&axis) || path.stack_axes().all(|stack| stack.name != axis.name);
        ensure!(
            intact,
            Axis,
            "{} is in a stack of {axis} without that axis; `stacked_map` would have kept it",
            leaf.ty()
        );
        Ok(())
    });
    checked.map_err(|error| error.context("scan"))
}

pub(crate) fn scan_along<C: Tree, X: Tree, Y: Tree>(
    axis: Axis,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let all = owned_leaves(inputs)?;
    let sliced: Vec<NamedArray> = all.iter().filter(|leaf| leaf.ty().has(axis.name)).cloned().collect();
    for leaf in &sliced {
        ensure!(leaf.axes().contains(&axis), Axis, "scan: {} does not have the loop's size, {axis}", leaf.ty());
    }
    let mut outputs = Pending::new();
    let (last, stacks) = trace::scan(Loop { axis, reverse: false }, &owned_leaves(init)?, &sliced, |carry, steps| {
        let mut steps = steps.into_iter();
        let step =
            all.iter().filter_map(|leaf| if leaf.ty().has(axis.name) { steps.next() } else { Some(leaf.clone()) });
        let (next, output) = f(&with_leaves(init, carry)?, &holes_without(with_leaves(inputs, step)?, axis)?)?;
        let next = same_carry(init, &next).map_err(|error| error.context("scan: a step changes the carry"))?;
        let output = outputs.hold(output)?;
        for leaf in &output {
            ensure!(
                !leaf.ty().has(axis.name),
                Axis,
                "scan: an output, {}, already has the axis `{}`",
                leaf.ty(),
                axis.name
            );
        }
        Ok((next, output))
    })?;
    Ok((with_leaves(init, last)?, holes_with(outputs.finish(stacks)?, axis)?))
}

/// The leaves of `next`, if it can take the place of `init`.
fn same_carry(init: &dyn Tree, next: &dyn Tree) -> Result<Vec<NamedArray>> {
    let next = Signature::of(&[init])?.leaves_of(next, Likeness::Axes)?;
    let mut others = next.iter();
    leaves(init, |_, before| {
        let after = others.next().map_or(before.dtype(), |after| after.dtype());
        ensure!(before.dtype() == after, DType, "{} became {after}", before.ty());
        Ok(())
    })?;
    Ok(next.into_iter().cloned().collect())
}
