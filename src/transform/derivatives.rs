//! Directional derivatives, pullbacks, and gradients written by hand.

use std::cell::RefCell;
use std::fmt;

use super::leaves::{PendingTree, fused_tree, leaves_like, owned_leaves, with_leaves};
use crate::error::Result;
use crate::origin::Origin;
use crate::trace::{self, Backward, Closure, NamedArray, push_forward, traced, types_of};
use crate::tree::{Tree, copy_of, shapes};

/// The value of `f` at `x`, and its derivative in the direction `tangent`, by forward mode.
///
/// `tangent` has the structure, dtypes and axes of `x`. Its leaves that are not floats are ignored, and
/// such leaves of the result get zeros.
///
/// ```
/// # use axtree::{jvp, prelude::*};
/// let (x, direction) = (NamedArray::scalar(3.0f32), NamedArray::scalar(0.5f32));
/// let (y, slope) = jvp(&x, &direction, |x| x.square())?;
/// assert_eq!((y.item::<f32>()?, slope.item::<f32>()?), (9.0, 3.0));
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn jvp<X: Tree, Y: Tree + Clone>(x: &X, tangent: &X, f: impl FnOnce(&X) -> Result<Y>) -> Result<(Y, Y)> {
    let _origin = Origin::enter_caller();
    let leaves = owned_leaves(x)?;
    let tangents = leaves_like(x, tangent).map_err(|error| error.context("jvp: the tangent is unlike the input"))?;
    fused_tree(|| {
        let mut y = PendingTree::new();
        let Closure { graph, captured } = traced(types_of(&leaves), |inputs| y.hold(f(&with_leaves(x, inputs)?)?))?;
        let in_order = |(tangent, leaf): (&NamedArray, &NamedArray)| {
            leaf.dtype().is_float().then(|| tangent.expanded(leaf.axes())).transpose()
        };
        let tangents = tangents.iter().zip(&leaves).map(in_order).collect::<Result<Vec<_>>>()?;
        let (outputs, tangents) = push_forward(&graph, &[&leaves[..], &captured].concat(), &tangents)?;
        let or_zeros = |(tangent, output): (Option<NamedArray>, &NamedArray)| {
            tangent.map_or_else(|| NamedArray::cleared(output.ty()), Ok)
        };
        let tangents = tangents.into_iter().zip(&outputs).map(or_zeros).collect::<Result<Vec<_>>>()?;
        Ok((with_leaves(y.tree()?, outputs)?, y.finish(tangents)?))
    })
}

/// The value of `f` at `x`, and the function that takes a cotangent of that value back to one of `x`.
///
/// ```
/// # use axtree::{prelude::*, vjp};
/// let x = NamedArray::from_slice(&[1.0f32, 3.0], [("i", 2)])?;
/// let (y, pullback) = vjp(&x, |x| x.square())?;
/// assert_eq!(pullback.call(&y)?.to_vec::<f32>()?, [2.0, 54.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn vjp<X: Tree, Y: Tree>(x: &X, f: impl FnOnce(&X) -> Result<Y>) -> Result<(Y, Pullback<X, Y>)> {
    let _origin = Origin::enter_caller();
    let (leaves, mut y) = (owned_leaves(x)?, PendingTree::new());
    let Closure { graph, captured } = traced(types_of(&leaves), |inputs| y.hold(f(&with_leaves(x, inputs)?)?))?;
    let (outputs, backward) = Backward::record(&graph, &[&leaves[..], &captured].concat(), leaves.len())?;
    let y = y.finish(outputs)?;
    let (mut input, mut output) = (copy_of(x)?, copy_of(&y)?);
    shapes(&mut input).and(shapes(&mut output))?;
    Ok((y, Pullback { backward, input, output }))
}

/// The backward pass of a [`vjp`]. It holds the residuals of the forward pass, and can be called many times.
pub struct Pullback<X, Y> {
    backward: Backward,
    /// Shapes alone.
    input: X,
    output: Y,
}

impl<X: Tree, Y: Tree> Pullback<X, Y> {
    /// The cotangent of the input. `cotangent` has the structure, dtypes and axes of the value.
    #[track_caller]
    pub fn call(&self, cotangent: &Y) -> Result<X> {
        let _origin = Origin::enter_caller();
        let seeds = leaves_like(&self.output, cotangent)
            .map_err(|error| error.context("vjp: the cotangent is unlike the value"))?;
        with_leaves(&self.input, self.backward.call(&seeds)?)
    }
}

impl<X, Y> fmt::Debug for Pullback<X, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pullback").finish_non_exhaustive()
    }
}

/// The value that `forward` gives for `x`, with `backward` as its gradient.
///
/// `forward` also gives residuals: a tree of whatever `backward` needs. `backward` takes those and the
/// cotangent of the value, and gives the cotangent of `x`. Everything that is differentiated must be in
/// `x`; if `forward` captures such an array, the gradient is an error. [`jvp`] uses the transpose of
/// `backward`, which is right if that is linear in the cotangent.
///
/// ```
/// # use axtree::{custom_vjp, prelude::*};
/// // Rounds, and lets the gradient straight through.
/// let round = |x: &NamedArray| custom_vjp(x, |x| Ok((x.round()?, ())), |(), slope| Ok(slope.clone()));
/// assert_eq!(grad(&NamedArray::scalar(2.7f32), |x| round(x)?.square())?.item::<f32>()?, 6.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn custom_vjp<X: Tree, Y: Tree, R: Tree>(
    x: &X,
    forward: impl FnOnce(&X) -> Result<(Y, R)>,
    backward: impl FnOnce(&R, &Y) -> Result<X>,
) -> Result<Y> {
    let _origin = Origin::enter_caller();
    // The forward pass fills these, and the backward pass reads them.
    let (y, residuals) = (RefCell::new(PendingTree::new()), RefCell::new(PendingTree::new()));
    let forward = |inputs| {
        let (value, kept) = forward(&with_leaves(x, inputs)?)?;
        Ok((y.borrow_mut().hold(value)?, residuals.borrow_mut().hold(kept)?))
    };
    let backward = |kept, cotangents| {
        let cotangent =
            backward(&with_leaves(residuals.borrow().tree()?, kept)?, &with_leaves(y.borrow().tree()?, cotangents)?)?;
        leaves_like(x, &cotangent).map_err(|error| error.context("custom_vjp: the gradient is unlike the input"))
    };
    let (outputs, _) = trace::custom_vjp(&owned_leaves(x)?, forward, backward)?;
    y.into_inner().finish(outputs)
}
