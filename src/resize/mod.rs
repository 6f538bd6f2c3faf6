//! Changing the size of an axis throughout a tree.

mod fill;
mod moments;

use std::any::Any;

pub use fill::Fill;
pub(crate) use moments::RunningMoments;

use crate::axis::{Axis, Names};
use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, fused};
use crate::tree::{
    Age, AxisCensus, GrowsWithZeros, Path, Seen, SeenMut, Tree, copy_of, follow_moments, walk, walk_mut,
};
use fill::KeyDerivation;

/// The options of [`resize_axis`]. A plain [`Fill`] converts into this type. See the example there.
#[derive(Clone, Debug)]
pub struct ResizeOptions {
    fill: Fill,
    ignore_missing: bool,
}

impl ResizeOptions {
    /// Options that initialize new entries with `fill`, and treat a missing axis as an error.
    pub fn new(fill: Fill) -> Self {
        Self { fill, ignore_missing: false }
    }

    /// Skips an axis that the tree does not have, instead of failing. See the example of [`resize_axis`].
    #[must_use]
    pub fn ignore_missing(mut self) -> Self {
        self.ignore_missing = true;
        self
    }
}

impl From<Fill> for ResizeOptions {
    fn from(fill: Fill) -> Self {
        Self::new(fill)
    }
}

/// Returns a copy of `tree` in which `axis` has `size` entries. `axis` is one name or an array of names.
///
/// Shrinking keeps the first entries, and growing appends entries from the [`Fill`]. Dtypes do not change, and leaves
/// without the axis are shared, not copied. [`Axis`] fields and the layer counts of stacks are updated to match. It
/// also works inside [`jit`](crate::jit) and on placeholders.
///
/// The moments of an [`Optimizer`](crate::optim::Optimizer) always grow with zeros, whatever the fill, and the step
/// count of its new entries starts at zero.
///
/// ```
/// # use axtree::{ResizeOptions, prelude::*};
/// let table = NamedArray::from_slice(&[1.0f32, 10.0, 3.0, 20.0], [("vocab", 2), ("embed", 2)])?;
/// let grown = resize_axis(&table, "vocab", 3, Fill::mean())?;
/// assert_eq!(grown.to_vec::<f32>()?, [1.0, 10.0, 3.0, 20.0, 2.0, 15.0]);
///
/// let unchanged = resize_axis(&table, "mlp", 3, ResizeOptions::new(Fill::zeros()).ignore_missing())?;
/// assert!(unchanged.shares_memory(&table));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - Nothing in the tree has the axis, unless [`ResizeOptions::ignore_missing`] is set.
/// - Two nodes have different sizes for the axis.
/// - `axis` is `..`, or contains a name twice.
/// - The fill does not suit a leaf: a mean or noise for a leaf that is not a float or has no old entries, a constant
///   that the dtype cannot represent, or a [`Fill::with`] that fails or returns the wrong dtype or axes.
#[track_caller]
pub fn resize_axis<T: Tree>(tree: &T, axis: impl Names, size: usize, fill: impl Into<ResizeOptions>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    resize(&mut copy, axis.listed(), size, &fill.into()).map_err(|error| error.context("resize_axis"))?;
    Ok(copy)
}

/// Resizes `tree` in place. The first walk checks the sizes and counts the leaves, and the second resizes them.
fn resize(tree: &mut dyn Tree, names: Option<&[&str]>, size: usize, options: &ResizeOptions) -> Result<()> {
    let Some(names) = names else { bail!(Axis, "cannot resize all axes with `..`; name the axes to resize") };
    follow_moments(tree, |name| names.contains(&name))?;
    let mut censuses: Vec<_> = names.iter().map(|name| AxisCensus::new(name)).collect();
    let mut leaf_count = 0;
    walk(tree, |path, seen| {
        let axes = match &seen {
            Seen::Leaf(leaf) => leaf.axes(),
            Seen::Axis(axis) => std::slice::from_ref(axis),
            Seen::Node(..) => return Ok(()),
        };
        leaf_count += usize::from(matches!(seen, Seen::Leaf(leaf) if !leaf.is_hole()));
        censuses.iter_mut().try_for_each(|census| census.count(path, axes))
    })?;
    let mut targets: Vec<Axis> = Vec::new();
    for census in &censuses {
        match census.axis() {
            Ok(old) => {
                ensure!(
                    targets.iter().all(|axis| axis.name != old.name),
                    Axis,
                    "axis `{}` is named twice; list it once",
                    old.name
                );
                targets.push(old.name.sized(size));
            }
            Err(_) if options.ignore_missing => {}
            Err(missing) => return Err(missing),
        }
    }

    let mut leaf_index = 0;
    let mut has_step_count = true;
    walk_mut(tree, |path, seen| {
        // The walk reaches an optimizer's `steps` before its ages. If the optimizer is partitioned, only the part that
        // holds `steps` gets arrays of counts, and the other parts get holes.
        if let SeenMut::Leaf(leaf) = &seen
            && path.ends_with("steps")
        {
            has_step_count = !leaf.is_hole();
        }
        match seen {
            SeenMut::Node(node, descend) => {
                let node = node as &mut dyn Any;
                if let Some(age) = node.downcast_mut::<Age>() {
                    if targets.iter().any(|new| age.would_grow_to(*new)) {
                        match has_step_count {
                            true => age.spell_out(path)?,
                            false => age.leave_hole(path)?,
                        }
                    }
                } else if let Some(GrowsWithZeros(inner)) = node.downcast_mut() {
                    *descend = false;
                    resize(&mut **inner, Some(names), size, &ResizeOptions::new(Fill::zeros()).ignore_missing())?;
                }
            }
            SeenMut::Axis(axis) if names.contains(&axis.name()) => axis.size = size,
            SeenMut::Leaf(hole) if hole.is_hole() => {
                *hole = NamedArray::hole(targets.iter().try_fold(hole.ty().clone(), |ty, &axis| ty.resized(axis))?);
            }
            SeenMut::Leaf(leaf) => {
                *leaf = resize_leaf(leaf, path, &targets, &options.fill, (leaf_count > 1).then_some(leaf_index))?;
                leaf_index += 1;
            }
            _ => {}
        }
        Ok(())
    })
}

/// Resizes `leaf` to every axis of `targets` that it has, in a single program. See [`KeyDerivation`] for `leaf_index`.
fn resize_leaf(
    leaf: &NamedArray,
    path: &Path,
    targets: &[Axis],
    fill: &Fill,
    leaf_index: Option<usize>,
) -> Result<NamedArray> {
    let is_changed = |target: &Axis| leaf.ty().find(target.name()).is_some_and(|old| old != *target);
    if !targets.iter().any(is_changed) {
        return Ok(leaf.clone());
    }
    fused(|| {
        let mut resized = leaf.clone();
        for (axes_resized, target) in targets.iter().copied().filter(is_changed).enumerate() {
            let old_size = resized.axis(target.name())?.size;
            resized = if target.size < old_size {
                resized.sliced(target, 0)?
            } else {
                let added = target.name.sized(target.size - old_size);
                let new_entries =
                    fill.new_entries(&resized, path, added, KeyDerivation { leaf_index, axes_resized })?;
                concatenate(target.name, &[&resized, &new_entries])?
            };
        }
        resized.spread_like(leaf)
    })
}
