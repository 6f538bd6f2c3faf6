//! All of a tree but the values of its leaves, as a list of tokens.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use super::path::{Path, PathSegment};
use super::statics::{StaticValue, ZeroSigns};
use super::visit::{Edge, Tree, VisitSink, Visitor};
use super::walk::check_depth;
use crate::axis::{Axis, Type};
use crate::error::{Error, Result, ensure, err};
use crate::trace::NamedArray;

enum SignatureItem {
    Enter(PathSegment, TypeId, &'static str),
    Exit,
    Variant(&'static str),
    Static(&'static str, Box<dyn StaticValue>, OnceLock<ZeroSigns>),
    Axis(Axis),
    Leaf { ty: Type, hole: bool },
}

/// How alike the leaves of two trees must be. All else must be equal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Likeness {
    /// One dtype, and the same axes in the same order. Zeros in static fields have the same signs.
    Exact,
    /// The same axes in any order.
    Axes,
    /// As `Axes`, where one may be a hole and the other not.
    Parts,
}

impl Likeness {
    /// `signs` remembers those of the zeros in `known`. If it has none, no other value is formatted.
    fn same_static(self, known: &dyn StaticValue, signs: &OnceLock<ZeroSigns>, value: &dyn StaticValue) -> bool {
        let same_signs = |signs: &ZeroSigns| signs.is_empty() || *signs == value.zero_signs();
        known.equals(value) && (self != Self::Exact || same_signs(signs.get_or_init(|| known.zero_signs())))
    }

    fn holds(self, (a, a_hole): (&Type, bool), (b, b_hole): (&Type, bool)) -> bool {
        (a_hole == b_hole || self == Self::Parts) && (a == b || self != Self::Exact && a.same_axes(b))
    }
}

pub(crate) struct Signature(Vec<SignatureItem>);

fn type_id(tree: &dyn Tree) -> TypeId {
    (tree as &dyn Any).type_id()
}

/// One tree stands alone; several are told apart by their positions.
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

    /// Whether `trees` have this signature. Their leaves, holes aside, are added to `leaves`;
    /// nothing else is allocated.
    pub fn matches<'t>(&self, trees: &[&'t dyn Tree], likeness: Likeness, leaves: &mut Vec<&'t NamedArray>) -> bool {
        let mut matcher = SignatureMatcher { rest: Some(&self.0), likeness, leaves };
        visit_all(trees, &mut matcher).is_ok() && matcher.rest.is_some_and(<[SignatureItem]>::is_empty)
    }

    /// The first place where `other` differs, and what each has there.
    pub fn difference(&self, other: &Self, likeness: Likeness) -> Option<(Path, String, String)> {
        let index = self.0.iter().zip(&other.0).position(|(a, b)| !a.is_like(b, likeness))?;
        let mut path = self.path_at(index);
        match (&self.0[index], &other.0[index]) {
            (SignatureItem::Enter(a, ..), SignatureItem::Enter(b, ..)) if a == b => {
                path.0.push(a.clone());
                let name = |token: &SignatureItem| {
                    if let SignatureItem::Enter(.., name) = token { format!("a {name}") } else { token.describe() }
                };
                return Some((path, name(&self.0[index]), name(&other.0[index])));
            }
            (SignatureItem::Static(name, ..), SignatureItem::Static(..)) => path.0.push(PathSegment::Field(name)),
            _ => {}
        }
        Some((path, self.0[index].describe(), other.0[index].describe()))
    }

    fn path_at(&self, index: usize) -> Path {
        let mut path = Path::default();
        for token in &self.0[..index] {
            match token {
                SignatureItem::Enter(segment, ..) => path.0.push(segment.clone()),
                SignatureItem::Exit => drop(path.0.pop()),
                _ => {}
            }
        }
        path
    }

    /// The leaves of `tree`, or an error that says where it is unlike this signature.
    pub fn leaves_of<'t>(&self, tree: &'t dyn Tree, likeness: Likeness) -> Result<Vec<&'t NamedArray>> {
        let mut leaves = Vec::new();
        if self.matches(&[tree], likeness, &mut leaves) {
            return Ok(leaves);
        }
        let differ = |(path, a, b)| -> Error { err!(Structure, "the trees differ: {a} against {b}").at(path) };
        let difference = self.difference(&Self::of(&[tree])?, likeness);
        Err(difference.map_or_else(|| err!(Structure, "the tree lists other children on each visit"), differ))
    }
}

