//! Gradients of functions of trees.

use super::leaves::{PendingTree, fused_tree, owned_leaves, with_leaves};
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{Closure, NamedArray, Trace, fused, pull_back};
use crate::tree::Tree;

/// The gradient of `f`, which gives a float scalar, at `tree`.
///
/// The result is a tree like `tree`. Integer, boolean and key leaves get zeros of their own dtype.
/// To differentiate by only some leaves, pass a [`Part`](crate::Part) and
/// [`combine`](crate::combine) it with the rest inside `f`; arrays that `f` captures get no gradient.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[1.0f32, 3.0], [("i", 2)])?;
/// assert_eq!(grad(&x, |x| x.square()?.sum(..))?.to_vec::<f32>()?, [2.0, 6.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn grad<T: Tree>(tree: &T, f: impl FnOnce(&T) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    fused_tree(|| Ok(value_and_grad(tree, f)?.1))
}

/// The value of `f`, and its [`grad`].
#[track_caller]
pub fn value_and_grad<T: Tree>(tree: &T, f: impl FnOnce(&T) -> Result<NamedArray>) -> Result<(NamedArray, T)> {
    let _origin = Origin::enter_caller();
    let ((value, ()), gradient) = value_and_grad_with_aux(tree, |tree| Ok((f(tree)?, ())))?;
    Ok((value, gradient))
}

/// As [`value_and_grad`], for a function that also gives a tree that is not differentiated.
#[track_caller]
pub fn value_and_grad_with_aux<T: Tree, A: Tree>(
    tree: &T,
    f: impl FnOnce(&T) -> Result<(NamedArray, A)>,
) -> Result<((NamedArray, A), T)> {
    let _origin = Origin::enter_caller();
    let (leaves, mut aux) = (owned_leaves(tree)?, PendingTree::new());
    // The gradients, then the value, then the auxiliary leaves.
    let mut arrays = fused(|| {
        let trace = Trace::begin()?;
        let (value, extra) = f(&with_leaves(tree, leaves.iter().map(|leaf| trace.input(leaf.ty().clone())))?)?;
        ensure!(value.dtype().is_float(), DType, "grad: the function must give a float, not {}", value.ty());
        ensure!(
            value.axes().is_empty(),
            Axis,
            "grad: the function must give a scalar, not {}; take its sum or mean",
            value.ty()
        );
        let extra = aux.hold(extra)?;
        let Closure { graph, captured } = trace.finish([&value].into_iter().chain(&extra))?;
        let wanted: Vec<bool> = leaves.iter().map(|leaf| leaf.dtype().is_float()).collect();
        let inputs = [&leaves[..], &captured].concat();
        let (outputs, gradients) = pull_back(&graph, &inputs, &wanted, vec![Some(value.constant(1)?)])?;
        let or_zeros = |(gradient, leaf): (Option<NamedArray>, &NamedArray)| {
            gradient.map_or_else(|| NamedArray::cleared(leaf.ty()), Ok)
        };
        gradients.into_iter().zip(&leaves).map(or_zeros).chain(outputs.into_iter().map(Ok)).collect::<Result<Vec<_>>>()
    })?;
    let aux = aux.finish(arrays.split_off(leaves.len() + 1))?;
    let value = arrays.remove(leaves.len());
    Ok(((value, aux), with_leaves(tree, arrays)?))
}
