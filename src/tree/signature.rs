//! The signature of a tree: everything except the values of its leaves, recorded as a flat list.
//!
//! `jit` uses signatures as cache keys, and functions of several trees use them to check that the trees match.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use super::path::{Path, PathSegment};
use super::statics::{StaticValue, ZeroSigns};
use super::visit::{Edge, Tree, VisitSink, Visitor};
use super::walk::check_depth;
use crate::axis::{Axis, Type};
use crate::error::{Result, ensure, err};
use crate::trace::NamedArray;

/// One event of a depth-first walk over a tree.
enum SignatureItem {
    /// The start of a child node.
    Enter {
        segment: PathSegment,
        type_id: TypeId,
        type_name: &'static str,
    },
    /// The end of the innermost open node.
    Exit,
    Variant(&'static str),
    Static(StaticField),
    Axis(Axis),
    Leaf {
        ty: Type,
        hole: bool,
    },
}

/// A recorded static field.
struct StaticField {
    name: &'static str,
    value: Box<dyn StaticValue>,
    /// The signs of the float zeros in `value`. They are cached, because finding them may format the value.
    zero_signs: OnceLock<ZeroSigns>,
}

impl StaticField {
    fn matches(&self, name: &str, value: &dyn StaticValue, leaf_match: LeafMatch) -> bool {
        if self.name != name || !self.value.equals(value) {
            return false;
        }
        if leaf_match != LeafMatch::Exact {
            return true;
        }
        // If the recorded value has no zeros, an equal value has none either, and need not be formatted.
        let signs = self.zero_signs.get_or_init(|| self.value.zero_signs());
        signs.is_empty() || *signs == value.zero_signs()
    }
}

/// How closely the leaves of two trees must match. Everything else in the trees must always be equal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeafMatch {
    /// The same dtype, and the same axes in the same order. Zeros in static fields must also have the same sign.
    Exact,
    /// The same axes in any order, and any dtype.
    Axes,
    /// Like `Axes`, but a hole also matches a leaf.
    Parts,
}

impl LeafMatch {
    fn allows(self, (a, a_is_hole): (&Type, bool), (b, b_is_hole): (&Type, bool)) -> bool {
        let holes_match = a_is_hole == b_is_hole || self == Self::Parts;
        holes_match && (a == b || (self != Self::Exact && a.same_axes(b)))
    }
}

/// The node types, keys, variants, static fields and leaf shapes of one or more trees.
pub(crate) struct Signature(Vec<SignatureItem>);

fn type_id_of(tree: &dyn Tree) -> TypeId {
    (tree as &dyn Any).type_id()
}

/// Visits each of `trees`. If there are several, their paths start with the tree's index.
fn visit_all<'t>(trees: &[&'t dyn Tree], sink: &mut impl VisitSink<'t>) -> Result<()> {
    let edge = |index| if trees.len() == 1 { Edge::Inner } else { Edge::Index(index) };
    trees.iter().enumerate().try_for_each(|(index, &tree)| sink.child(edge(index), tree))
}

impl Signature {
    pub fn of(trees: &[&dyn Tree]) -> Result<Self> {
        trees.iter().try_for_each(|&tree| check_depth(tree))?;
        let mut signature = Self(Vec::new());
        visit_all(trees, &mut signature).map_err(|error| error.at(signature.path_at(signature.0.len())))?;
        Ok(signature)
    }

