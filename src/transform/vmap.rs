//! Vectorizing a function over an axis.

use super::leaves::{PendingTree, fused_tree, holes_with, holes_without, owned_leaves, with_leaves};
use crate::axis::{Axis, Name};
use crate::error::{Result, ensure, err};
use crate::origin::Origin;
use crate::trace::{Closure, NamedArray, Trace, batch};
use crate::tree::{Tree, common_axis};

/// Vectorizes `f` over the axis called `axis`, and stacks the results along that axis, like `jax.vmap`.
///
/// `f` is traced once, and receives `tree` with the axis removed from its leaves. Leaves without the axis, and arrays
/// that `f` captures, are shared by all entries. To map over several arguments, pass a tuple.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[3.0f32, 4.0, 5.0, 12.0], [("batch", 2), ("embed", 2)])?;
/// assert_eq!(vmap("batch", &x, |row| row.norm())?.to_vec::<f32>()?, [5.0, 13.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if no leaf has the axis, if two leaves have different sizes for it, if `f` fails, or if a result of `f`
/// already has the axis.
#[track_caller]
pub fn vmap<T: Tree, R: Tree>(axis: &str, tree: &T, f: impl FnOnce(&T) -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    let axis = common_axis(tree, axis).map_err(|error| error.context("vmap"))?;
    vmap_along(axis, tree, f)
}

/// Like [`vmap`], but `axis` includes its size, so no leaf needs to have it. This is `axis_size` in JAX.
///
/// ```
/// # use axtree::{prelude::*, vmap_along};
/// let doubled = vmap_along(("batch", 3), &NamedArray::scalar(4), |x| x * 2)?;
/// assert_eq!(doubled.to_vec::<i32>()?, [8, 8, 8]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if a leaf has the axis with a different size, if `f` fails, or if a result of `f` already has the axis.
#[track_caller]
pub fn vmap_along<T: Tree, R: Tree>(axis: impl Into<Axis>, tree: &T, f: impl FnOnce(&T) -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    let axis = axis.into();
    fused_tree(|| {
        let mut result = PendingTree::new();
        let outputs = map_arrays(axis, &owned_leaves(tree)?, |slices| {
            result.hold(f(&holes_without(with_leaves(tree, slices)?, axis)?)?)
        })?;
        holes_with(result.finish(outputs)?, axis)
    })
}

/// `vmap` for a flat list of arrays. It traces `f` on one slice, and then replays the graph on the whole batch. During
/// the replay `axis` has a fresh name, so that it cannot collide with an axis that `f` uses.
pub(crate) fn map_arrays(
    axis: Axis,
    arrays: &[NamedArray],
    f: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let trace = Trace::begin()?;
    let slice = |array: &NamedArray| match array.ty().find(axis.name()) {
        Some(array_axis) if array_axis == axis => Ok(trace.input(array.ty().unstacked(axis.name)?)),
        Some(_) => Err(err!(Axis, "the mapped axis is {axis}, but {array:?} has a different size for it")),
        None => Ok(array.clone()),
    };
    let outputs = f(arrays.iter().map(slice).collect::<Result<_>>()?)?;
    for output in &outputs {
        let name = axis.name;
        ensure!(
            !output.ty().has(name),
            Axis,
            "vmap: the result {} already has the mapped axis `{name}`; pass arrays with that axis as arguments instead \
             of capturing them, or rename it",
            output.ty()
        );
    }
    let Closure { mut graph, captured } = trace.finish(&outputs)?;
    let batch_axis = Name::fresh(|name| graph.mentions(name)).sized(axis.size);
    graph.name_mapped_axis(batch_axis.name, axis.name);
    let mapped = arrays.iter().filter(|array| array.ty().has(axis.name));
    let mapped = mapped.map(|array| array.renamed(&[(axis.name, batch_axis.name)])).collect::<Result<Vec<_>>>()?;
    let outputs = batch(&graph, batch_axis, mapped.iter().chain(&captured))?;
    outputs.iter().map(|output| output.led_by(batch_axis)?.renamed(&[(batch_axis.name, axis.name)])).collect()
}
