//! The path from the root of a tree to one of its nodes.

use std::fmt::{self, Write};

use super::visit::Edge;
use crate::axis::Axis;

/// The path from the root of a tree to one of its nodes, like a key path in JAX. It prints as `layers.3.bias`.
///
/// ```
/// # use axtree::prelude::*;
/// # use std::collections::BTreeMap;
/// let stack = Stacked::new(("layer", 2), NamedArray::placeholder([("layer", 2)], DType::F32)?)?;
/// let tree = vec![BTreeMap::from([("bias", stack)])];
/// let (path, _) = &axtree::tree_leaves_with_paths(&tree)?[0];
/// assert_eq!(path.to_string(), "0.bias");
///
/// // Only whole segments match.
/// assert!(path.starts_with("0") && path.contains("0.bias") && path.ends_with("bias"));
/// assert!(!path.ends_with("as"));
///
/// // A stack adds no segment, but the path remembers its axis.
/// assert_eq!(Vec::from_iter(path.stack_axes()), [Axis::new("layer", 2)]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Path(pub(super) Vec<PathSegment>);

/// The owned form of an [`Edge`].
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
    /// Whether `edge` would convert to this segment. It does not allocate, because every call of a `jit` runs it.
    pub fn matches_edge(&self, edge: Edge<'_>) -> bool {
        /// Compares formatted text with an expected string, by stripping each written piece from its front.
        struct PrefixMatcher<'a> {
            unmatched: &'a str,
        }
        impl Write for PrefixMatcher<'_> {
            fn write_str(&mut self, piece: &str) -> fmt::Result {
                self.unmatched = self.unmatched.strip_prefix(piece).ok_or(fmt::Error)?;
                Ok(())
            }
        }
        match (self, edge) {
            (Self::Key(expected), Edge::Key(key)) => {
                let mut matcher = PrefixMatcher { unmatched: expected };
                write!(matcher, "{key}").is_ok() && matcher.unmatched.is_empty()
            }
            (_, Edge::Key(_)) => false,
            _ => *self == edge.into(),
        }
    }
}

impl Path {
    /// The layer axis of each [`Stacked`](crate::Stacked) that the path passes through, outermost first. See the
    /// example of [`Path`].
    pub fn stack_axes(&self) -> impl DoubleEndedIterator<Item = Axis> + '_ {
        self.0.iter().filter_map(|segment| if let PathSegment::Stacked(axis) = segment { Some(*axis) } else { None })
    }

    /// Whether the path starts with `segments`, which is one or more whole segments joined by dots. See the example of
    /// [`Path`].
    pub fn starts_with(&self, segments: &str) -> bool {
        format!("{self}.").starts_with(&format!("{segments}."))
    }

    /// Whether the path ends with `segments`, which is one or more whole segments joined by dots. See the example of
    /// [`Path`].
    pub fn ends_with(&self, segments: &str) -> bool {
        format!(".{self}").ends_with(&format!(".{segments}"))
    }

    /// Whether `segments`, which is one or more whole segments joined by dots, appears anywhere in the path. See the
    /// example of [`Path`].
    pub fn contains(&self, segments: &str) -> bool {
        format!(".{self}.").contains(&format!(".{segments}."))
    }

    /// Formats the path with the next index from `layers` at each stack that it passes through: `blocks.3.attn.weight`.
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
