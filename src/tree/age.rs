//! Optimizer step counts for each entry of an axis. Entries that a resize added have had fewer steps than the rest, and
//! need their own bias correction.

use std::any::Any;
use std::collections::HashMap;

use super::flatten::tree_leaves;
use super::nodes::find_nodes;
use super::path::Path;
use super::visit::{Tree, Visitor, VisitorMut};
use super::walk::{SeenMut, walk_mut};
use super::zeros::GrowsWithZeros;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::trace::NamedArray;

/// The count stored for an entry that has existed since the first step. The optimizer caps every count at its own
/// total.
const FROM_THE_START: i32 = i32::MAX;

/// The number of optimizer steps that each entry of one axis has had.
///
/// No array is stored until the axis grows, so an optimizer that is never resized pays nothing for this.
#[derive(Clone)]
pub(crate) enum Age {
    /// All entries have existed since the first step.
    Uniform(Axis),
    /// The parameters use this axis name with several sizes, so it cannot be resized. This holds one of the sizes.
    Ambiguous(Axis),
    /// An i32 count for each entry.
    Counted(GrowsWithZeros),
}

/// The axes of the array of counts for `axis`: the layer axes of any stacks around `path`, followed by `axis`.
fn count_axes(path: &Path, axis: Axis) -> Vec<Axis> {
    path.stack_axes().filter(|stack| stack.name != axis.name).chain([axis]).collect()
}

impl Age {
    pub fn counted(counts: NamedArray) -> Self {
        Self::Counted(GrowsWithZeros(Box::new(counts)))
    }

    /// The array of counts, if one is stored and is not a hole.
    pub fn counts(&self) -> Option<&NamedArray> {
        tree_leaves(self).ok()?.pop()
    }

    /// The axis that is counted. `name` is needed to pick it out from the axes of an array of counts.
    pub fn axis(&self, name: &str) -> Option<Axis> {
        match self {
            Self::Uniform(axis) | Self::Ambiguous(axis) => Some(*axis),
            Self::Counted(_) => self.counts()?.ty().find(name),
        }
    }

    /// Whether this age is uniform, and resizing to `new` would add entries to its axis.
    pub fn would_grow_to(&self, new: Axis) -> bool {
        matches!(self, Self::Uniform(old) if old.name == new.name && old.size < new.size)
    }

    /// Turns a uniform age at `path` into an array of counts, so that old entries can be told from new ones, which get
    /// zero.
    pub fn spell_out(&mut self, path: &Path) -> Result<()> {
        if let Self::Uniform(axis) = *self {
            *self = Self::counted(NamedArray::full(count_axes(path, axis), DType::I32, FROM_THE_START)?);
        }
        Ok(())
    }

    /// Turns a uniform age into a hole. This is for a `Part` without the optimizer's step count: the part that has it
    /// calls [`spell_out`](Self::spell_out), and the two must still combine.
    pub fn leave_hole(&mut self, path: &Path) -> Result<()> {
        if let Self::Uniform(axis) = *self {
            *self = Self::counted(NamedArray::hole(Type::new(count_axes(path, axis), DType::I32)?));
        }
        Ok(())
    }

    /// Undoes [`spell_out`](Self::spell_out), unless entries have been added to the axis `name`.
    pub fn simplify(&mut self, name: &str) -> Result<()> {
        if let (Some(counts), Some(axis)) = (self.counts().filter(|counts| !counts.is_placeholder()), self.axis(name))
            && counts.to_vec::<i32>()?.iter().all(|&count| count == FROM_THE_START)
        {
            *self = Self::Uniform(axis);
        }
        Ok(())
    }
}

/// Updates each uniform age to the size that its axis has in the optimizer's moments, which a walk visits just before
/// the ages. Only axes for which `is_selected` returns true are updated.
///
/// The sizes can disagree because a program may slice or pad the moments with `tree_map`, which does not visit a
/// uniform age.
pub(crate) fn follow_moments(tree: &mut dyn Tree, is_selected: impl Fn(&str) -> bool) -> Result<()> {
    let mut last_seen = HashMap::new();
    walk_mut(tree, |_, seen| {
        match seen {
            SeenMut::Leaf(leaf) => {
                last_seen
                    .extend(leaf.axes().iter().filter(|axis| is_selected(axis.name())).map(|&axis| (axis.name, axis)));
            }
            SeenMut::Node(node, _) => {
                if let Some(Age::Uniform(axis)) = (node as &mut dyn Any).downcast_mut() {
                    *axis = last_seen.get(&axis.name).copied().unwrap_or(*axis);
                }
            }
            _ => {}
        }
        Ok(())
    })
}

/// Gives each age the same form in `first` and in the other parts of one tree, so that the parts can be combined.
/// Returns adjusted copies of `other_parts`, or `None` if the tree has no ages.
///
/// Parts that were loaded one by one can disagree, because only the file with the counts shows whether an axis has
/// grown. The other parts still have the form of their template.
pub(super) fn align_ages(first: &mut dyn Tree, other_parts: &[&dyn Tree]) -> Result<Option<Vec<Box<dyn Tree>>>> {
    let mut agreed: Vec<Age> = find_nodes::<Age>(first)?.into_iter().map(|(_, age)| age.clone()).collect();
    if agreed.is_empty() {
        return Ok(None);
    }
    // An array of counts overrides an age without one, and that overrides a hole.
    let priority = |age: &Age| (age.counts().is_some(), !matches!(age, Age::Counted(_)));
    for &part in other_parts {
        for (best, (_, age)) in agreed.iter_mut().zip(find_nodes::<Age>(part)?) {
            if priority(age) > priority(best) {
                *best = age.clone();
            }
        }
    }
    let align = |part: &mut dyn Tree| {
        let mut agreed = agreed.iter();
        walk_mut(part, |_, seen| {
            if let SeenMut::Node(node, _) = seen
                && let Some(age) = (node as &mut dyn Any).downcast_mut::<Age>()
                && let Some(agreed) = agreed.next()
                && age.counts().is_none()
            {
                *age = match agreed.counts() {
                    Some(counts) => Age::counted(NamedArray::hole(counts.ty().clone())),
                    None => agreed.clone(),
                };
            }
            Ok(())
        })
    };
    align(first)?;
    let mut copies: Vec<Box<dyn Tree>> = other_parts.iter().map(|&part| dyn_clone::clone_box(part)).collect();
    for copy in &mut copies {
        align(&mut **copy)?;
    }
    Ok(Some(copies))
}

#[diagnostic::do_not_recommend]
impl Tree for Age {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        match self {
            Self::Uniform(axis) => visitor.inner(axis),
            Self::Ambiguous(_) => Ok(()),
            Self::Counted(counts) => visitor.inner(counts),
        }
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        match self {
            Self::Uniform(axis) => visitor.inner(axis),
            Self::Ambiguous(_) => Ok(()),
            Self::Counted(counts) => visitor.inner(counts),
        }
    }
}
