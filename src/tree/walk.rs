//! Depth-first walks over a tree: general ones that track the current path, and faster ones that do not.

use super::path::Path;
use super::visit::{Edge, Tree, VisitSink, VisitSinkMut, Visitor, VisitorMut};
use crate::axis::Axis;
use crate::error::{Error, Result, err};
use crate::trace::NamedArray;

/// The deepest nesting allowed. Walking, cloning and dropping a tree are all recursive, and could overflow the stack.
const MAX_DEPTH: usize = 1024;

fn too_deep() -> Error {
    err!(
        Structure,
        "the tree is nested more than {MAX_DEPTH} levels deep, which is the limit; store a long chain in a `Vec`"
    )
}

/// An item that [`walk`] passes to its callback.
pub(crate) enum Seen<'t, 'a> {
    /// Any node, before its children. Set the flag to false to skip the children.
    Node(&'t dyn Tree, &'a mut bool),
    /// A leaf or a hole.
    Leaf(&'t NamedArray),
    /// An `Axis` field, or the axis of a stack.
    Axis(Axis),
}

/// The mutable form of [`Seen`], which [`walk_mut`] passes to its callback.
pub(crate) enum SeenMut<'t, 'a> {
    Node(&'a mut dyn Tree, &'a mut bool),
    Leaf(&'t mut NamedArray),
    Axis(&'a mut Axis),
}

/// A walk that tracks the current path. After an error, `path` is the path at which it occurred.
struct PathWalker<F> {
    path: Path,
    callback: F,
}

impl<F> PathWalker<F> {
    /// Extends the path by `edge`, and checks the depth.
    fn enter(&mut self, edge: Edge<'_>) -> Result<()> {
        if self.path.0.len() > MAX_DEPTH {
            // A path of this length would bury the message.
            self.path.0.clear();
            return Err(too_deep());
        }
        self.path.0.push(edge.into());
        Ok(())
    }
}

impl<'t, F: FnMut(&Path, Seen<'t, '_>) -> Result<()>> VisitSink<'t> for PathWalker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.enter(edge)?;
        let mut descend = true;
        (self.callback)(&self.path, Seen::Node(child, &mut descend))?;
        if descend {
            child.visit(&mut Visitor(self))?;
        }
        self.path.0.pop();
        Ok(())
    }

    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()> {
        (self.callback)(&self.path, Seen::Leaf(leaf))
    }

    fn axis(&mut self, axis: &Axis) -> Result<()> {
        (self.callback)(&self.path, Seen::Axis(*axis))
    }
}

impl<'t, F: FnMut(&Path, SeenMut<'t, '_>) -> Result<()>> VisitSinkMut<'t> for PathWalker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()> {
        self.enter(edge)?;
        let mut descend = true;
        (self.callback)(&self.path, SeenMut::Node(child, &mut descend))?;
        if descend {
            child.visit_mut(&mut VisitorMut(self))?;
        }
        self.path.0.pop();
        Ok(())
    }

    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()> {
        (self.callback)(&self.path, SeenMut::Leaf(leaf))
    }

    fn axis(&mut self, axis: &mut Axis) -> Result<()> {
        (self.callback)(&self.path, SeenMut::Axis(axis))
    }
}

/// Calls `callback` for every node, leaf and axis of `tree`. An error gets the path at which it occurred.
pub(crate) fn walk<'t>(tree: &'t dyn Tree, callback: impl FnMut(&Path, Seen<'t, '_>) -> Result<()>) -> Result<()> {
    let mut walker = PathWalker { path: Path::default(), callback };
    VisitSink::child(&mut walker, Edge::Inner, tree).map_err(|error| error.at(&walker.path))
}

