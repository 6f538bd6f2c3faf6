//! The place of a node in a tree.

use std::fmt::{self, Write};

use super::visit::Edge;
use crate::axis::Axis;

/// The way from a tree's root to one of its nodes. It prints as `layers.3.bias`.
///
/// ```
/// # use axtree::prelude::*;
/// let tree = vec![std::collections::BTreeMap::from([("bias", NamedArray::scalar(0.0f32))])];
/// let (path, _) = &axtree::tree_leaves_with_paths(&tree)?[0];
/// assert_eq!(path.to_string(), "0.bias");
/// assert!(path.ends_with("bias") && !path.ends_with("as"));
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Path(pub(super) Vec<PathSegment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum PathSegment {
    Field(&'static str),
    Index(usize),
    Key(String),
    Inner,
    Stacked(Axis),
}

impl From<Edge<'_>> for PathSegment {
    fn from(edge: Edge<'_>) -> Self {
        match edge {
            Edge::Field(name) => Self::Field(name),
            Edge::Index(index) => Self::Index(index),
            Edge::Key(key) => Self::Key(key.to_string()),
            Edge::Inner => Self::Inner,
            Edge::Stacked(axis) => Self::Stacked(axis),
        }
    }
}

impl PathSegment {
    /// Compares without allocating.
    pub fn is(&self, edge: Edge<'_>) -> bool {
        struct Rest<'a>(&'a str);
        impl Write for Rest<'_> {
            fn write_str(&mut self, part: &str) -> fmt::Result {
                self.0 = self.0.strip_prefix(part).ok_or(fmt::Error)?;
                Ok(())
            }
        }
        match (self, edge) {
            (Self::Key(own), Edge::Key(key)) => {
                let mut rest = Rest(own);
                write!(rest, "{key}").is_ok() && rest.0.is_empty()
            }
            (_, Edge::Key(_)) => false,
            _ => *self == edge.into(),
        }
    }
}

impl Path {
    /// The axes of the stacks that the path goes into, outermost first.
    pub fn stack_axes(&self) -> impl DoubleEndedIterator<Item = Axis> + '_ {
        self.0.iter().filter_map(|segment| if let PathSegment::Stacked(axis) = segment { Some(*axis) } else { None })
    }

    /// Whether the path begins with these whole segments, written with dots.
    pub fn starts_with(&self, segments: &str) -> bool {
        format!("{self}.").starts_with(&format!("{segments}."))
    }

    /// Whether the path ends with these whole segments, written with dots.
    pub fn ends_with(&self, segments: &str) -> bool {
        format!(".{self}").ends_with(&format!(".{segments}"))
    }

    /// Whether these whole segments, written with dots, stand anywhere in the path.
    pub fn contains(&self, segments: &str) -> bool {
        format!(".{self}.").contains(&format!(".{segments}."))
    }

    /// The path with one of `layers` for each stack that it goes into: `blocks.3.attn.weight`.
    pub(crate) fn with_layers(&self, layers: &[usize]) -> String {
        let mut layers = layers.iter();
        let text = |segment: &PathSegment| match segment {
            PathSegment::Field(name) => Some(name.to_string()),
            PathSegment::Index(index) => Some(index.to_string()),
            PathSegment::Key(key) => Some(key.clone()),
            PathSegment::Inner => None,
            PathSegment::Stacked(_) => layers.next().map(usize::to_string),
        };
        self.0.iter().filter_map(text).collect::<Vec<_>>().join(".")
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.with_layers(&[]))
    }
}

impl fmt::Debug for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{self}`")
    }
}
