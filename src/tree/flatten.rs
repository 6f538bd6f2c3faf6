//! Flattening a tree into its leaves and its structure, and rebuilding it from them.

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

/// A tree without the values of its leaves, like a `PyTreeDef` in JAX. It holds no device memory.
///
/// Two structures are equal if they have the same node types, map keys, enum variants and static fields, and, unlike in
/// JAX, if their leaves also have the same dtypes and axes. See the example of [`tree_flatten`].
#[derive(Clone)]
pub struct Structure(Arc<StructureData>);

struct StructureData {
    /// A copy of the tree whose leaves are placeholders.
    template: Box<dyn Tree>,
    leaf_count: usize,
}

impl Structure {
    /// The number of leaves.
    pub fn leaf_count(&self) -> usize {
        self.0.leaf_count
    }

    /// Computed on demand, because most structures are only unflattened and never compared.
    fn signature(&self) -> Option<Signature> {
        Signature::of(&[&*self.0.template]).ok()
    }
}

impl PartialEq for Structure {
    fn eq(&self, other: &Self) -> bool {
        // A tree with a static field that is not equal to itself (one that holds a NaN) has no signature.
        Arc::ptr_eq(&self.0, &other.0) || self.signature().is_some_and(|signature| Some(signature) == other.signature())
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

/// Replaces every leaf with a placeholder of the same dtype and axes, which releases its buffer.
pub(crate) fn shapes(tree: &mut dyn Tree) -> Result<()> {
    each_leaf_mut(tree, |leaf| {
        leaf.forget_values();
        Ok(())
    })
}

/// Replaces the leaves of `tree`, in order, with the next items of `values`.
pub(crate) fn fill(tree: &mut dyn Tree, values: &mut dyn Iterator<Item = NamedArray>) -> Result<()> {
    each_leaf_mut(tree, |leaf| {
        *leaf = values.next().ok_or_else(|| {
            err!(Structure, "`visit_mut` lists more leaves than `visit`; both must list the same children")
        })?;
        Ok(())
    })
}

/// Returns the leaves of `tree`, and the structure from which [`tree_unflatten`] rebuilds it.
///
/// Leaves come in a fixed order: struct fields as declared, sequences by index, and maps by sorted key.
///
/// ```
/// # use axtree::{prelude::*, tree_structure};
/// let tree = (NamedArray::scalar(1), vec![NamedArray::scalar(2)]);
/// let (mut leaves, structure) = tree_flatten(&tree)?;
/// assert_eq!(structure.leaf_count(), 2);
///
/// leaves.reverse();
/// let swapped: (NamedArray, Vec<NamedArray>) = tree_unflatten(&structure, leaves)?;
/// assert_eq!(tree_leaves(&swapped)?[0].item::<i32>()?, 2);
/// assert_eq!(tree_structure(&swapped)?, structure);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn tree_flatten<T: Tree>(tree: &T) -> Result<(Vec<NamedArray>, Structure)> {
    let _origin = Origin::enter_caller();
    let values = Vec::with_capacity(count_leaves(tree)?);
    flatten(Box::new(dyn_clone::clone(tree)), values)
}

/// The non-generic part of [`tree_flatten`]: moves the leaves of `template` into `values`, and leaves placeholders.
fn flatten(mut template: Box<dyn Tree>, mut values: Vec<NamedArray>) -> Result<(Vec<NamedArray>, Structure)> {
    each_leaf_mut(&mut *template, |leaf| {
        values.push(std::mem::replace(leaf, NamedArray::from_type(leaf.ty().clone())));
        Ok(())
    })?;
    let structure = Structure(Arc::new(StructureData { template, leaf_count: values.len() }));
    Ok((values, structure))
}

/// Builds a tree from `structure` and `leaves`. The new leaves may have any axes and dtypes.
///
/// See the example of [`tree_flatten`].
///
/// # Errors
/// Fails if `structure` came from a type other than `T`, or if the number of leaves is not [`Structure::leaf_count`].
#[track_caller]
pub fn tree_unflatten<T: Tree>(structure: &Structure, leaves: impl IntoIterator<Item = NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let (template, expected) = (&*structure.0.template, structure.0.leaf_count);
    let mut tree = (template as &dyn Any).downcast_ref::<T>().map(dyn_clone::clone).ok_or_else(|| {
        err!(
            Structure,
            "tree_unflatten: the structure came from a {}, so it cannot build a {}",
            template.node_type(),
            type_name::<T>()
        )
    })?;
    let leaves: Vec<_> = leaves.into_iter().take(expected + 1).collect();
    let given_count = if leaves.len() > expected { "more".into() } else { leaves.len().to_string() };
    ensure!(
        leaves.len() == expected,
        Structure,
        "tree_unflatten: the structure has {expected} leaves, but {given_count} were given"
    );
    fill(&mut tree, &mut leaves.into_iter())?;
    Ok(tree)
}

/// Returns the structure of `tree`, without its leaves. See the example of [`tree_flatten`].
#[track_caller]
pub fn tree_structure<T: Tree>(tree: &T) -> Result<Structure> {
    let _origin = Origin::enter_caller();
    Ok(tree_flatten(tree)?.1)
}

/// Returns references to the leaves of `tree`, in the order of [`tree_flatten`].
#[track_caller]
pub fn tree_leaves(tree: &dyn Tree) -> Result<Vec<&NamedArray>> {
    let _origin = Origin::enter_caller();
    let mut collected = Vec::new();
    leaves(tree, |_, leaf| {
        collected.push(leaf);
        Ok(())
    })?;
    Ok(collected)
}

/// Like [`tree_leaves`], but returns each leaf with its path. See the example of [`Path`].
#[track_caller]
pub fn tree_leaves_with_paths(tree: &dyn Tree) -> Result<Vec<(Path, &NamedArray)>> {
    let _origin = Origin::enter_caller();
    let mut collected = Vec::new();
    leaves(tree, |path, leaf| {
        collected.push((path.clone(), leaf));
        Ok(())
    })?;
    Ok(collected)
}

/// Waits until every leaf has been computed. Programs run asynchronously, so call this before you stop a timer.
///
/// If a program that computes one of the leaves failed while it ran, this returns its error.
#[track_caller]
pub fn block_until_ready(tree: &dyn Tree) -> Result<()> {
    let _origin = Origin::enter_caller();
    leaves(tree, |_, leaf| leaf.wait())
}