/// Like [`walk`], but `callback` may modify the tree.
pub(crate) fn walk_mut<'t>(
    tree: &'t mut dyn Tree,
    callback: impl FnMut(&Path, SeenMut<'t, '_>) -> Result<()>,
) -> Result<()> {
    let mut walker = PathWalker { path: Path::default(), callback };
    VisitSinkMut::child(&mut walker, Edge::Inner, tree).map_err(|error| error.at(&walker.path))
}

/// Calls `callback` for each leaf, and skips holes.
pub(crate) fn leaves<'t>(
    tree: &'t dyn Tree,
    mut callback: impl FnMut(&Path, &'t NamedArray) -> Result<()>,
) -> Result<()> {
    walk(tree, |path, seen| match seen {
        Seen::Leaf(leaf) if !leaf.is_hole() => callback(path, leaf),
        _ => Ok(()),
    })
}

/// Like [`leaves`], but `callback` may modify the leaves.
pub(crate) fn leaves_mut<'t>(
    tree: &'t mut dyn Tree,
    mut callback: impl FnMut(&Path, &'t mut NamedArray) -> Result<()>,
) -> Result<()> {
    walk_mut(tree, |path, seen| match seen {
        SeenMut::Leaf(leaf) if !leaf.is_hole() => callback(path, leaf),
        _ => Ok(()),
    })
}

/// A walk that does not track the path. After an error, it reconstructs the path as the recursion returns.
struct LeafWalker<F> {
    depth: usize,
    /// The path of the error, innermost segment first.
    error_path: Path,
    callback: F,
}

impl<'t, F: FnMut(&'t mut NamedArray) -> Result<()>> VisitSinkMut<'t> for LeafWalker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        let visited = child.visit_mut(&mut VisitorMut(self));
        match &visited {
            Ok(()) => self.depth -= 1,
            Err(_) => self.error_path.0.push(edge.into()),
        }
        visited
    }

    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()> {
        if leaf.is_hole() { Ok(()) } else { (self.callback)(leaf) }
    }

    fn axis(&mut self, _: &mut Axis) -> Result<()> {
        Ok(())
    }
}

/// Like [`leaves_mut`], but faster, because `callback` gets no path.
pub(crate) fn each_leaf_mut<'t>(
    tree: &'t mut dyn Tree,
    callback: impl FnMut(&'t mut NamedArray) -> Result<()>,
) -> Result<()> {
    let mut walker = LeafWalker { depth: 0, error_path: Path::default(), callback };
    tree.visit_mut(&mut VisitorMut(&mut walker)).map_err(|error| {
        walker.error_path.0.reverse();
        if walker.depth == MAX_DEPTH { error } else { error.at(&walker.error_path) }
    })
}

/// A walk that counts leaves and holes, and checks the depth.
#[derive(Default)]
struct LeafCounter {
    depth: usize,
    leaves: usize,
}

impl<'t> VisitSink<'t> for LeafCounter {
    fn child(&mut self, _: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        child.visit(&mut Visitor(self))?;
        self.depth -= 1;
        Ok(())
    }

    fn leaf(&mut self, _: &'t NamedArray) -> Result<()> {
        self.leaves += 1;
        Ok(())
    }

    fn axis(&mut self, _: &Axis) -> Result<()> {
        Ok(())
    }
}

/// Fails if `tree` is nested more than [`MAX_DEPTH`] levels deep.
pub(crate) fn check_depth(tree: &dyn Tree) -> Result<()> {
    count_leaves(tree).map(drop)
}

/// Counts the leaves and holes of `tree`. Fails if it is nested too deeply.
pub(super) fn count_leaves(tree: &dyn Tree) -> Result<usize> {
    let mut counter = LeafCounter::default();
    tree.visit(&mut Visitor(&mut counter)).map(|()| counter.leaves)
}

/// Clones `tree`. The depth is checked first, because a derived `Clone` would overflow the stack on a very deep tree.
pub(crate) fn copy_of<T: Tree>(tree: &T) -> Result<T> {
    check_depth(tree).map(|()| dyn_clone::clone(tree))
}
