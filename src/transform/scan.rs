//! Loops along an axis.

use super::leaves::{PendingTree, holes_with, holes_without, leaves_like, owned_leaves, with_leaves};
use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::ir::{RematPolicy, ScanSettings};
use crate::origin::Origin;
use crate::trace::{self, NamedArray};
use crate::tree::{Tree, common_axis, copy_of, leaves};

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
#[track_caller]
pub fn scan<C: Tree, X: Tree, Y: Tree>(
    axis: &str,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let _origin = Origin::enter_caller();
    let axis = common_axis(inputs, axis).map_err(|error| error.context("scan"))?;
    scan_with(axis, &LoopOptions::new(), init, inputs, f)
}

/// How a loop runs, for [`scan_with`] and [`Stacked::scan_with`](crate::Stacked::scan_with).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct LoopOptions {
    reverse: bool,
    unroll: usize,
    remat: Option<RematPolicy>,
}

impl LoopOptions {
    /// First entry first, one step in each pass, and a gradient that keeps the costly values of every step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Goes from the last entry to the first. Each output still stands at its input's position.
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Writes out this many steps in each pass of the loop, and of its gradient. With the axis's size or more,
    /// no loop is left. XLA can then optimize across the steps, and takes longer to compile.
    pub fn unroll(self, steps: usize) -> Self {
        Self { unroll: steps, ..self }
    }

    /// Makes a gradient keep only the carries and `keep`, and compute the rest of each step again.
    pub fn remat(self, keep: RematPolicy) -> Self {
        Self { remat: Some(keep), ..self }
    }

    /// Runs `count` steps as these options say, with no loop: `step` is called with each index.
    pub(crate) fn in_line<C: Tree, Y: Tree>(
        &self,
        count: usize,
        init: &C,
        mut step: impl FnMut(&C, usize) -> Result<(C, Y)>,
    ) -> Result<(C, Vec<Y>)> {
        let (mut carry, mut outputs) = (copy_of(init)?, Vec::new());
        for done in 0..count {
            let index = if self.reverse { count - 1 - done } else { done };
            let (mut next, mut output) = (PendingTree::new(), PendingTree::new());
            let mut carries = 0;
            let mut body = || {
                let (carry, result) = step(&carry, index)?;
                let carry = next.hold(carry)?;
                carries = carry.len();
                Ok([carry, output.hold(result)?].concat())
            };
            let mut leaves = match self.remat {
                Some(keep) => trace::remat(keep, body)?,
                None => body()?,
            };
            outputs.push(output.finish(leaves.split_off(carries))?);
            carry = next.finish(leaves)?;
        }
        if self.reverse {
            outputs.reverse();
        }
        Ok((carry, outputs))
    }
}

/// As [`scan`], with options, along a declared axis. No leaf of `inputs` need have it.
///
/// ```
/// # use axtree::{LoopOptions, prelude::*, scan_with};
/// let options = LoopOptions::new().reverse().unroll(2);
/// let (_, powers) = scan_with(("step", 4), &options, &NamedArray::scalar(1), &(), |x, ()| Ok(((x * 2)?, x.clone())))?;
/// assert_eq!(powers.to_vec::<i32>()?, [8, 4, 2, 1]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn scan_with<C: Tree, X: Tree, Y: Tree>(
    axis: impl Into<Axis>,
    options: &LoopOptions,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let _origin = Origin::enter_caller();
    let axis = axis.into();
    check_layered(inputs, axis)?;
    scan_along(axis, options, init, inputs, f)
}

/// A [`scan`] that gives only the last carry.
#[track_caller]
pub fn fold<C: Tree, X: Tree>(axis: &str, init: &C, inputs: &X, f: impl FnOnce(&C, &X) -> Result<C>) -> Result<C> {
    let _origin = Origin::enter_caller();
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
    options: &LoopOptions,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let all = owned_leaves(inputs)?;
    let sliced: Vec<NamedArray> = all.iter().filter(|leaf| leaf.ty().has(axis.name)).cloned().collect();
    for leaf in &sliced {
        ensure!(leaf.axes().contains(&axis), Axis, "scan: {} does not have the loop's size, {axis}", leaf.ty());
    }
    let (over, mut outputs) =
        (ScanSettings { axis, reverse: options.reverse, unroll: options.unroll.max(1) }, PendingTree::new());
    let carries = owned_leaves(init)?;
    let body = |carry, steps: Vec<NamedArray>| {
        let mut steps = steps.into_iter();
        let step =
            all.iter().filter_map(|leaf| if leaf.ty().has(axis.name) { steps.next() } else { Some(leaf.clone()) });
        let (next, output) = f(&with_leaves(init, carry)?, &holes_without(with_leaves(inputs, step)?, axis)?)?;
        let next = leaves_like(init, &next).map_err(|error| error.context("scan: a step changes the carry"))?;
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
        Ok([next, output].concat())
    };
    let (last, stacks) = trace::scan(over, &carries, &sliced, |carry, steps| {
        let mut next = match options.remat {
            Some(keep) => trace::remat(keep, || body(carry, steps))?,
            None => body(carry, steps)?,
        };
        let outputs = next.split_off(carries.len());
        Ok((next, outputs))
    })?;
    Ok((with_leaves(init, last)?, holes_with(outputs.finish(stacks)?, axis)?))
}
