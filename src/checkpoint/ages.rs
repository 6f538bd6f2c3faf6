//! In memory, an optimizer counts steps entry by entry only along the axes that have grown. A file has the counts
//! for every axis, so that resizing it marks the new entries as it does the moments: with zeros.

use std::any::Any;

use crate::axis_map::pattern::Pattern;
use crate::error::Result;
use crate::optim::Optimizer;
use crate::resize::{Age, follow_moments};
use crate::store::native::TreeMetadata;
use crate::trace::NamedArray;
use crate::tree::{Path, SeenMut, Tree, find_nodes, walk_mut};

/// An optimizer's counts belong to the [`Part`](crate::Part) that has its `steps`, so any other part is passed over.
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

/// `tree` as it is saved, if that is not as it is.
pub(super) fn spelled_out(tree: &dyn Tree) -> Result<Option<Box<dyn Tree>>> {
    if find_nodes::<Optimizer>(tree)?.is_empty() {
        return Ok(None);
    }
    let mut copy = dyn_clone::clone_box(tree);
    each_optimizer(&mut *copy, |path, optimizer| optimizer.ages_mut().try_for_each(|(_, age)| age.spell_out(path)))?;
    Ok(Some(copy))
}

/// Gives each optimizer of a template the counts that the file has for it. One from an earlier release has none.
pub(super) fn expect(template: &mut dyn Tree, description: Option<&TreeMetadata>) -> Result<()> {
    each_optimizer(template, |path, optimizer| {
        let root = Pattern::of_path(path)?.to_string();
        let stored_axes = |field: &str| {
            let pattern = if root.is_empty() { field.into() } else { format!("{root}.{field}") };
            description?.axes.get(&pattern)
        };
        if stored_axes("steps").is_none() {
            return Ok(());
        }
        let (steps, placement) = (optimizer.steps().clone(), optimizer.whole_placement()?);
        for (name, age) in optimizer.ages_mut() {
            let Some(axis) = age.axis(name) else { continue };
            match stored_axes(&Pattern::literal(&format!("ages.{name}")).to_string()) {
                Some(names) => {
                    // Optimizers that are stacked, or mapped over, have more axes.
                    let mut axes = steps.axes().to_vec();
                    axes.retain(|outer| {
                        path.stack_axes().any(|own| own == *outer) || names.contains(&outer.name().into())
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

/// Drops the loaded counts of the axes that have not grown.
pub(super) fn simplify(tree: &mut dyn Tree) -> Result<()> {
    each_optimizer(tree, |_, optimizer| optimizer.ages_mut().try_for_each(|(name, age)| age.simplify(name)))
}