    /// Whether `trees` have this signature. Their leaves, except holes, are appended to `leaves`. Nothing else is
    /// allocated.
    pub fn matches<'t>(&self, trees: &[&'t dyn Tree], leaf_match: LeafMatch, leaves: &mut Vec<&'t NamedArray>) -> bool {
        let mut matcher = SignatureMatcher { unmatched: Some(&self.0), leaf_match, leaves };
        visit_all(trees, &mut matcher).is_ok() && matcher.unmatched.is_some_and(<[SignatureItem]>::is_empty)
    }

    /// Returns the path of the first difference, followed by descriptions of what `self` and `other` have there.
    pub fn difference(&self, other: &Self, leaf_match: LeafMatch) -> Option<(Path, String, String)> {
        let index = self.0.iter().zip(&other.0).position(|(a, b)| !a.matches(b, leaf_match))?;
        let mut path = self.path_at(index);
        match (&self.0[index], &other.0[index]) {
            // The same child has two different types.
            (
                SignatureItem::Enter { segment, type_name, .. },
                SignatureItem::Enter { segment: other_segment, type_name: other_type_name, .. },
            ) if segment == other_segment => {
                path.0.push(segment.clone());
                return Some((path, format!("a {type_name}"), format!("a {other_type_name}")));
            }
            (SignatureItem::Static(field), SignatureItem::Static(_)) => path.0.push(PathSegment::Field(field.name)),
            _ => {}
        }
        Some((path, self.0[index].describe(), other.0[index].describe()))
    }

    /// The path of the node that contains the item at `index`.
    fn path_at(&self, index: usize) -> Path {
        let mut path = Path::default();
        for item in &self.0[..index] {
            match item {
                SignatureItem::Enter { segment, .. } => path.0.push(segment.clone()),
                SignatureItem::Exit => drop(path.0.pop()),
                _ => {}
            }
        }
        path
    }

    /// Returns the leaves of `tree`, or an error that says where it differs from this signature.
    pub fn leaves_of<'t>(&self, tree: &'t dyn Tree, leaf_match: LeafMatch) -> Result<Vec<&'t NamedArray>> {
        let mut leaves = Vec::new();
        if self.matches(&[tree], leaf_match, &mut leaves) {
            return Ok(leaves);
        }
        match self.difference(&Self::of(&[tree])?, leaf_match) {
            Some((path, expected, actual)) => {
                Err(err!(Structure, "the trees differ: expected {expected}, but found {actual}").at(path))
            }
            None => Err(err!(
                Structure,
                "a `Tree::visit` listed different children on two calls; it must always list the same ones"
            )),
        }
    }
}

/// Checks that all `trees` match the first one, and returns the leaves of each.
pub(crate) fn matching_leaves<'t>(trees: &[&'t dyn Tree], leaf_match: LeafMatch) -> Result<Vec<Vec<&'t NamedArray>>> {
    ensure!(!trees.is_empty(), InvalidArgument, "no trees were given; pass at least one");
    let signature = Signature::of(&trees[..1])?;
    trees.iter().map(|&tree| signature.leaves_of(tree, leaf_match)).collect()
}

impl SignatureItem {
    fn matches(&self, other: &Self, leaf_match: LeafMatch) -> bool {
        match (self, other) {
            (Self::Enter { segment: a, type_id: a_type, .. }, Self::Enter { segment: b, type_id: b_type, .. }) => {
                a == b && a_type == b_type
            }
            (Self::Exit, Self::Exit) => true,
            (Self::Variant(a), Self::Variant(b)) => a == b,
            (Self::Static(a), Self::Static(b)) => a.matches(b.name, &*b.value, leaf_match),
            (Self::Axis(a), Self::Axis(b)) => a == b,
            (Self::Leaf { ty: a, hole: a_is_hole }, Self::Leaf { ty: b, hole: b_is_hole }) => {
                leaf_match.allows((a, *a_is_hole), (b, *b_is_hole))
            }
            _ => false,
        }
    }

    /// The item as it appears in an error message or a retrace reason.
    fn describe(&self) -> String {
        match self {
            Self::Enter { segment: PathSegment::Inner | PathSegment::Stacked(_), .. } => "a value".into(),
            Self::Enter { segment, .. } => format!("an entry `{}`", Path(vec![segment.clone()])),
            Self::Exit => "nothing".into(),
            Self::Variant(name) => format!("the variant {name}"),
            Self::Static(field) => format!("{:?}", field.value),
            Self::Axis(axis) => axis.to_string(),
            Self::Leaf { ty, hole: false } => ty.to_string(),
            Self::Leaf { ty, hole: true } => format!("a hole for {ty}"),
        }
    }
}

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(|(a, b)| a.matches(b, LeafMatch::Exact))
    }
}

