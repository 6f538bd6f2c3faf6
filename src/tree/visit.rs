//! The [`Tree`] trait, and the visitors through which a node lists its children.

use std::any::Any;
use std::fmt::Display;

use super::statics::{Static, StaticValue};
use crate::axis::Axis;
use crate::error::Result;
use crate::trace::NamedArray;

/// A printable table of the leaves of a tree, from [`Tree::display`].
pub struct TreeDisplay<'t>(pub(super) &'t dyn Tree);

/// A value made of arrays, other trees and static settings, like a pytree in JAX. Derive it together with `Clone`.
///
/// ```
/// use axtree::prelude::*;
///
/// #[derive(Clone, Tree)]
/// struct Norm {
///     #[tree(rename = "weight")]
///     scale: NamedArray,
///     bias: Option<NamedArray>,
///     #[tree(static)]
///     eps: f32,
/// }
///
/// let norm = Norm { scale: NamedArray::placeholder([("embed", 4)], DType::F32)?, bias: None, eps: 1e-5 };
/// assert_eq!(norm.display().to_string(), "weight  f32[embed=4]  16 B\n1 leaf, 4 elements, 16 B");
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// To implement the trait by hand, see [`Visitor`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Tree`",
    label = "expected an array, an axis, or a container of them",
    note = "if it is a setting and holds no arrays, mark the field `#[tree(static)]`",
    note = "if it is your own type, add `#[derive(Clone, Tree)]` to it"
)]
pub trait Tree: Any + Send + Sync + sealed::Node {
    /// Passes each direct child and each static field to `visitor`.
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()>;

    /// Passes each direct child to `visitor` mutably. It must list the same children as `visit`, in the same order.
    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()>;

    /// Returns a printable table with the path, dtype, axes and size in bytes of each leaf.
    fn display(&self) -> TreeDisplay<'_> {
        TreeDisplay(self.as_tree())
    }

    // The derive calls these through the field's type, so that a field that is not a tree causes a single compile
    // error, which points at that field.
    #[doc(hidden)]
    fn __child(&self) -> &dyn Tree {
        self.as_tree()
    }

    #[doc(hidden)]
    fn __child_mut(&mut self) -> &mut dyn Tree {
        self.as_tree_mut()
    }
}

dyn_clone::clone_trait_object!(Tree);

/// Makes `Box<dyn YourTrait>` a tree. `YourTrait` must have [`Tree`] as a supertrait.
///
/// ```
/// use axtree::prelude::*;
///
/// trait Layer: Tree {
///     fn apply(&self, x: &NamedArray) -> Result<NamedArray>;
/// }
/// axtree::tree_object!(Layer);
///
/// #[derive(Clone, Tree)]
/// struct Sequence(Vec<Box<dyn Layer>>);
/// ```
#[macro_export]
macro_rules! tree_object {
    ($($name:tt)+) => {
        $crate::__private::clone_trait_object!($($name)+);
    };
}

mod sealed {
    use super::{Any, Tree};

    #[diagnostic::on_unimplemented(
        message = "a `Tree` must be `Clone`",
        label = "add `#[derive(Clone)]` to `{Self}`",
        note = "for a `Box<dyn YourTrait>`, write `axtree::tree_object!(YourTrait)` instead"
    )]
    pub trait Node: dyn_clone::DynClone {
        #[doc(hidden)]
        fn as_tree(&self) -> &dyn Tree;
        #[doc(hidden)]
        fn as_tree_mut(&mut self) -> &mut dyn Tree;
        #[doc(hidden)]
        fn node_type(&self) -> &'static str;
        /// Swaps `self` with `other` if they have the same type, and does nothing otherwise.
        #[doc(hidden)]
        fn swap_node(&mut self, other: &mut dyn Any);
    }

    #[diagnostic::do_not_recommend]
    impl<T: Tree + Clone> Node for T {
        fn as_tree(&self) -> &dyn Tree {
            self
        }

        fn as_tree_mut(&mut self) -> &mut dyn Tree {
            self
        }

        fn node_type(&self) -> &'static str {
            std::any::type_name::<T>()
        }

        fn swap_node(&mut self, other: &mut dyn Any) {
            if let Some(other) = other.downcast_mut() {
                std::mem::swap(self, other);
            }
        }
    }
}

