//! Taking a tree apart into leaves and structure, and putting it together again.

use std::any::{Any, type_name};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::path::Path;
use super::signature::Signature;
use super::visit::Tree;
use super::walk::{count_leaves, each_leaf_mut, leaves};
use crate::error::{Result, ensure, err};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A tree without the values of its leaves.
///
/// Two are equal if their types, keys, variants and static fields are, and their leaves have the
/// same dtypes and axes. It holds no device memory.
#[derive(Clone)]
pub struct Structure(Arc<StructureData>);

struct StructureData {
    template: Box<dyn Tree>,
    leaves: usize,
}

impl Structure {
    /// The number of leaves.
    pub fn leaf_count(&self) -> usize {
        self.0.leaves
    }

    /// Recorded only when it is needed, since most structures are just unflattened.
    fn signature(&self) -> Option<Signature> {
        Signature::of(&[&*self.0.template]).ok()
    }
}

impl PartialEq for Structure {
    fn eq(&self, other: &Self) -> bool {
        // A tree with a static field that is unequal to itself has no signature.
        Arc::ptr_eq(&self.0, &other.0) || self.signature().is_some_and(|own| Some(own) == other.signature())
    }
}

impl Eq for Structure {}

impl Hash for Structure {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.signature().hash(state);
    }
}

impl fmt::Debug for Structure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", (*self.0.template).node_type(), self.0.template.display())
    }
}

/// Lets go of the values of all leaves, and keeps their shapes.
pub(crate) fn shapes(tree: &mut dyn Tree) -> Result<()> {
    each_leaf_mut(tree, |leaf| {
        leaf.forget_values();
        Ok(())
    })
}

/// Puts the next of `values` in the place of each leaf.
pub(crate) fn fill(tree: &mut dyn Tree, values: &mut dyn Iterator<Item = NamedArray>) -> Result<()> {
    each_leaf_mut(tree, |leaf| {
        *leaf = values.next().ok_or_else(|| err!(Structure, "`visit_mut` lists more leaves than `visit`"))?;
        Ok(())
    })
}

/// The leaves in order, and the structure that [`tree_unflatten`] puts them back into.
///
/// The order is that of fields, of indices, and of sorted keys.
///
/// ```
/// # use axtree::prelude::*;
/// let tree = (NamedArray::scalar(1), vec![NamedArray::scalar(2)]);
/// let (mut leaves, structure) = tree_flatten(&tree)?;
/// leaves.reverse();
/// let swapped: (NamedArray, Vec<NamedArray>) = tree_unflatten(&structure, leaves)?;
/// assert_eq!(swapped.0.item::<i32>()?, 2);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn tree_flatten<T: Tree>(tree: &T) -> Result<(Vec<NamedArray>, Structure)> {
    let _origin = Origin::enter_caller();
    let values = Vec::with_capacity(count_leaves(tree)?);
    flatten(Box::new(dyn_clone::clone(tree)), values)
}

fn flatten(mut template: Box<dyn Tree>, mut values: Vec<NamedArray>) -> Result<(Vec<NamedArray>, Structure)> {
    each_leaf_mut(&mut *template, |leaf| {
        values.push(std::mem::replace(leaf, NamedArray::from_type(leaf.ty().clone())));
        Ok(())
    })?;
    let structure = Structure(Arc::new(StructureData { template, leaves: values.len() }));
    Ok((values, structure))
}

/// The tree of `structure` with these leaves, whatever their axes and dtypes.
#[track_caller]
pub fn tree_unflatten<T: Tree>(structure: &Structure, leaves: impl IntoIterator<Item = NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let (template, expected) = (&*structure.0.template, structure.0.leaves);
    let mut tree = (template as &dyn Any).downcast_ref::<T>().map(dyn_clone::clone).ok_or_else(|| {
        err!(Structure, "tree_unflatten: the structure is of a {}, not a {}", template.node_type(), type_name::<T>())
    })?;
    let leaves: Vec<_> = leaves.into_iter().take(expected + 1).collect();
    let found = if leaves.len() > expected { "more".into() } else { leaves.len().to_string() };
    ensure!(
        leaves.len() == expected,
        Structure,
        "tree_unflatten: the structure has {expected} leaves; {found} were given"
    );
    fill(&mut tree, &mut leaves.into_iter())?;
    Ok(tree)
}

/// The structure alone.
#[track_caller]
pub fn tree_structure<T: Tree>(tree: &T) -> Result<Structure> {
    let _origin = Origin::enter_caller();
    Ok(tree_flatten(tree)?.1)
}

/// The leaves in order.
#[track_caller]
pub fn tree_leaves(tree: &dyn Tree) -> Result<Vec<&NamedArray>> {
    let _origin = Origin::enter_caller();
    let mut found = Vec::new();
    leaves(tree, |_, leaf| {
        found.push(leaf);
        Ok(())
    })?;
    Ok(found)
}

/// The leaves in order, each with its path.
#[track_caller]
pub fn tree_leaves_with_paths(tree: &dyn Tree) -> Result<Vec<(Path, &NamedArray)>> {
    let _origin = Origin::enter_caller();
    let mut found = Vec::new();
    leaves(tree, |path, leaf| {
        found.push((path.clone(), leaf));
        Ok(())
    })?;
    Ok(found)
}

/// Waits until every leaf is computed, and reports a computation that failed.
#[track_caller]
pub fn block_until_ready(tree: &dyn Tree) -> Result<()> {
    let _origin = Origin::enter_caller();
    leaves(tree, |_, leaf| leaf.wait())
}
