//! Forward mode (`jvp`), reverse mode (`vjp`), and custom gradients (`custom_vjp`).

use std::cell::RefCell;
use std::fmt;

use super::leaves::{PendingTree, fused_tree, leaves_like, owned_leaves, with_leaves};
use crate::error::Result;
use crate::origin::Origin;
use crate::trace::{self, Backward, Closure, NamedArray, push_forward, traced, types_of};
use crate::tree::{Tree, copy_of, shapes};

/// Returns `f(x)` and its Jacobian-vector product with `tangent`, by forward mode, like `jax.jvp`.
///
/// Leaves of `tangent` that are not floats are ignored, and outputs that are not floats get a tangent of zeros.
///
/// ```
/// # use axtree::{jvp, prelude::*};
/// let (x, x_tangent) = (NamedArray::scalar(3.0f32), NamedArray::scalar(0.5f32));
/// let (y, y_tangent) = jvp(&x, &x_tangent, |x| x.square())?;
/// assert_eq!((y.item::<f32>()?, y_tangent.item::<f32>()?), (9.0, 3.0));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `tangent` differs from `x` in structure, dtypes or axes, or if `f` fails.
#[track_caller]
pub fn jvp<X: Tree, Y: Tree + Clone>(x: &X, tangent: &X, f: impl FnOnce(&X) -> Result<Y>) -> Result<(Y, Y)> {
    let _origin = Origin::enter_caller();
    let primals = owned_leaves(x)?;
    let tangents = leaves_like(x, tangent)
        .map_err(|error| error.context("jvp: the tangent must have the structure, dtypes and axes of the input"))?;
    fused_tree(|| {
        let mut y = PendingTree::new();
        let Closure { graph, captured } = traced(types_of(&primals), |inputs| y.hold(f(&with_leaves(x, inputs)?)?))?;
        let align_with_primal = |(tangent, leaf): (&NamedArray, &NamedArray)| {
            leaf.dtype().is_float().then(|| tangent.expanded(leaf.axes())).transpose()
        };
        let tangents = tangents.iter().zip(&primals).map(align_with_primal).collect::<Result<Vec<_>>>()?;
        let (outputs, tangents) = push_forward(&graph, &[&primals[..], &captured].concat(), &tangents)?;
        let or_zeros = |(tangent, output): (Option<NamedArray>, &NamedArray)| {
            tangent.map_or_else(|| NamedArray::cleared(output.ty()), Ok)
        };
        let tangents = tangents.into_iter().zip(&outputs).map(or_zeros).collect::<Result<Vec<_>>>()?;
        Ok((with_leaves(y.tree()?, outputs)?, y.finish(tangents)?))
    })
}

/// Returns `f(x)` and a [`Pullback`], which maps a cotangent of that output to a cotangent of `x`, like `jax.vjp`.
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
    let (primals, mut y) = (owned_leaves(x)?, PendingTree::new());
    let Closure { graph, captured } = traced(types_of(&primals), |inputs| y.hold(f(&with_leaves(x, inputs)?)?))?;
    let (outputs, backward) = Backward::record(&graph, &[&primals[..], &captured].concat(), primals.len())?;
    let y = y.finish(outputs)?;
    let (mut input, mut output) = (copy_of(x)?, copy_of(&y)?);
    shapes(&mut input).and(shapes(&mut output))?;
    Ok((y, Pullback { backward, input, output }))
}

/// The backward pass of a [`vjp`]. It holds the residuals of the forward pass, and can be called any number of times.
pub struct Pullback<X, Y> {
    backward: Backward,
    /// The primal input, with placeholders for leaves.
    input: X,
    /// The primal output, with placeholders for leaves.
    output: Y,
}

impl<X: Tree, Y: Tree> Pullback<X, Y> {
    /// Returns the cotangent of the input, given the cotangent of the output. See the example of [`vjp`].
    ///
    /// Fails if `cotangent` differs from the output in structure, dtypes or axes.
    #[track_caller]
    pub fn call(&self, cotangent: &Y) -> Result<X> {
        let _origin = Origin::enter_caller();
        let cotangents = leaves_like(&self.output, cotangent).map_err(|error| {
            error.context("vjp: the cotangent must have the structure, dtypes and axes of the output")
        })?;
        with_leaves(&self.input, self.backward.call(&cotangents)?)
    }
}

impl<X, Y> fmt::Debug for Pullback<X, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pullback").finish_non_exhaustive()
    }
}

/// Computes `forward(x)`, and uses `backward` as its gradient rule, like `jax.custom_vjp`.
///
/// `forward` returns the output and the residuals, which are any tree that `backward` needs. `backward` receives the
/// residuals and the cotangent of the output, and returns the cotangent of `x`.
///
/// [`jvp`] uses the transpose of `backward`, which is correct if `backward` is linear in the cotangent.
///
/// ```
/// # use axtree::{custom_vjp, prelude::*};
/// // A straight-through estimator: it rounds, but has the gradient of the identity.
/// let round = |x: &NamedArray| custom_vjp(x, |x| Ok((x.round()?, ())), |(), cotangent| Ok(cotangent.clone()));
/// assert_eq!(grad(&NamedArray::scalar(2.7f32), |x| round(x)?.square())?.item::<f32>()?, 6.0);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if either function fails, or if the result of `backward` differs from `x` in structure, dtypes or axes.
///
/// Taking a gradient fails if `forward` captures an array that is being differentiated. Pass such arrays in `x`.
#[track_caller]
pub fn custom_vjp<X: Tree, Y: Tree, R: Tree>(
    x: &X,
    forward: impl FnOnce(&X) -> Result<(Y, R)>,
    backward: impl FnOnce(&R, &Y) -> Result<X>,
) -> Result<Y> {
    let _origin = Origin::enter_caller();
    // Tracing `forward` stores these two trees, and tracing `backward` reuses their structures.
    let (y, residuals) = (RefCell::new(PendingTree::new()), RefCell::new(PendingTree::new()));
    let forward = |inputs| {
        let (value, residual_values) = forward(&with_leaves(x, inputs)?)?;
        Ok((y.borrow_mut().hold(value)?, residuals.borrow_mut().hold(residual_values)?))
    };
    let backward = |residual_values, cotangents| {
        let residuals = with_leaves(residuals.borrow().tree()?, residual_values)?;
        let output_cotangent = with_leaves(y.borrow().tree()?, cotangents)?;
        let cotangent = backward(&residuals, &output_cotangent)?;
        leaves_like(x, &cotangent).map_err(|error| {
            error.context("custom_vjp: `backward` must return the structure, dtypes and axes of the input")
        })
    };
    let (outputs, _) = trace::custom_vjp(&owned_leaves(x)?, forward, backward)?;
    y.into_inner().finish(outputs)
}
