//! Saving and loading an optimizer's per-entry step counts, its "ages".
//!
//! In memory, an optimizer keeps these counts only along axes that have grown. A file has them for every axis. Resizing
//! the file can then mark the new entries in the same way as it does for the moments, by filling them with zeros.

use std::any::Any;

use crate::axis_map::pattern::Pattern;
use crate::error::Result;
use crate::optim::Optimizer;
use crate::store::native::TreeMetadata;
use crate::trace::NamedArray;
use crate::tree::{Age, Path, SeenMut, Tree, find_nodes, follow_moments, walk_mut};

/// Calls `change` on each optimizer in `tree`. The counts belong to the [`Part`](crate::Part) that holds the
/// optimizer's `steps`, so an optimizer whose `steps` is a hole is skipped.
fn each_optimizer(tree: &mut dyn Tree, mut change: impl FnMut(&Path, &mut Optimizer) -> Result<()>) -> Result<()> {
    walk_mut(tree, |path, seen| {
        if let SeenMut::Node(node, descend) = seen
            && let Some(optimizer) = (node as &mut dyn Any).downcast_mut::<Optimizer>()
        {
            *descend = false;
            if !optimizer.steps().is_hole() {
                follow_moments(optimizer, |_| true)?;
                change(path, optimizer)?;
            }
        }
        Ok(())
    })
}

/// A copy of `tree` in which each optimizer has counts for every axis, or `None` if the tree has no optimizer.
pub(super) fn with_all_counts(tree: &dyn Tree) -> Result<Option<Box<dyn Tree>>> {
    if find_nodes::<Optimizer>(tree)?.is_empty() {
        return Ok(None);
    }
    let mut copy = dyn_clone::clone_box(tree);
    each_optimizer(&mut *copy, |path, optimizer| optimizer.ages_mut().try_for_each(|(_, age)| age.spell_out(path)))?;
    Ok(Some(copy))
}

/// Gives each optimizer in a template a placeholder for each count that the file has. Files from earlier releases have
/// none.
pub(super) fn match_stored_counts(template: &mut dyn Tree, metadata: Option<&TreeMetadata>) -> Result<()> {
    each_optimizer(template, |path, optimizer| {
        let root = Pattern::of_path(path)?.to_string();
        let stored_axes = |field: &str| {
            let pattern = if root.is_empty() { field.into() } else { format!("{root}.{field}") };
            metadata?.axes.get(&pattern)
        };
        if stored_axes("steps").is_none() {
            return Ok(());
        }
        let (steps, placement) = (optimizer.steps().clone(), optimizer.replicated_placement()?);
        for (name, age) in optimizer.ages_mut() {
            let Some(axis) = age.axis(name) else { continue };
            match stored_axes(&Pattern::literal(&format!("ages.{name}")).to_string()) {
                Some(names) => {
                    // An optimizer that is stacked or vmapped has additional outer axes.
                    let mut axes = steps.axes().to_vec();
                    axes.retain(|outer| {
                        path.stack_axes().any(|stack_axis| stack_axis == *outer) || names.contains(&outer.name().into())
                    });
                    axes.retain(|outer| outer.name != axis.name);
                    axes.push(axis);
                    *age = Age::counted(NamedArray::placeholder(axes, steps.dtype())?.moved(placement)?);
                }
                None if age.counts().is_some() => *age = Age::Uniform(axis),
                None => {}
            }
        }
        Ok(())
    })
}

/// Drops the loaded counts for axes that have not grown.
pub(super) fn simplify(tree: &mut dyn Tree) -> Result<()> {
    each_optimizer(tree, |_, optimizer| optimizer.ages_mut().try_for_each(|(name, age)| age.simplify(name)))
}