/// The leaves of each of `trees`, which must be alike.
pub(crate) fn check_alike<'t>(trees: &[&'t dyn Tree], likeness: Likeness) -> Result<Vec<Vec<&'t NamedArray>>> {
    ensure!(!trees.is_empty(), InvalidArgument, "there must be at least one tree");
    let signature = Signature::of(&trees[..1])?;
    trees.iter().map(|&tree| signature.leaves_of(tree, likeness)).collect()
}

impl SignatureItem {
    fn is_like(&self, other: &Self, likeness: Likeness) -> bool {
        match (self, other) {
            (Self::Enter(a, a_type, _), Self::Enter(b, b_type, _)) => a == b && a_type == b_type,
            (Self::Exit, Self::Exit) => true,
            (Self::Variant(a), Self::Variant(b)) => a == b,
            (Self::Static(a, known, signs), Self::Static(b, value, _)) => {
                a == b && likeness.same_static(&**known, signs, &**value)
            }
            (Self::Axis(a), Self::Axis(b)) => a == b,
            (Self::Leaf { ty: a, hole: a_hole }, Self::Leaf { ty: b, hole: b_hole }) => {
                likeness.holds((a, *a_hole), (b, *b_hole))
            }
            _ => false,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Enter(PathSegment::Inner | PathSegment::Stacked(_), ..) => "a value".into(),
            Self::Enter(segment, ..) => format!("an entry `{}`", Path(vec![segment.clone()])),
            Self::Exit => "none".into(),
            Self::Variant(name) => format!("the variant {name}"),
            Self::Static(_, value, _) => format!("{value:?}"),
            Self::Axis(axis) => axis.to_string(),
            Self::Leaf { ty, hole: false } => ty.to_string(),
            Self::Leaf { hole: true, .. } => "a hole".into(),
        }
    }
}

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(|(a, b)| a.is_like(b, Likeness::Exact))
    }
}

impl Hash for Signature {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for token in &self.0 {
            match token {
                SignatureItem::Enter(segment, id, _) => (segment, id).hash(state),
                SignatureItem::Variant(name) | SignatureItem::Static(name, ..) => name.hash(state),
                SignatureItem::Axis(axis) => axis.hash(state),
                SignatureItem::Leaf { ty, .. } => ty.hash(state),
                SignatureItem::Exit => {}
            }
        }
    }
}

impl<'t> VisitSink<'t> for Signature {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.0.push(SignatureItem::Enter(edge.into(), type_id(child), child.node_type()));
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
        ensure!(value.equals(value), Structure, "the static field `{name}` is not equal to itself: {value:?}");
        self.0.push(SignatureItem::Static(name, dyn_clone::clone_box(value), OnceLock::new()));
        Ok(())
    }
}

/// Streams a tree against recorded tokens.
struct SignatureMatcher<'s, 't> {
    /// `None` after a mismatch.
    rest: Option<&'s [SignatureItem]>,
    likeness: Likeness,
    leaves: &'s mut Vec<&'t NamedArray>,
}

impl SignatureMatcher<'_, '_> {
    fn expect(&mut self, accepts: impl FnOnce(&SignatureItem) -> bool) -> Result<()> {
        self.rest =
            self.rest.and_then(<[SignatureItem]>::split_first).filter(|(next, _)| accepts(next)).map(|(_, rest)| rest);
        Ok(())
    }
}

impl<'t> VisitSink<'t> for SignatureMatcher<'_, 't> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()> {
        self.expect(
            |token| matches!(token, SignatureItem::Enter(segment, id, _) if *id == type_id(child) && segment.is(edge)),
        )?;
        if self.rest.is_some() {
            child.visit(&mut Visitor(self))?;
        }
        self.expect(|token| matches!(token, SignatureItem::Exit))
    }

    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()> {
        let (likeness, found) = (self.likeness, (leaf.ty(), leaf.is_hole()));
        self.leaves.extend((!leaf.is_hole()).then_some(leaf));
        self.expect(|token| matches!(token, SignatureItem::Leaf { ty, hole } if likeness.holds((ty, *hole), found)))
    }

    fn axis(&mut self, axis: &Axis) -> Result<()> {
        self.expect(|token| matches!(token, SignatureItem::Axis(own) if own == axis))
    }

    fn variant(&mut self, name: &'static str) -> Result<()> {
        self.expect(|token| matches!(token, SignatureItem::Variant(own) if *own == name))
    }

    fn static_field(&mut self, name: &'static str, value: &dyn StaticValue) -> Result<()> {
        let likeness = self.likeness;
        self.expect(|token| match token {
            SignatureItem::Static(known_name, known, signs) => {
                *known_name == name && likeness.same_static(&**known, signs, value)
            }
            _ => false,
        })
    }
}
