//! Partitioning the leaves of a tree among several trees, and combining those again.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::age::align_ages;
use super::flatten::tree_leaves_with_paths;
use super::path::Path;
use super::signature::{LeafMatch, matching_leaves};
use super::visit::{Tree, Visitor, VisitorMut};
use super::walk::{Seen, SeenMut, copy_of, walk, walk_mut};
use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A `T` that holds only some of its leaves, from [`partition`] or [`partition_by`].
///
/// Each missing leaf is a *hole*. A hole plays the role of `None` in Equinox's `partition`, but remembers the leaf's
/// dtype and axes. Tree functions skip holes, except that [`resize_axis`](crate::resize_axis) updates their axes. The
/// remaining leaves keep their paths.
#[derive(Clone, Debug)]
pub struct Part<T>(PartContent<T>);

#[derive(Clone)]
struct PartContent<T> {
    tree: T,
    /// The paths at which the tree had holes before it was partitioned, so that no part holds a leaf there. An inner
    /// `Part` has such holes, and so does an optimizer that lacks some moment for some parameter.
    earlier_holes: Arc<BTreeSet<String>>,
}

impl<T: fmt::Debug> fmt::Debug for PartContent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.tree, f)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Tree + Clone> Tree for Part<T> {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner(&self.0.tree)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner(&mut self.0.tree)
    }
}

/// Splits `tree` into two parts: the leaves for which `filter` returns true, and all the others.
///
/// ```
/// # use axtree::prelude::*;
/// let model = (NamedArray::scalar(1.0f32), NamedArray::scalar(7));
/// let (floats, rest) = partition(&model, |_path, leaf| leaf.dtype().is_float())?;
/// let halved = combine(&tree_map(&floats, |x| x * 0.5)?, &rest)?;
/// assert_eq!((halved.0.item::<f32>()?, halved.1.item::<i32>()?), (0.5, 7));
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn partition<T: Tree>(tree: &T, mut filter: impl FnMut(&Path, &NamedArray) -> bool) -> Result<(Part<T>, Part<T>)> {
    let _origin = Origin::enter_caller();
    let selected = labels_of(tree, &mut filter)?;
    Ok((part_of(tree, &selected, &true)?, part_of(tree, &selected, &false)?))
}

/// Splits `tree` into any number of parts. `label` assigns a label to each leaf, and the result has one part for each
/// distinct label.
///
/// ```
/// # use axtree::{combine_all, partition_by, prelude::*};
/// let model = (NamedArray::scalar(1.0f32), NamedArray::scalar(7), NamedArray::scalar(true));
/// let parts = partition_by(&model, |_path, leaf| leaf.dtype().to_string())?;
/// let halved = tree_map(&parts["f32"], |x| x * 0.5)?;
/// let model = combine_all([&halved, &parts["i32"], &parts["bool"]])?;
/// assert_eq!((model.0.item::<f32>()?, model.1.item::<i32>()?), (0.5, 7));
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn partition_by<T: Tree, K: Ord + Clone>(
    tree: &T,
    mut label: impl FnMut(&Path, &NamedArray) -> K,
) -> Result<BTreeMap<K, Part<T>>> {
    let _origin = Origin::enter_caller();
    let labels = labels_of(tree, &mut label)?;
    let part = |wanted: &K| Ok((wanted.clone(), part_of(tree, &labels, wanted)?));
    BTreeSet::from_iter(&labels).into_iter().map(part).collect()
}

/// The label of each leaf, in order.
fn labels_of<K>(tree: &dyn Tree, label: &mut dyn FnMut(&Path, &NamedArray) -> K) -> Result<Vec<K>> {
    Ok(tree_leaves_with_paths(tree)?.iter().map(|(path, leaf)| label(path, leaf)).collect())
}

