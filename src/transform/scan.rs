//! `scan` and `fold`: loops along an axis.

use super::leaves::{PendingTree, holes_with, holes_without, leaves_like, owned_leaves, with_leaves};
use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::ir::{RematPolicy, ScanSettings};
use crate::origin::Origin;
use crate::trace::{self, NamedArray};
use crate::tree::{Tree, common_axis, copy_of, leaves};

/// Loops along `axis` with a carry, like `jax.lax.scan`. Returns the final carry, and the outputs of all steps stacked
/// along the axis.
///
/// `f` receives the carry and one slice of `inputs`, and returns the next carry and an output. Leaves of `inputs` that
/// lack the axis are passed unchanged to every step. This is one XLA loop, so `f` is traced once however long the axis
/// is.
///
/// ```
/// # use axtree::prelude::*;
/// let (x, zero) = (NamedArray::from_slice(&[1, 2, 3], [("time", 3)])?, NamedArray::scalar(0));
/// let (total, sums_before) = scan("time", &zero, &x, |sum, x| Ok(((sum + x)?, sum.clone())))?;
/// assert_eq!((total.item::<i32>()?, sums_before.to_vec::<i32>()?), (6, vec![0, 1, 3]));
///
/// // `fold` has a carry but no outputs.
/// assert_eq!(fold("time", &zero, &x, |digits, x| (digits * 10)? + x)?.item::<i32>()?, 123);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - No leaf of `inputs` has the axis, or two have different sizes for it.
/// - `f` fails while it is traced.
/// - The new carry differs from `init` in structure, dtypes or axes. The order of the axes may change.
/// - An output of `f` already has the axis.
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

/// Options for [`scan_with`], which has an example, and for the loops of [`Stacked`](crate::Stacked) and
/// [`Layers`](crate::Layers).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct LoopOptions {
    reverse: bool,
    unroll: usize,
    remat: Option<RematPolicy>,
}

impl LoopOptions {
    /// The defaults: the loop runs forward and is not unrolled, and a gradient saves the expensive intermediate values
    /// of every step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs from the last entry to the first. Each output is still stored at the position of its input. See the example
    /// of [`scan_with`].
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Unrolls `steps` steps into each iteration of the loop and of its gradient. If `steps` is at least the size of
    /// the axis, no loop remains. XLA can optimize across unrolled steps, but takes longer to compile them. See the
    /// example of [`scan_with`].
    pub fn unroll(self, steps: usize) -> Self {
        Self { unroll: steps, ..self }
    }

    /// Rematerializes each step: a gradient saves only the carries and the values that `policy` selects, and recomputes
    /// the rest.
    pub fn remat(self, policy: RematPolicy) -> Self {
        Self { remat: Some(policy), ..self }
    }

    /// Runs `count` steps in a Rust loop instead of an XLA loop, and honors `reverse` and `remat`. `step` receives the
    /// carry and the index.
    pub(crate) fn run_unrolled<C: Tree, Y: Tree>(
        &self,
        count: usize,
        init: &C,
        mut step: impl FnMut(&C, usize) -> Result<(C, Y)>,
    ) -> Result<(C, Vec<Y>)> {
        let (mut carry, mut outputs) = (copy_of(init)?, Vec::new());
        for done in 0..count {
            let index = if self.reverse { count - 1 - done } else { done };
            let (mut next_carry, mut output) = (PendingTree::new(), PendingTree::new());
            let mut carry_count = 0;
            // `remat` works on one flat list: the leaves of the carry, followed by those of the output.
            let mut body = || {
                let (step_carry, step_output) = step(&carry, index)?;
                let carry_leaves = next_carry.hold(step_carry)?;
                carry_count = carry_leaves.len();
                Ok([carry_leaves, output.hold(step_output)?].concat())
            };
            let mut leaves = match self.remat {
                Some(policy) => trace::remat(policy, body)?,
                None => body()?,
            };
            outputs.push(output.finish(leaves.split_off(carry_count))?);
            carry = next_carry.finish(leaves)?;
        }
        if self.reverse {
            outputs.reverse();
        }
        Ok((carry, outputs))
    }
}

