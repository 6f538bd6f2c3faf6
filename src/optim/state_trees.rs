//! Optimizer state that has the structure of the parameters: each moment, the moving average, and the accumulated
//! gradients. Such a state tree has an array for some of the float leaves, and a hole in place of every other leaf.

use crate::axis::{Axis, Type};
use crate::error::{Result, bail, ensure, err};
use crate::trace::{NamedArray, fused};
use crate::tree::{GrowsWithZeros, Path, Tree, leaves, leaves_mut, tree_leaves, tree_leaves_with_paths};

/// A float leaf of the parameters, with its path.
pub(super) type FloatLeaf<'t> = (Path, &'t NamedArray);

/// The leaves of `tree` that an optimizer updates.
pub(super) fn float_leaves(tree: &dyn Tree) -> Result<Vec<FloatLeaf<'_>>> {
    let mut floats = tree_leaves_with_paths(tree)?;
    floats.retain(|(_, leaf)| leaf.dtype().is_float());
    Ok(floats)
}

/// Replaces the float leaves of `tree` by `values`, in order.
pub(super) fn replace_float_leaves(tree: &mut dyn Tree, values: Vec<NamedArray>) -> Result<()> {
    let mut values = values.into_iter();
    leaves_mut(tree, |_, leaf| {
        if leaf.dtype().is_float()
            && let Some(value) = values.next()
        {
            *leaf = value;
        }
        Ok(())
    })
}

/// Creates a state tree of zeros, in at least f32 and sharded like `params`. For each float leaf in turn, `axes` yields
/// the axes of its array, or `None` if it has none.
pub(super) fn zero_state(
    params: &dyn Tree,
    mut axes: impl Iterator<Item = Option<Vec<Axis>>>,
) -> Result<GrowsWithZeros> {
    let mut state = dyn_clone::clone_box(params);
    leaves_mut(&mut *state, |_, leaf| {
        let dtype = leaf.dtype().accumulator();
        let state_axes = if dtype.is_float() { axes.next().flatten() } else { None };
        *leaf = match state_axes {
            None => NamedArray::hole(leaf.ty().clone()),
            Some(axes) if leaf.is_placeholder() => NamedArray::from_type(Type::new(axes, dtype)?).spread_like(leaf)?,
            Some(axes) => fused(|| NamedArray::zeros(axes, dtype)?.spread_like(leaf))?,
        };
        Ok(())
    })?;
    Ok(GrowsWithZeros(state))
}

/// The arrays of a state tree, without its holes.
pub(super) fn cloned_leaves(state: &GrowsWithZeros) -> Result<Vec<NamedArray>> {
    Ok(tree_leaves(state)?.into_iter().cloned().collect())
}

/// Checks that `state` has exactly one array for each of `params`. Only paths and axis sizes are compared, so a model's
/// static fields may change during training.
pub(super) fn check_state_fits<'a>(
    state: &GrowsWithZeros,
    mut params: impl Iterator<Item = &'a FloatLeaf<'a>>,
) -> Result<()> {
    leaves(state, |path, moment| match params.next() {
        Some((param_path, param)) if param_path.to_string() == path.to_string() => {
            let has_same_size = |axis: &Axis| param.ty().find(axis.name()).is_none_or(|param_axis| param_axis == *axis);
            ensure!(
                moment.axes().iter().all(has_same_size),
                Axis,
                "the parameter is {param:?}, but its optimizer state is {moment:?}; resize the model and the \
                 optimizer together, in one call"
            );
            Ok(())
        }
        Some((param_path, _)) => {
            bail!(
                Structure,
                "the optimizer has state for this leaf, but the parameters have {param_path:?} in its position; \
                 initialize the optimizer with the parameters that it updates"
            )
        }
        None => bail!(
            Structure,
            "the optimizer has state for this leaf, but the parameters lack it; initialize the optimizer with \
             the parameters that it updates"
        ),
    })?;
    match params.next() {
        Some((path, _)) => Err(err!(
            Structure,
            "the optimizer has no state for this leaf; initialize the optimizer with the parameters that it \
             updates"
        )
        .at(path)),
        None => Ok(()),
    }
}
