//! Splitting a tree's leaves between two trees, and joining them again.

use super::path::Path;
use super::signature::{Likeness, check_alike};
use super::visit::{Tree, Visitor, VisitorMut};
use super::walk::{Seen, SeenMut, copy_of, leaves_mut, walk, walk_mut};
use crate::error::{Result, bail};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A `T` that has only some of its leaves. The others are holes, which keep their shapes.
///
/// Tree functions skip the holes, and [`resize_axis`](crate::resize_axis) keeps them up to date.
/// The leaves have their usual paths.
#[derive(Clone, Debug)]
pub struct Part<T>(T);

#[diagnostic::do_not_recommend]
impl<T: Tree + Clone> Tree for Part<T> {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner(&self.0)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner(&mut self.0)
    }
}

/// Splits `tree` into the leaves that `filter` accepts, and the rest.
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
    let punch = |keep: &mut dyn FnMut(&Path, &NamedArray) -> bool| {
        let mut part = copy_of(tree)?;
        leaves_mut(&mut part, |path, leaf| {
            if !keep(path, leaf) {
                *leaf = NamedArray::hole(leaf.ty().clone());
            }
            Ok(())
        })
        .map(|()| Part(part))
    };
    let mut verdicts = Vec::new();
    let accepted = punch(&mut |path, leaf| *verdicts.push_mut(filter(path, leaf)))?;
    let mut verdicts = verdicts.into_iter();
    Ok((accepted, punch(&mut |_, _| verdicts.next() == Some(false))?))
}

/// Joins two parts of one tree. Exactly one of them must hold each leaf.
#[track_caller]
pub fn combine<T: Tree>(a: &Part<T>, b: &Part<T>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut whole = copy_of(&a.0)?;
    join(&mut whole, &b.0).map_err(|error| error.context("combine"))?;
    Ok(whole)
}

fn join(whole: &mut dyn Tree, other: &dyn Tree) -> Result<()> {
    check_alike(&[whole, other], Likeness::Parts)?;
    let mut others = Vec::new();
    walk(other, |_, seen| {
        others.extend(if let Seen::Leaf(leaf) = seen { Some(leaf) } else { None });
        Ok(())
    })?;
    let mut others = others.into_iter();
    walk_mut(whole, |_, seen| {
        if let SeenMut::Leaf(leaf) = seen
            && let Some(other) = others.next()
        {
            match (leaf.is_hole(), other.is_hole()) {
                (true, false) => *leaf = other.clone(),
                (false, true) => {}
                (false, false) => bail!(Structure, "both parts hold this leaf"),
                (true, true) => bail!(Structure, "neither part holds this leaf"),
            }
        }
        Ok(())
    })
}
