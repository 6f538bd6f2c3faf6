//! Finding the size of an axis in a tree, and checking that all nodes agree on it.

use super::path::Path;
use super::visit::Tree;
use super::walk::leaves;
use crate::axis::Axis;
use crate::error::{Result, ensure, err, list};

/// Returns the axis called `name`. At least one leaf of `tree` must have it, and all that do must agree on its size.
pub(crate) fn common_axis(tree: &dyn Tree, name: &str) -> Result<Axis> {
    let mut census = AxisCensus::new(name);
    leaves(tree, |path, leaf| census.count(path, leaf.axes()))?;
    census.axis()
}

/// Tracks one axis name across the nodes of a tree.
pub(crate) struct AxisCensus<'a> {
    name: &'a str,
    /// The first occurrence of the axis, and the path of the node that has it.
    first: Option<(Axis, Path)>,
    /// The names of all other axes, for the error message if the axis is missing.
    other_names: Vec<&'static str>,
}

impl<'a> AxisCensus<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, first: None, other_names: Vec::new() }
    }

    /// Records the axes of the node at `path`. Fails if the tracked axis had a different size in an earlier node.
    pub fn count(&mut self, path: &Path, axes: &[Axis]) -> Result<()> {
        for &axis in axes {
            if axis.name() == self.name {
                let (first, first_path) = self.first.get_or_insert_with(|| (axis, path.clone()));
                ensure!(
                    axis == *first,
                    Axis,
                    "`{path}` has {axis}, but `{first_path}` has {first}; the axis must have the same size \
                     throughout the tree"
                );
            } else if !self.other_names.contains(&axis.name()) {
                self.other_names.push(axis.name());
            }
        }
        Ok(())
    }

    /// Returns the tracked axis. Fails if no node had it.
    pub fn axis(&self) -> Result<Axis> {
        if let Some((axis, _)) = self.first {
            return Ok(axis);
        }
        let available = if self.other_names.is_empty() { "no axes".into() } else { list(&self.other_names) };
        Err(err!(Axis, "no axis `{}`; the tree has {available}", self.name))
    }
}
