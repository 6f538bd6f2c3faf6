//! The tree functions.

use std::collections::{BTreeMap, HashSet};

use axtree::prelude::*;
use axtree::{
    ErrorKind, Tolerance, assert_close, cast_floats, find_nodes, tree_map_in_place, tree_map_with_path, tree_structure,
};
use proptest::prelude::*;

use crate::common::*;

#[derive(Clone, Debug, Tree)]
pub enum Node {
    Leaf(NamedArray),
    Setting(#[tree(static)] u8),
    Maybe(Option<Box<Node>>),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
}

fn any_tree() -> impl Strategy<Value = Node> {
    let leaf = prop::collection::vec(any::<i32>(), 0..4).prop_map(|data| Node::Leaf(array(&data, [("i", data.len())])));
    prop_oneof![3 => leaf, 1 => any::<u8>().prop_map(Node::Setting)].prop_recursive(4, 40, 5, |node| {
        prop_oneof![
            prop::option::of(node.clone().prop_map(Box::new)).prop_map(Node::Maybe),
            prop::collection::vec(node.clone(), 0..5).prop_map(Node::List),
            prop::collection::btree_map("[a-c]{1,2}", node, 0..5).prop_map(Node::Map),
        ]
    })
}

/// The leaves' values, found without the library's walk.
fn values(node: &Node) -> Vec<Vec<i32>> {
    match node {
        Node::Leaf(x) => vec![x.to_vec().unwrap()],
        Node::Setting(_) => Vec::new(),
        Node::Maybe(child) => child.iter().flat_map(|child| values(child)).collect(),
        Node::List(children) => children.iter().flat_map(values).collect(),
        Node::Map(children) => children.values().flat_map(values).collect(),
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn flatten_and_unflatten_round_trip(tree in any_tree()) {
        let (leaves, structure) = tree_flatten(&tree)?;
        prop_assert_eq!(leaves.iter().map(|x| x.to_vec::<i32>().unwrap()).collect::<Vec<_>>(), values(&tree));
        prop_assert_eq!(structure.leaf_count(), leaves.len());
        let again: Node = tree_unflatten(&structure, leaves)?;
        prop_assert_eq!(format!("{again:?}"), format!("{tree:?}"));
        prop_assert_eq!(values(&again), values(&tree));
    }

    #[test]
    fn structures_are_equal_exactly_when_all_but_the_values_is(a in any_tree(), b in any_tree()) {
        let structures = HashSet::from([tree_structure(&a)?, tree_structure(&tree_map(&a, |x| !x)?)?, tree_structure(&b)?]);
        prop_assert_eq!(structures.len() == 1, format!("{a:?}") == format!("{b:?}"));
        prop_assert!(structures.len() <= 2);
    }

    #[test]
    fn partition_and_combine_round_trip(tree in any_tree(), size in 0..4usize) {
        let (small, large) = partition(&tree, |_, leaf| leaf.size() < size)?;
        prop_assert_eq!(tree_leaves(&small)?.len(), values(&tree).iter().filter(|leaf| leaf.len() < size).count());
        prop_assert_eq!(values(&combine(&large, &small)?), values(&tree));
    }
}

#[test]
fn unflatten_checks_the_type_and_the_number_of_leaves() -> Result<()> {
    let (leaves, structure) = tree_flatten(&Lm::new())?;
    assert_fails(tree_unflatten::<Block>(&structure, leaves.clone()), ErrorKind::Structure, &["Lm", "Block"]);
    assert_fails(tree_unflatten::<Lm>(&structure, leaves[1..].to_vec()), ErrorKind::Structure, &["3 leaves", "2 were"]);
    assert_fails(
        tree_unflatten::<Lm>(&structure, std::iter::repeat(leaves[0].clone())),
        ErrorKind::Structure,
        &["more"],
    );
    Ok(())
}

#[test]
fn a_failing_map_names_the_leaf() {
    let error = tree_map(&Lm::new(), |x| x.sum("embed")).unwrap_err();
    assert!(error.to_string().starts_with("at `blocks.bias`: sum: no axis `embed` in f32[layer=3, out=2]"), "{error}");
    assert_eq!(error.path(), Some("blocks.bias"));
}

#[test]
fn paths_know_the_stacks_that_they_cross() -> Result<()> {
    let mut seen = Vec::new();
    tree_map_with_path(&Lm::new(), |path, x| {
        seen.push(format!("{path} {:?}", path.stack_axes().collect::<Vec<_>>()));
        Ok(x.clone())
    })?;
    assert_eq!(seen, ["embed []", "blocks.weight [layer=3]", "blocks.bias [layer=3]"]);
    Ok(())
}

#[test]
fn a_map_in_place_leaves_clones_alone() -> Result<()> {
    let mut tree = vec![counting(&[("i", 2)])];
    let clone = tree.clone();
    tree_map_in_place(&mut tree, |x| x + 1.0)?;
    assert_eq!((floats(&tree[0]), floats(&clone[0])), (vec![1.0, 2.0], vec![0.0, 1.0]));
    Ok(())
}

#[test]
fn zips_take_many_trees_and_give_many() -> Result<()> {
    let [a, b, c] = [1, 20, 300].map(|value| vec![NamedArray::scalar(value), NamedArray::scalar(-value)]);
    let [sum, first] = tree_zip_map([&a, &b, &c], |[a, b, c]| Ok([(a + b + c)?, a.clone()]))?;
    assert_eq!([sum[0].item::<i32>()?, sum[1].item()?, first[1].item()?], [321, -321, -1]);
    Ok(())
}

#[test]
fn zipped_trees_that_differ_are_an_error_naming_the_path() -> Result<()> {
    let model = Lm::new();
    let zip = |other: Lm, parts: &[&str]| {
        assert_fails(tree_zip_map([&model, &other], |[x, y]| x + y), ErrorKind::Structure, parts)
    };
    zip(Lm { eps: 0.5, ..model.clone() }, &["`eps`", "expected 1e-5, but found 0.5"]);
    zip(Lm { vocab: Axis::new("vocab", 6), ..model.clone() }, &["`vocab`", "expected vocab=5, but found vocab=6"]);
    zip(Lm { head: Some(model.embed.clone()), ..model.clone() }, &["`head`", "expected nothing, but found a value"]);
    zip(
        Lm { embed: model.embed.sum("embed")?, ..model.clone() },
        &["`embed`", "expected f32[vocab=5, embed=2], but found f32[vocab=5]"],
    );
    let map = |key: &'static str| BTreeMap::from([(key, model.embed.clone())]);
    assert_fails(
        tree_zip_map([&map("ab"), &map("a")], |[x, y]| x + y),
        ErrorKind::Structure,
        &["expected an entry `ab`, but found an entry `a`"],
    );
    Ok(())
}

#[test]
fn map_nodes_stops_at_the_outermost_node_and_notices_no_match() -> Result<()> {
    let model = Lm::new();
    let swapped =
        map_nodes::<Block, _>(&model, |_, block| Ok(Block { weight: block.bias.clone(), bias: block.weight.clone() }))?;
    assert!(swapped.blocks.stacked().weight.shares_memory(&model.blocks.stacked().bias));
    let nested = (Node::List(vec![Node::Setting(1)]), Node::Setting(2));
    let found: Vec<String> = find_nodes::<Node>(&nested)?.iter().map(|(path, _)| path.to_string()).collect();
    assert_eq!(found, ["0", "1"]);
    assert_fails(map_nodes::<Key, _>(&model, |_, key| Ok(key.clone())), ErrorKind::Structure, &["no ", "Key"]);
    Ok(())
}

#[test]
fn parts_keep_their_paths_and_cannot_overlap() -> Result<()> {
    let (blocks, rest) = partition(&Lm::new(), |path, _| path.starts_with("blocks"))?;
    assert_eq!(
        (paths(&blocks), paths(&rest)),
        (vec!["blocks.weight".into(), "blocks.bias".into()], vec!["embed".into()])
    );
    assert_fails(combine(&rest, &rest), ErrorKind::Structure, &["`embed`", "both"]);
    assert_fails(tree_zip_map([&blocks, &rest], |[x, y]| x + y), ErrorKind::Structure, &["`embed`", "a hole"]);
    let (weights, _) = partition(&Lm::new(), |path, _| path.ends_with("weight"))?;
    assert_fails(combine(&weights, &rest), ErrorKind::Structure, &["`blocks.bias`", "neither"]);
    Ok(())
}

#[test]
fn a_part_can_be_partitioned_and_combined_again() -> Result<()> {
    let (blocks, _) = partition(&Lm::new(), |path, _| path.starts_with("blocks"))?;
    let (weight, bias) = partition(&blocks, |path, _| path.ends_with("weight"))?;
    assert_close(&combine(&weight, &bias)?, &blocks, Tolerance::EXACT);
    assert_fails(axtree::combine_all([&weight]), ErrorKind::Structure, &["`blocks.bias`", "no part holds"]);
    Ok(())
}

#[test]
fn cast_floats_leaves_the_rest_alone() -> Result<()> {
    let tree = (counting(&[("i", 2)]), array(&[1, 2], [("i", 2)]), Key::new(0));
    let cast = cast_floats(&tree, DType::BF16)?;
    assert_eq!(
        tree_leaves(&cast)?.iter().map(|x| x.dtype()).collect::<Vec<_>>(),
        [DType::BF16, DType::I32, DType::Key]
    );
    assert!(cast.1.shares_memory(&tree.1));
    Ok(())
}

#[test]
fn display_lists_paths_axes_dtypes_and_bytes() -> Result<()> {
    let model = resize_axis(&eval_shape(|| Lm::init(&Key::new(0)))?, "vocab", 1024, Fill::mean())?;
    let expected = "\
embed          f32[vocab=1024, embed=2]      8.0 KiB
blocks.weight  f32[layer=3, embed=2, out=2]     48 B
blocks.bias    f32[layer=3, out=2]              24 B
3 leaves, 2066 elements, 8.1 KiB";
    assert_eq!(model.display().to_string(), expected);
    Ok(())
}

#[test]
#[should_panic(expected = "at `1`: element [a=1, b=0] is 2.0 against 2.5 (1 of 4 differ)")]
fn assert_close_names_the_leaf_and_the_element() {
    let (x, transposed) = (counting(&[("a", 2), ("b", 2)]), array(&[0.0f32, 2.5, 1.0, 3.0], [("b", 2), ("a", 2)]));
    assert_close(&[x.clone(), x.clone()], &[x, transposed], Tolerance::default());
}

#[test]
fn a_tree_splits_into_any_number_of_parts_and_needs_each_once_to_be_whole() -> Result<()> {
    let model = Lm::new();
    let parts = axtree::partition_by(&model, |path, _| ["bias", "weight"].iter().position(|end| path.ends_with(end)))?;
    let held: Vec<_> = parts.values().map(|part| paths(part)).collect();
    assert_eq!(held, [["embed"], ["blocks.bias"], ["blocks.weight"]]);
    let whole = axtree::combine_all(parts.values().rev())?;
    assert!(tree_leaves(&whole)?.iter().zip(tree_leaves(&model)?).all(|(new, old)| new.shares_memory(old)));

    let (rest, bias, weight) = (&parts[&None], &parts[&Some(0)], &parts[&Some(1)]);
    assert_fails(axtree::combine_all([weight]), ErrorKind::Structure, &["`embed`", "no part holds"]);
    assert_fails(axtree::combine_all([rest, bias, weight, bias]), ErrorKind::Structure, &["`blocks.bias`", "several"]);
    assert_fails(axtree::combine_all::<Lm>([]), ErrorKind::InvalidArgument, &["no parts"]);
    Ok(())
}
