//! Finding and replacing whole nodes by their type.

use std::any::{Any, type_name};

use super::path::Path;
use super::visit::Tree;
use super::walk::{Seen, SeenMut, copy_of, walk, walk_mut};
use crate::error::{Result, ensure};
use crate::origin::Origin;

/// Returns a copy of `tree` in which each node of type `N` is replaced by the result of `f`. It does not search inside
/// such a node for more of them.
///
/// ```
/// # use axtree::{find_nodes, prelude::*};
/// #[derive(Clone, Tree)]
/// struct Dropout {
///     #[tree(static)]
///     rate: f64,
/// }
///
/// let model = (NamedArray::scalar(1.0f32), vec![Dropout { rate: 0.1 }]);
/// let for_testing = map_nodes::<Dropout, _>(&model, |_path, _node| Ok(Dropout { rate: 0.0 }))?;
///
/// let (path, dropout) = &find_nodes::<Dropout>(&for_testing)?[0];
/// assert_eq!((path.to_string().as_str(), dropout.rate), ("1.0", 0.0));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `f` fails, or if the tree has no node of type `N`, because an edit that matches nothing is usually a
/// mistake.
#[track_caller]
pub fn map_nodes<N: Tree, T: Tree>(tree: &T, mut f: impl FnMut(&Path, &N) -> Result<N>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    let mut matched_any = false;
    walk_mut(&mut copy, |path, seen| {
        if let SeenMut::Node(node, descend) = seen
            && let Some(node) = (node as &mut dyn Any).downcast_mut::<N>()
        {
            *node = f(path, node)?;
            *descend = false;
            matched_any = true;
        }
        Ok(())
    })?;
    ensure!(
        matched_any,
        Structure,
        "map_nodes: found no node of type {} in this {}; check the type, or use `find_nodes` first if it may be absent",
        type_name::<N>(),
        type_name::<T>()
    );
    Ok(copy)
}

/// Returns each node of type `N` with its path. It does not search inside such a node for more of them.
///
/// See the example of [`map_nodes`].
#[track_caller]
pub fn find_nodes<N: Tree>(tree: &dyn Tree) -> Result<Vec<(Path, &N)>> {
    let _origin = Origin::enter_caller();
    let mut nodes = Vec::new();
    walk(tree, |path, seen| {
        if let Seen::Node(node, descend) = seen
            && let Some(node) = (node as &dyn Any).downcast_ref::<N>()
        {
            nodes.push((path.clone(), node));
            *descend = false;
        }
        Ok(())
    })?;
    Ok(nodes)
}