impl Hash for Signature {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for item in &self.0 {
            match item {
                SignatureItem::Enter { segment, type_id, .. } => (segment, type_id).hash(state),
                SignatureItem::Variant(name) | SignatureItem::Static(StaticField { name, .. }) => name.hash(state),
                SignatureItem::Axis(axis) => axis.hash(state),
                SignatureItem::Leaf { ty, .. } => ty.hash(state),
                SignatureItem::Exit => {}
            }
        }
    }
}

impl<'t> VisitSink<'t> for Signature {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.0.push(SignatureItem::Enter {
            segment: edge.into(),
            type_id: type_id_of(child),
            type_name: child.node_type(),
        });
        child.visit(&mut Visitor(self))?;
        self.0.push(SignatureItem::Exit);
        Ok(())
    }

    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()> {
        self.0.push(SignatureItem::Leaf { ty: leaf.ty().clone(), hole: leaf.is_hole() });
        Ok(())
    }

    fn axis(&mut self, axis: &Axis) -> Result<()> {
        self.0.push(SignatureItem::Axis(*axis));
        Ok(())
    }

    fn variant(&mut self, name: &'static str) -> Result<()> {
        self.0.push(SignatureItem::Variant(name));
        Ok(())
    }

    fn static_field(&mut self, name: &'static str, value: &dyn StaticValue) -> Result<()> {
        ensure!(
            value.equals(value),
            Structure,
            "the static field `{name}` is not equal to itself, so trees that contain it cannot be compared: {value:?}. \
             If it contains a NaN, use an `Option` instead"
        );
        let field = StaticField { name, value: dyn_clone::clone_box(value), zero_signs: OnceLock::new() };
        self.0.push(SignatureItem::Static(field));
        Ok(())
    }
}

/// Compares a tree with a recorded signature during a walk, without recording the tree's own signature.
struct SignatureMatcher<'s, 't> {
    /// The items that have yet to be matched, or `None` after a mismatch.
    unmatched: Option<&'s [SignatureItem]>,
    leaf_match: LeafMatch,
    leaves: &'s mut Vec<&'t NamedArray>,
}

impl SignatureMatcher<'_, '_> {
    /// Consumes the next item if `accepts` returns true for it, and records a mismatch otherwise.
    fn expect(&mut self, accepts: impl FnOnce(&SignatureItem) -> bool) -> Result<()> {
        self.unmatched = match self.unmatched {
            Some([next, later @ ..]) if accepts(next) => Some(later),
            _ => None,
        };
        Ok(())
    }
}

impl<'t> VisitSink<'t> for SignatureMatcher<'_, 't> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.expect(|item| {
            matches!(item, SignatureItem::Enter { segment, type_id, .. }
                if *type_id == type_id_of(child) && segment.matches_edge(edge))
        })?;
        if self.unmatched.is_some() {
            child.visit(&mut Visitor(self))?;
        }
        self.expect(|item| matches!(item, SignatureItem::Exit))
    }

    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()> {
        let (leaf_match, actual) = (self.leaf_match, (leaf.ty(), leaf.is_hole()));
        self.leaves.extend((!leaf.is_hole()).then_some(leaf));
        self.expect(|item| matches!(item, SignatureItem::Leaf { ty, hole } if leaf_match.allows((ty, *hole), actual)))
    }

    fn axis(&mut self, axis: &Axis) -> Result<()> {
        self.expect(|item| matches!(item, SignatureItem::Axis(recorded) if recorded == axis))
    }

    fn variant(&mut self, name: &'static str) -> Result<()> {
        self.expect(|item| matches!(item, SignatureItem::Variant(recorded) if *recorded == name))
    }

    fn static_field(&mut self, name: &'static str, value: &dyn StaticValue) -> Result<()> {
        let leaf_match = self.leaf_match;
        self.expect(|item| matches!(item, SignatureItem::Static(field) if field.matches(name, value, leaf_match)))
    }
}
