//! Finding the one size that an axis has throughout a tree.

use super::path::Path;
use super::visit::Tree;
use super::walk::leaves;
use crate::axis::Axis;
use crate::error::{Result, ensure, err, list};

/// The axis called `name` that the leaves of `tree` have. They must agree about its size.
pub(crate) fn common_axis(tree: &dyn Tree, name: &str) -> Result<Axis> {
    let mut census = AxisCensus::new(name);
    leaves(tree, |path, leaf| census.count(path, leaf.axes()))?;
    census.axis()
}

/// Looks for one axis in the nodes of a tree.
pub(crate) struct AxisCensus<'a> {
    name: &'a str,
    first: Option<(Axis, Path)>,
    others: Vec<&'static str>,
}

impl<'a> AxisCensus<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, first: None, others: Vec::new() }
    }

    /// Takes in the axes of the node at `path`.
    pub fn count(&mut self, path: &Path, axes: &[Axis]) -> Result<()> {
        for &axis in axes {
            if axis.name() == self.name {
                let (first, place) = self.first.get_or_insert_with(|| (axis, path.clone()));
                ensure!(axis == *first, Axis, "`{path}` has {axis}, but `{place}` has {first}");
            } else if !self.others.contains(&axis.name()) {
                self.others.push(axis.name());
            }
        }
        Ok(())
    }

    pub fn axis(&self) -> Result<Axis> {
        let others = || if self.others.is_empty() { "no axes".into() } else { list(&self.others) };
        self.first
            .as_ref()
            .map(|first| first.0)
            .ok_or_else(|| err!(Axis, "no axis `{}`; the tree has {}", self.name, others()))
    }
}
