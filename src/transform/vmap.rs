//! Mapping a function along an axis.

use super::leaves::{PendingTree, fused_tree, holes_with, holes_without, owned_leaves, with_leaves};
use crate::axis::{Axis, Name};
use crate::error::{Result, ensure, err};
use crate::origin::Origin;
use crate::trace::{Closure, NamedArray, Trace, batch};
use crate::tree::{Tree, common_axis};

/// Applies `f` to each entry of `axis`, all at once, and stacks the results along it.
///
/// `f` is called once, with the leaves of `tree` less that axis. Leaves that lack it, and arrays
/// that `f` captures, are the same for all entries. For several arguments, pass a tuple.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[3.0f32, 4.0, 5.0, 12.0], [("batch", 2), ("embed", 2)])?;
/// assert_eq!(vmap("batch", &x, |row| row.norm())?.to_vec::<f32>()?, [5.0, 13.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn vmap<T: Tree, R: Tree>(axis: &str, tree: &T, f: impl FnOnce(&T) -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    let axis = common_axis(tree, axis).map_err(|error| error.context("vmap"))?;
    vmap_along(axis, tree, f)
}

/// As [`vmap`], along a declared axis. No leaf need have it.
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

/// Traces `f` on one slice of `arrays`, and replays it with `axis` under a name that it can't know.
pub(crate) fn map_arrays(
    axis: Axis,
    arrays: &[NamedArray],
    f: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let trace = Trace::begin()?;
    let slice = |array: &NamedArray| match array.ty().find(axis.name()) {
        Some(own) if own == axis => Ok(trace.input(array.ty().unstacked(axis.name)?)),
        Some(_) => Err(err!(Axis, "{array:?} does not have the mapped axis's size, {axis}")),
        None => Ok(array.clone()),
    };
    let outputs = f(arrays.iter().map(slice).collect::<Result<_>>()?)?;
    for output in &outputs {
        let name = axis.name;
        ensure!(!output.ty().has(name), Axis, "vmap: a result, {}, already has the mapped axis `{name}`", output.ty());
    }
    let Closure { mut graph, captured } = trace.finish(&outputs)?;
    let private = Name::fresh(|name| graph.mentions(name)).sized(axis.size);
    graph.name_mapped_axis(private.name, axis.name);
    let mapped = arrays.iter().filter(|array| array.ty().has(axis.name));
    let mapped = mapped.map(|array| array.renamed(&[(axis.name, private.name)])).collect::<Result<Vec<_>>>()?;
    let outputs = batch(&graph, private, mapped.iter().chain(&captured))?;
    outputs.iter().map(|output| output.led_by(private)?.renamed(&[(private.name, axis.name)])).collect()
}
