//! Depth-first walks that know their path. All tree functions but the `jit` key stand on these.

use super::path::Path;
use super::visit::{Edge, Sink, SinkMut, Tree, Visitor, VisitorMut};
use crate::axis::Axis;
use crate::error::Result;
use crate::trace::NamedArray;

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

impl<'t, F: FnMut(&Path, Seen<'t, '_>) -> Result<()>> Sink<'t> for Walker<F> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.path.0.push(edge.into());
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
        self.path.0.push(edge.into());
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
    Sink::child(&mut walker, Edge::Inner, tree).map_err(|error| error.at(&walker.path))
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
