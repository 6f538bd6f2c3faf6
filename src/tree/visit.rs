//! The trait by which a node lists its children.

use std::any::Any;
use std::fmt::Display;

use super::statics::{Static, StaticValue};
use crate::axis::Axis;
use crate::error::Result;
use crate::trace::NamedArray;

/// A table of a tree's leaves, from [`Tree::display`].
pub struct TreeDisplay<'t>(pub(super) &'t dyn Tree);

/// A value made of arrays, other trees, and static settings. Derive it, together with `Clone`.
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
/// ```
///
/// An implementation by hand lists the direct children, the same ones in the same order in both
/// methods. Children behind an `Arc` are reached in `visit_mut` through `Arc::make_mut`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Tree`",
    label = "not an array, an axis, or a container of them",
    note = "if it is a setting and holds no arrays, mark the field `#[tree(static)]`",
    note = "if it is your own type, add `#[derive(Clone, Tree)]` to it"
)]
pub trait Tree: Any + Send + Sync + sealed::Node {
    /// Lists the direct children and static fields.
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()>;

    /// Lists the direct children, to be changed.
    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()>;

    /// A table of the leaves: their paths, dtypes, axes and bytes.
    fn display(&self) -> TreeDisplay<'_> {
        TreeDisplay(self.as_tree())
    }

    // The derive calls these by the field's type, so that a field that is no tree gives one error, there.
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

/// Makes `Box<dyn YourTrait>` a tree, for a trait that has [`Tree`] as a supertrait.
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

    #[diagnostic::on_unimplemented(message = "a `Tree` must be `Clone`", label = "add `#[derive(Clone)]` to `{Self}`")]
    pub trait Node: dyn_clone::DynClone {
        #[doc(hidden)]
        fn as_tree(&self) -> &dyn Tree;
        #[doc(hidden)]
        fn as_tree_mut(&mut self) -> &mut dyn Tree;
        #[doc(hidden)]
        fn node_type(&self) -> &'static str;
        /// Exchanges values with `other`, if it has the same type.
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

/// How a child hangs from its parent.
#[derive(Clone, Copy)]
pub(super) enum Edge<'a> {
    Field(&'static str),
    Index(usize),
    Key(&'a dyn Display),
    Inner,
    Stacked(Axis),
}

/// The library's side of a [`Visitor`].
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

/// The library's side of a [`VisitorMut`].
pub(super) trait SinkMut<'t> {
    fn child(&mut self, edge: Edge<'_>, child: &'t mut dyn Tree) -> Result<()>;
    fn leaf(&mut self, leaf: &'t mut NamedArray) -> Result<()>;
    fn axis(&mut self, axis: &mut Axis) -> Result<()>;
}

/// Receives the children that [`Tree::visit`] lists.
pub struct Visitor<'t, 'v>(pub(super) &'v mut dyn VisitSink<'t>);

/// Receives the children that [`Tree::visit_mut`] lists.
pub struct VisitorMut<'t, 'v>(pub(super) &'v mut dyn SinkMut<'t>);

macro_rules! children {
    ($($mutable:tt)?) => {
        /// A child under a field's name.
        pub fn field(&mut self, name: &'static str, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Field(name), child)
        }

        /// A child under a position.
        pub fn index(&mut self, index: usize, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Index(index), child)
        }

        /// A child under a map's key.
        pub fn key(&mut self, key: &dyn Display, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Key(key), child)
        }

        /// The content of a wrapper, which adds nothing to paths.
        pub fn inner(&mut self, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.child(Edge::Inner, child)
        }

        /// Layers whose leaves are stacked along `axis`.
        pub fn stacked(&mut self, axis: &$($mutable)? Axis, child: &'t $($mutable)? dyn Tree) -> Result<()> {
            self.0.axis(&$($mutable)? *axis)?;
            self.0.child(Edge::Stacked(*axis), child)
        }
    };
}

impl<'t> Visitor<'t, '_> {
    children!();

    /// Which variant of an enum this is. It comes before the variant's fields.
    pub fn variant(&mut self, name: &'static str) -> Result<()> {
        self.0.variant(name)
    }

    /// A field that holds no arrays.
    pub fn static_field<T: Static>(&mut self, name: &'static str, value: &T) -> Result<()> {
        self.0.static_field(name, value)
    }
}

impl<'t> VisitorMut<'t, '_> {
    children!(mut);
}