/// How a parent refers to a child. There is one variant for each method of [`Visitor`] that takes a child.
#[derive(Clone, Copy)]
pub(super) enum Edge<'a> {
    Field(&'static str),
    Index(usize),
    Key(&'a dyn Display),
    Inner,
    Stacked(Axis),
}

/// The receiver behind a [`Visitor`]. Each kind of read-only walk implements it.
pub(super) trait VisitSink<'t> {
    fn child(&mut self, edge: Edge<'_>, child: &'t dyn Tree) -> Result<()>;
    fn leaf(&mut self, leaf: &'t NamedArray) -> Result<()>;
    fn axis(&mut self, axis: &Axis) -> Result<()>;

    fn variant(&mut self, _name: &'static str) -> Result<()> {
        Ok(())
    }

    fn static_field(&mut self, _name: &'static str, _value: &dyn StaticValue) -> Result<()> {
        Ok(())
    }
}

/// The receiver behind a [`VisitorMut`]. Each kind of mutating walk implements it.
pub(super) trait VisitSinkMut<'t> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()>;
    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()>;
    fn axis(&mut self, axis: &mut Axis) -> Result<()>;
}

/// Receives the children and static fields that [`Tree::visit`] lists. You need it only to implement [`Tree`] by hand.
///
/// Both methods must list the same children in the same order. To reach a child behind an `Arc` in `visit_mut`, use
/// `Arc::make_mut`.
///
/// ```
/// use axtree::{Visitor, VisitorMut, prelude::*, tree_leaves_with_paths};
///
/// #[derive(Clone)]
/// struct Norm {
///     scale: NamedArray,
///     eps: f32,
/// }
///
/// impl Tree for Norm {
///     fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
///         visitor.field("weight", &self.scale)?;
///         visitor.static_field("eps", &self.eps)
///     }
///
///     fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
///         visitor.field("weight", &mut self.scale)
///     }
/// }
///
/// let norm = Norm { scale: NamedArray::scalar(1.0f32), eps: 1e-5 };
/// assert_eq!(tree_leaves_with_paths(&norm)?[0].0.to_string(), "weight");
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Visitor<'t, 'v>(pub(super) &'v mut dyn VisitSink<'t>);

/// Receives the children that [`Tree::visit_mut`] lists. See the example of [`Visitor`].
pub struct VisitorMut<'t, 'v>(pub(super) &'v mut dyn VisitSinkMut<'t>);

/// Defines the methods that the two visitors share.
macro_rules! children {
    ($($mutable:tt)?) => {
        /// Visits a child whose path segment is the field name `name`.
        pub fn field(&mut self, name: &'static str, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Field(name), child)
        }

        /// Visits a child whose path segment is its position in a sequence.
        pub fn index(&mut self, index: usize, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Index(index), child)
        }

        /// Visits a child whose path segment is its key in a map.
        pub fn key(&mut self, key: &dyn Display, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Key(key), child)
        }

        /// Visits the content of a wrapper such as `Option` or `Box`. This adds no path segment.
        pub fn inner(&mut self, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Inner, child)
        }

        /// Visits layers whose leaves are stacked along `axis`, as [`Stacked`](crate::Stacked) does.
        pub fn stacked(&mut self, axis: &$($mutable)? Axis, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.axis(&$($mutable)? *axis)?;
            self.0.child(Edge::Stacked(*axis), child)
        }
    };
}

impl<'t> Visitor<'t, '_> {
    children!();

    /// Records which variant of an enum this node is. Call it before visiting the variant's fields.
    pub fn variant(&mut self, name: &'static str) -> Result<()> {
        self.0.variant(name)
    }

    /// Records a static field: a setting that holds no arrays.
    pub fn static_field<T: Static>(&mut self, name: &'static str, value: &T) -> Result<()> {
        self.0.static_field(name, value)
    }
}

impl<'t> VisitorMut<'t, '_> {
    children!(mut);
}
