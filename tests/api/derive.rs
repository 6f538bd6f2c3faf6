//! `#[derive(Tree)]`.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;

use axtree::prelude::*;
use axtree::tree_structure;

use crate::common::*;

fn x() -> NamedArray {
    NamedArray::scalar(1)
}

#[derive(Clone, Tree)]
struct Unit;

#[derive(Clone, Tree)]
struct Pair(NamedArray, #[tree(static)] u8, #[tree(rename = "last")] NamedArray);

#[derive(Clone, Tree)]
enum Choice {
    Nothing,
    Also,
    Tuple(NamedArray, Unit),
    Named {
        r#type: NamedArray,
        #[tree(static)]
        label: String,
    },
}

#[derive(Clone, Tree)]
enum Never {}

#[derive(Clone, Tree)]
struct Generic<T, S, const N: usize>
where
    S: Copy,
{
    items: [T; N],
    #[tree(static)]
    setting: S,
    marker: PhantomData<fn() -> S>,
}

#[derive(Clone, Tree)]
struct Recursive<T> {
    value: T,
    children: Vec<Recursive<T>>,
}

#[test]
fn paths_follow_fields_positions_renames_and_sorted_keys() {
    assert_eq!(paths(&Pair(x(), 3, x())), ["0", "last"]);
    let choices = vec![Choice::Nothing, Choice::Tuple(x(), Unit), Choice::Named { r#type: x(), label: "a".into() }];
    assert_eq!(paths(&choices), ["1.0", "2.type"]);
    assert_eq!(paths(&Generic { items: [x(), x()], setting: 'c', marker: PhantomData }), ["items.0", "items.1"]);
    let leaf = Recursive { value: x(), children: Vec::new() };
    assert_eq!(paths(&Recursive { value: x(), children: vec![leaf] }), ["value", "children.0.value"]);
    assert_eq!(paths(&HashMap::from([(10, x()), (9, x()), (-1, x())])), ["-1", "9", "10"]);
    assert_eq!(paths(&BTreeMap::from([("b", Some(Box::new(x()))), ("a", None)])), ["b"]);
    assert!(paths(&None::<Never>).is_empty());
}

#[test]
fn variants_and_static_fields_are_part_of_the_structure() -> Result<()> {
    assert_ne!(tree_structure(&Choice::Nothing)?, tree_structure(&Choice::Also)?);
    assert_ne!(tree_structure(&Pair(x(), 3, x()))?, tree_structure(&Pair(x(), 4, x()))?);
    let doubled = tree_map(&Pair(x(), 3, x()), |x| x * 2)?;
    assert_eq!((doubled.1, doubled.2.item::<i32>()?), (3, 2));
    Ok(())
}

/// Each holds the other, so the bounds that the derive would write could never be proved.
#[derive(Clone, Tree)]
#[tree(bound = "T: Tree + Clone")]
struct Forest<T> {
    trees: Vec<Branch<T>>,
}

#[derive(Clone, Tree)]
enum Branch<T> {
    Tip(T),
    #[tree(bound = "T: Tree + Clone")]
    Fork(Forest<T>),
    Graft(#[tree(bound = "T: Tree + Clone", rename = "on")] Box<Forest<T>>),
}

#[test]
fn a_bound_on_a_type_a_variant_or_a_field_replaces_those_of_the_derive() {
    let tip = || Forest { trees: vec![Branch::Tip(x())] };
    let forest = Forest { trees: vec![Branch::Fork(tip()), Branch::Graft(Box::new(tip()))] };
    assert_eq!(paths(&forest), ["trees.0.0.trees.0.0", "trees.1.on.trees.0.0"]);
}

mod facade {
    pub use axtree as arrays;
}

#[test]
fn the_crate_can_be_named_by_another_path() {
    #[derive(Clone, facade::arrays::Tree)]
    #[tree(crate = "facade::arrays")]
    struct Layer<T> {
        weight: T,
    }
    assert_eq!(paths(&Layer { weight: x() }), ["weight"]);
}

#[test]
fn generated_code_reaches_the_crate_only_by_the_given_path() {
    mod stand_in {
        pub mod __private {
            pub use axtree::{Result, Visitor, VisitorMut};

            #[allow(dead_code)]
            pub trait Tree {
                const IS_STAND_IN: bool = true;
                fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()>;
                fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()>;
            }
        }
    }
    #[derive(Tree)]
    #[tree(crate = "stand_in")]
    struct Marker;
    // This compiles only if the derive implemented the trait that it found at that path.
    const { assert!(<Marker as stand_in::__private::Tree>::IS_STAND_IN) };
}

mod hygiene {
    //! The derive needs none of these names.
    #![allow(dead_code)]

    struct Result;
    struct Ok;
    trait Tree {}

    #[derive(::core::clone::Clone, ::axtree::Tree)]
    struct Shadowed<T> {
        visitor: T,
    }

    macro_rules! declare {
        ($field:ident: $ty:ty) => {
            #[derive(::core::clone::Clone, ::axtree::Tree)]
            struct FromMacro {
                $field: $ty,
            }
        };
    }
    declare!(weight: ::axtree::NamedArray);
}

#[test]
#[ignore = "slow"]
fn each_misuse_is_a_clear_compile_error() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