/// Like [`scan`], with [`LoopOptions`]. `axis` includes its size, so no leaf of `inputs` needs to have it, and the loop
/// can simply repeat a step.
///
/// ```
/// # use axtree::{LoopOptions, prelude::*, scan_with};
/// let options = LoopOptions::new().reverse().unroll(2);
/// let (_, powers) = scan_with(("step", 4), &options, &NamedArray::scalar(1), &(), |x, ()| Ok(((x * 2)?, x.clone())))?;
/// assert_eq!(powers.to_vec::<i32>()?, [8, 4, 2, 1]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if a leaf of `inputs` has the axis with a different size, or is in a [`Stacked`](crate::Stacked) along that
/// axis but lacks it. The errors of `f` are those listed for [`scan`].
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

/// Like [`scan`], but with no outputs: it returns only the final carry. See the example and the errors there.
#[track_caller]
pub fn fold<C: Tree, X: Tree>(axis: &str, init: &C, inputs: &X, f: impl FnOnce(&C, &X) -> Result<C>) -> Result<C> {
    let _origin = Origin::enter_caller();
    Ok(scan(axis, init, inputs, |carry, input| Ok((f(carry, input)?, ())))?.0)
}

/// Fails if a leaf inside a stack along `axis` no longer has that axis, for example because a `tree_map` reduced it
/// away.
pub(crate) fn check_layered(tree: &dyn Tree, axis: Axis) -> Result<()> {
    let checked = leaves(tree, |path, leaf| {
        let intact = leaf.axes().contains(&axis) || path.stack_axes().all(|stack| stack.name != axis.name);
        ensure!(
            intact,
            Axis,
            "{} is in a stack of {axis}, but does not have that axis; if `tree_map` removed it, use \
             `stacked_map` instead",
            leaf.ty()
        );
        Ok(())
    });
    checked.map_err(|error| error.context("scan"))
}

/// The implementation of every scan. Callers run [`check_layered`] first.
pub(crate) fn scan_along<C: Tree, X: Tree, Y: Tree>(
    axis: Axis,
    options: &LoopOptions,
    init: &C,
    inputs: &X,
    f: impl FnOnce(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let input_leaves = owned_leaves(inputs)?;
    let scanned: Vec<NamedArray> = input_leaves.iter().filter(|leaf| leaf.ty().has(axis.name)).cloned().collect();
    for leaf in &scanned {
        ensure!(
            leaf.axes().contains(&axis),
            Axis,
            "scan: the loop runs along {axis}, but the input {} has a different size for that axis",
            leaf.ty()
        );
    }
    let settings = ScanSettings { axis, reverse: options.reverse, unroll: options.unroll.max(1) };
    let mut outputs = PendingTree::new();
    let carries = owned_leaves(init)?;
    let body = |carry, slices: Vec<NamedArray>| {
        // A leaf with the axis is replaced by this step's slice, and any other leaf is passed as it is.
        let mut slices = slices.into_iter();
        let step_leaves = input_leaves
            .iter()
            .filter_map(|leaf| if leaf.ty().has(axis.name) { slices.next() } else { Some(leaf.clone()) });
        let step_inputs = holes_without(with_leaves(inputs, step_leaves)?, axis)?;
        let (next, output) = f(&with_leaves(init, carry)?, &step_inputs)?;
        let next = leaves_like(init, &next)
            .map_err(|error| error.context("scan: the step must keep the structure, dtypes and axes of the carry"))?;
        let output = outputs.hold(output)?;
        for leaf in &output {
            ensure!(
                !leaf.ty().has(axis.name),
                Axis,
                "scan: the output {} already has the axis `{}`, along which outputs are stacked; rename it in the step",
                leaf.ty(),
                axis.name
            );
        }
        Ok([next, output].concat())
    };
    let (final_carry, stacked_outputs) = trace::scan(settings, &carries, &scanned, |carry, slices| {
        let mut next = match options.remat {
            Some(policy) => trace::remat(policy, || body(carry, slices))?,
            None => body(carry, slices)?,
        };
        let outputs = next.split_off(carries.len());
        Ok((next, outputs))
    })?;
    Ok((with_leaves(init, final_carry)?, holes_with(outputs.finish(stacked_outputs)?, axis)?))
}