/// A copy of `tree` that keeps the leaves labeled `wanted`, and has holes for the others.
fn part_of<T: Tree, K: PartialEq>(tree: &T, labels: &[K], wanted: &K) -> Result<Part<T>> {
    let (mut part, mut labels) = (copy_of(tree)?, labels.iter());
    let mut earlier_holes = BTreeSet::new();
    walk_mut(&mut part, |path, seen| {
        let SeenMut::Leaf(leaf) = seen else { return Ok(()) };
        if leaf.is_hole() {
            earlier_holes.insert(path.to_string());
        } else if labels.next() != Some(wanted) {
            *leaf = NamedArray::hole(leaf.ty().clone());
        }
        Ok(())
    })?;
    Ok(Part(PartContent { tree: part, earlier_holes: Arc::new(earlier_holes) }))
}

/// Combines the two parts from [`partition`] into a whole tree. See the example there.
///
/// # Errors
/// Fails if the parts differ in structure, static fields or axes, or if a leaf is in both parts or in neither.
#[track_caller]
pub fn combine<T: Tree>(a: &Part<T>, b: &Part<T>) -> Result<T> {
    let _origin = Origin::enter_caller();
    combine_parts(&[a, b]).map_err(|error| error.context("combine"))
}

/// Combines any number of parts into a whole tree. See the example of [`partition_by`].
///
/// # Errors
/// Fails if `parts` is empty, if the parts differ in structure, static fields or axes, or if a leaf is not in exactly
/// one part.
#[track_caller]
pub fn combine_all<'a, T: Tree>(parts: impl IntoIterator<Item = &'a Part<T>>) -> Result<T> {
    let _origin = Origin::enter_caller();
    combine_parts(&Vec::from_iter(parts)).map_err(|error| error.context("combine_all"))
}

fn combine_parts<T: Tree>(parts: &[&Part<T>]) -> Result<T> {
    let Some((first, other_parts)) = parts.split_first() else {
        bail!(InvalidArgument, "no parts were given; pass at least one")
    };
    let mut combined = copy_of(&first.0.tree)?;
    let other_parts: Vec<&dyn Tree> = other_parts.iter().map(|part| &part.0.tree as &dyn Tree).collect();
    let earlier_holes = &*first.0.earlier_holes;
    match align_ages(&mut combined, &other_parts)? {
        Some(aligned) => {
            fill_holes(&mut combined, &aligned.iter().map(|part| &**part).collect::<Vec<_>>(), earlier_holes)?
        }
        None => fill_holes(&mut combined, &other_parts, earlier_holes)?,
    }
    Ok(combined)
}

/// Fills each hole of `combined` with the leaf from the one tree of `other_parts` that has it. Only the holes at the
/// paths `earlier_holes` may remain.
fn fill_holes(combined: &mut dyn Tree, other_parts: &[&dyn Tree], earlier_holes: &BTreeSet<String>) -> Result<()> {
    // For each of the other parts, an iterator over its leaves and holes.
    let mut slots_by_part = Vec::new();
    for &part in other_parts {
        matching_leaves(&[combined, part], LeafMatch::Parts)?;
        let mut slots = Vec::new();
        walk(part, |_, seen| {
            if let Seen::Leaf(slot) = seen {
                slots.push(slot);
            }
            Ok(())
        })?;
        slots_by_part.push(slots.into_iter());
    }
    let (several, none) = if other_parts.len() == 1 { ("both", "neither") } else { ("several", "no") };
    walk_mut(combined, |path, seen| {
        let SeenMut::Leaf(leaf) = seen else { return Ok(()) };
        for candidate in slots_by_part.iter_mut().filter_map(Iterator::next).filter(|slot| !slot.is_hole()) {
            ensure!(leaf.is_hole(), Structure, "{several} parts hold this leaf; it must be in exactly one part");
            *leaf = candidate.clone();
        }
        let is_complete = !leaf.is_hole() || earlier_holes.contains(&path.to_string());
        ensure!(is_complete, Structure, "{none} part holds this leaf; pass every part of the partition");
        Ok(())
    })
}
