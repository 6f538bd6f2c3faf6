//! Depth-first walks that know their path. There are also faster ones that need none.

use super::path::Path;
use super::visit::{Edge, SinkMut, Tree, VisitSink, Visitor, VisitorMut};
use crate::axis::Axis;
use crate::error::{Error, Result, err};
use crate::trace::NamedArray;

/// How deep nodes may be nested. Walking, cloning and dropping a tree all recurse.
const MAX_DEPTH: usize = 1024;

fn too_deep() -> Error {
    err!(
        Structure,
        "the tree is nested more than {MAX_DEPTH} levels deep, which is the limit; hold a long chain in a `Vec`"
    )
}

/// What a walk meets.
pub(crate) enum Seen<'t, 'a> {
    /// Any node, before its content. Clear the flag to skip that.
    Node(&'t dyn Tree, &'a mut bool),
    /// A leaf or a hole.
    Leaf(&'t NamedArray),
    /// An `Axis` field, or the axis of a stack.
    Axis(Axis),
}

/// What a walk that may change the tree meets.
pub(crate) enum SeenMut<'t, 'a> {
    Node(&'a mut dyn Tree, &'a mut bool),
    Leaf(&'t mut NamedArray),
    Axis(&'a mut Axis),
}

struct Walker<F> {
    path: Path,
    meet: F,
}

impl<F> Walker<F> {
    fn enter(&mut self, edge: Edge<'_>) -> Result<()> {
        if self.path.0.len() > MAX_DEPTH {
            self.path.0.clear();
            return Err(too_deep());
        }
        self.path.0.push(edge.into());
        Ok(())
    }
}

impl<'t, F: FnMut(&Path, Seen<'t, '_>) -> Result<()>> VisitSink<'t> for Walker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.enter(edge)?;
        let mut descend = true;
        (self.meet)(&self.path, Seen::Node(child, &mut descend))?;
        if descend {
            child.visit(&mut Visitor(self))?;
        }
        self.path.0.pop();
        Ok(())
    }

    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()> {
        (self.meet)(&self.path, Seen::Leaf(leaf))
    }

    fn axis(&mut self, axis: &Axis) -> Result<()> {
        (self.meet)(&self.path, Seen::Axis(*axis))
    }
}

impl<'t, F: FnMut(&Path, SeenMut<'t, '_>) -> Result<()>> SinkMut<'t> for Walker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()> {
        self.enter(edge)?;
        let mut descend = true;
        (self.meet)(&self.path, SeenMut::Node(child, &mut descend))?;
        if descend {
            child.visit_mut(&mut VisitorMut(self))?;
        }
        self.path.0.pop();
        Ok(())
    }

    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()> {
        (self.meet)(&self.path, SeenMut::Leaf(leaf))
    }

    fn axis(&mut self, axis: &mut Axis) -> Result<()> {
        (self.meet)(&self.path, SeenMut::Axis(axis))
    }
}

/// Shows all of `tree` to `meet`. An error is given the path at which it arose.
pub(crate) fn walk<'t>(tree: &'t dyn Tree, meet: impl FnMut(&Path, Seen<'t, '_>) -> Result<()>) -> Result<()> {
    let mut walker = Walker { path: Path::default(), meet };
    VisitSink::child(&mut walker, Edge::Inner, tree).map_err(|error| error.at(&walker.path))
}

/// As [`walk`], to change the tree.
pub(crate) fn walk_mut<'t>(
    tree: &'t mut dyn Tree,
    meet: impl FnMut(&Path, SeenMut<'t, '_>) -> Result<()>,
) -> Result<()> {
    let mut walker = Walker { path: Path::default(), meet };
    SinkMut::child(&mut walker, Edge::Inner, tree).map_err(|error| error.at(&walker.path))
}

/// Shows each leaf to `meet`, and skips holes.
pub(crate) fn leaves<'t>(tree: &'t dyn Tree, mut meet: impl FnMut(&Path, &'t NamedArray) -> Result<()>) -> Result<()> {
    walk(tree, |path, seen| match seen {
        Seen::Leaf(leaf) if !leaf.is_hole() => meet(path, leaf),
        _ => Ok(()),
    })
}

/// As [`leaves`], to change them.
pub(crate) fn leaves_mut<'t>(
    tree: &'t mut dyn Tree,
    mut meet: impl FnMut(&Path, &'t mut NamedArray) -> Result<()>,
) -> Result<()> {
    walk_mut(tree, |path, seen| match seen {
        SeenMut::Leaf(leaf) if !leaf.is_hole() => meet(path, leaf),
        _ => Ok(()),
    })
}

/// A walk that keeps no path until there is an error, and then gathers it on the way out.
struct LeafWalker<F> {
    depth: usize,
    /// Innermost first.
    failed_at: Path,
    meet: F,
}

impl<'t, F: FnMut(&'t mut NamedArray) -> Result<()>> SinkMut<'t> for LeafWalker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        let visited = child.visit_mut(&mut VisitorMut(self));
        match &visited {
            Ok(()) => self.depth -= 1,
            Err(_) => self.failed_at.0.push(edge.into()),
        }
        visited
    }

    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()> {
        if leaf.is_hole() { Ok(()) } else { (self.meet)(leaf) }
    }

    fn axis(&mut self, _: &mut Axis) -> Result<()> {
        Ok(())
    }
}

/// As [`leaves_mut`], without the paths.
pub(crate) fn each_leaf_mut<'t>(
    tree: &'t mut dyn Tree,
    meet: impl FnMut(&'t mut NamedArray) -> Result<()>,
) -> Result<()> {
    let mut walker = LeafWalker { depth: 0, failed_at: Path::default(), meet };
    tree.visit_mut(&mut VisitorMut(&mut walker)).map_err(|error| {
        walker.failed_at.0.reverse();
        if walker.depth == MAX_DEPTH { error } else { error.at(&walker.failed_at) }
    })
}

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

/// Refuses a tree that is too deep to recurse through.
pub(crate) fn check_depth(tree: &dyn Tree) -> Result<()> {
    count_leaves(tree).map(drop)
}

/// The number of leaves and holes, in a tree that is not too deep.
pub(super) fn count_leaves(tree: &dyn Tree) -> Result<usize> {
    let mut counter = LeafCounter::default();
    tree.visit(&mut Visitor(&mut counter)).map(|()| counter.leaves)
}

/// A clone of `tree`. Its own `Clone` has no limit on depth, so that is checked first.
pub(crate) fn copy_of<T: Tree>(tree: &T) -> Result<T> {
    check_depth(tree).map(|()| dyn_clone::clone(tree))
}
