//! Gradients of functions of trees.

use super::leaves::{PendingTree, fused_tree, owned_leaves, with_leaves};
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{Closure, NamedArray, Trace, fused, pull_back};
use crate::tree::Tree;

/// Returns the gradient of `f` with respect to `tree`, as a tree of the same type. Unlike `jax.grad`, it evaluates the
/// gradient directly instead of returning a function.
///
/// Integer, boolean and key leaves get zeros of their own dtype. Arrays that `f` captures are treated as constants. To
/// differentiate with respect to only some leaves, pass a [`Part`](crate::Part), and [`combine`](crate::combine) it
/// with the other part inside `f`.
///
/// ```
/// # use axtree::{prelude::*, value_and_grad_with_aux};
/// let x = NamedArray::from_slice(&[1.0f32, 3.0], [("i", 2)])?;
/// let loss = |x: &NamedArray| x.square()?.sum(..);
/// assert_eq!(grad(&x, loss)?.to_vec::<f32>()?, [2.0, 6.0]);
///
/// let (value, gradient) = value_and_grad(&x, loss)?;
/// assert_eq!((value.item::<f32>()?, gradient.to_vec::<f32>()?), (10.0, vec![2.0, 6.0]));
///
/// let ((_value, largest), _gradient) = value_and_grad_with_aux(&x, |x| Ok((loss(x)?, x.max(..)?)))?;
/// assert_eq!(largest.item::<f32>()?, 3.0);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `f` fails or does not return a float scalar. It also fails if the gradient has to pass through a
/// [`while_loop`](crate::while_loop), or into an array that a [`custom_vjp`](crate::custom_vjp) captures.
#[track_caller]
pub fn grad<T: Tree>(tree: &T, f: impl FnOnce(&T) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    fused_tree(|| Ok(value_and_grad(tree, f)?.1))
}

/// Returns both the value of `f` and its gradient. See the example and the errors of [`grad`].
#[track_caller]
pub fn value_and_grad<T: Tree>(tree: &T, f: impl FnOnce(&T) -> Result<NamedArray>) -> Result<(NamedArray, T)> {
    let _origin = Origin::enter_caller();
    let ((value, ()), gradient) = value_and_grad_with_aux(tree, |tree| Ok((f(tree)?, ())))?;
    Ok((value, gradient))
}

/// Like [`value_and_grad`], but `f` also returns an auxiliary tree, such as metrics, which is not differentiated. This
/// is `has_aux=True` in JAX. See the example and the errors of [`grad`].
#[track_caller]
pub fn value_and_grad_with_aux<T: Tree, A: Tree>(
    tree: &T,
    f: impl FnOnce(&T) -> Result<(NamedArray, A)>,
) -> Result<((NamedArray, A), T)> {
    let _origin = Origin::enter_caller();
    let (leaves, mut aux) = (owned_leaves(tree)?, PendingTree::new());
    // One flat list: the gradients, then the value, then the auxiliary leaves.
    let mut arrays = fused(|| {
        let trace = Trace::begin()?;
        let tracers = leaves.iter().map(|leaf| trace.input(leaf.ty().clone()));
        let (value, aux_tree) = f(&with_leaves(tree, tracers)?)?;
        ensure!(
            value.dtype().is_float(),
            DType,
            "grad: the function must return a float, but it returned {}",
            value.ty()
        );
        ensure!(
            value.axes().is_empty(),
            Axis,
            "grad: the function must return a scalar, but it returned {}; take its sum or mean",
            value.ty()
        );
        let aux_leaves = aux.hold(aux_tree)?;
        let Closure { graph, captured } = trace.finish([&value].into_iter().chain(&aux_leaves))?;
        let is_differentiable: Vec<bool> = leaves.iter().map(|leaf| leaf.dtype().is_float()).collect();
        let inputs = [&leaves[..], &captured].concat();
        let (outputs, gradients) = pull_back(&graph, &inputs, &is_differentiable, vec![Some(value.constant(1)?)])?;
        let or_zeros = |(gradient, leaf): (Option<NamedArray>, &NamedArray)| {
            gradient.map_or_else(|| NamedArray::cleared(leaf.ty()), Ok)
        };
        gradients.into_iter().zip(&leaves).map(or_zeros).chain(outputs.into_iter().map(Ok)).collect::<Result<Vec<_>>>()
    })?;
    let aux = aux.finish(arrays.split_off(leaves.len() + 1))?;
    let value = arrays.remove(leaves.len());
    Ok(((value, aux), with_leaves(tree, arrays)?))
}
