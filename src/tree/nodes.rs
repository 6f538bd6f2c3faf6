//! Finding and replacing whole nodes by their type.

use std::any::{Any, type_name};

use super::path::Path;
use super::visit::Tree;
use super::walk::{Seen, SeenMut, copy_of, walk, walk_mut};
use crate::error::{Result, ensure};
use crate::origin::Origin;

/// A copy of `tree` with `f` applied to each outermost node of type `N`. It is an error if there is
/// none, since surgery that matches nothing is a mistake.
///
/// ```
/// # use axtree::prelude::*;
/// #[derive(Clone, Tree)]
/// struct Dropout {
///     #[tree(static)]
///     rate: f64,
/// }
///
/// let model = (NamedArray::scalar(1.0f32), vec![Dropout { rate: 0.1 }]);
/// let for_testing = map_nodes::<Dropout, _>(&model, |_path, _node| Ok(Dropout { rate: 0.0 }))?;
/// assert_eq!(for_testing.1[0].rate, 0.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn map_nodes<N: Tree, T: Tree>(tree: &T, mut f: impl FnMut(&Path, &N) -> Result<N>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let (mut copy, mut found) = (copy_of(tree)?, false);
    walk_mut(&mut copy, |path, seen| {
        if let SeenMut::Node(node, descend) = seen
            && let Some(node) = (node as &mut dyn Any).downcast_mut::<N>()
        {
            (*node, *descend, found) = (f(path, node)?, false, true);
        }
        Ok(())
    })?;
    ensure!(found, Structure, "map_nodes: there is no {} in this {}", type_name::<N>(), type_name::<T>());
    Ok(copy)
}

/// The outermost nodes of type `N`, each with its path.
#[track_caller]
pub fn find_nodes<N: Tree>(tree: &dyn Tree) -> Result<Vec<(Path, &N)>> {
    let _origin = Origin::enter_caller();
    let mut found = Vec::new();
    walk(tree, |path, seen| {
        if let Seen::Node(node, descend) = seen
            && let Some(node) = (node as &dyn Any).downcast_ref::<N>()
        {
            found.push((path.clone(), node));
            *descend = false;
        }
        Ok(())
    })?;
    Ok(found)
}
