//! `Tree` for the leaf types and the standard containers.
//!
//! `Arc` is left out on purpose. Two `Arc`s of one array look like tied weights, but a `tree_map` would silently untie
//! them.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

use super::visit::{Tree, Visitor, VisitorMut};
use crate::axis::Axis;
use crate::error::Result;
use crate::random::Key;
use crate::trace::NamedArray;

/// Implements `visit` and `visit_mut` from one body, in which `borrow!(place)` expands to `&place` or `&mut place`.
macro_rules! tree {
    ([$($generics:tt)*] $ty:ty $(where [$($bounds:tt)*])?, |$this:ident, $visitor:ident| $body:expr) => {
        #[diagnostic::do_not_recommend]
        #[allow(unused_macros, unused_variables)]
        impl<$($generics)*> Tree for $ty $(where $($bounds)*)? {
            fn visit<'t>(&'t self, $visitor: &mut Visitor<'t, '_>) -> Result<()> {
                macro_rules! borrow { ($place:expr) => { &$place } }
                let $this = self;
                $body
            }

            fn visit_mut<'t>(&'t mut self, $visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
                macro_rules! borrow { ($place:expr) => { &mut $place } }
                let $this = self;
                $body
            }
        }
    };
}

tree!([] NamedArray, |this, visitor| visitor.0.leaf(this));
tree!([] Key, |this, visitor| visitor.0.leaf(borrow!(this.0)));
tree!([] Axis, |this, visitor| visitor.0.axis(this));
tree!([](), |this, visitor| Ok(()));
tree!([T: ?Sized + Send + Sync + 'static] PhantomData<T>, |this, visitor| Ok(()));
tree!([T: Tree + Clone] Option<T>, |this, visitor| match this {
    Some(child) => visitor.inner(child),
    None => Ok(()),
});
tree!([T: Tree + Clone] Vec<T>, |this, visitor| {
    IntoIterator::into_iter(this).enumerate().try_for_each(|(index, child)| visitor.index(index, child))
});
tree!([T: Tree + Clone, const N: usize] [T; N], |this, visitor| {
    IntoIterator::into_iter(this).enumerate().try_for_each(|(index, child)| visitor.index(index, child))
});
tree!([K, T: Tree + Clone] BTreeMap<K, T> where [K: Ord + Display + Clone + Send + Sync + 'static], |this, visitor| {
    IntoIterator::into_iter(this).try_for_each(|(key, child)| visitor.key(key, child))
});
tree!(
    [K, T: Tree + Clone, S] HashMap<K, T, S>
    where [K: Ord + Hash + Display + Clone + Send + Sync + 'static, S: BuildHasher + Clone + Send + Sync + 'static],
    |this, visitor| BTreeMap::from_iter(this).into_iter().try_for_each(|(key, child)| visitor.key(key, child))
);

macro_rules! tuples {
    ($(($($index:tt $name:ident)+))*) => {$(
        tree!([$($name: Tree + Clone),+] ($($name,)+), |this, visitor| {
            $(visitor.index($index, borrow!(this.$index))?;)+
            Ok(())
        });
    )*};
}

tuples! {
    (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F)
    (0 A 1 B 2 C 3 D 4 E 5 F 6 G) (0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H)
}

/// The content is visited as a child so that its type is recorded. Two trait objects of different concrete types then
/// have different structures.
#[diagnostic::do_not_recommend]
impl<T: Tree + ?Sized> Tree for Box<T>
where
    Self: Clone,
{
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner((**self).as_tree())
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner((**self).as_tree_mut())
    }
}
