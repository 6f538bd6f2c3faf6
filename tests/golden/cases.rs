//! Reading the golden files. Their README has the encoding.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use axtree::prelude::*;
use axtree::{Tolerance, assert_close, tree_leaves_with_paths};
use serde_json::Value;

pub fn file(name: &str) -> Value {
    // Relative to the package's root, where cargo runs tests, so that the binary can be carried elsewhere.
    let path = format!("tests/data/golden/{name}.json");
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// Runs every case of a list, and fails with the names of those that fail.
pub fn each(name: &str, list: &str, check: impl Fn(&Value) -> Result<()>) {
    let file = file(name);
    let cases = items(&file[list]);
    assert!(!cases.is_empty());
    let fails = |case: &&Value| catch_unwind(AssertUnwindSafe(|| check(case).unwrap())).is_err();
    let failed: Vec<&str> = cases.iter().filter(fails).map(|case| text(&case["name"])).collect();
    assert!(failed.is_empty(), "{} of {} cases failed: {failed:?}", failed.len(), cases.len());
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn size(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

pub fn float(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| text(value).parse().unwrap())
}

pub fn axis(pair: &Value) -> Axis {
    Axis::new(text(&pair[0]), size(&pair[1]))
}

pub fn seed(words: &Value) -> u64 {
    words[0].as_u64().unwrap() << 32 | words[1].as_u64().unwrap()
}

pub fn array(value: &Value) -> NamedArray {
    fn build<T: axtree::Element>(value: &Value, read: impl Fn(&Value) -> T) -> NamedArray {
        let axes: Vec<Axis> = items(&value["axes"]).iter().map(axis).collect();
        NamedArray::from_slice(&items(&value["data"]).iter().map(read).collect::<Vec<_>>(), axes).unwrap()
    }
    match text(&value["dtype"]) {
        "f32" => build(value, |x| float(x) as f32),
        "i32" => build(value, |x| x.as_i64().unwrap() as i32),
        "i64" => build(value, |x| x.as_i64().unwrap()),
        "u32" => build(value, |x| x.as_u64().unwrap() as u32),
        "bool" => build(value, |x| x.as_bool().unwrap()),
        other => panic!("unknown dtype {other}"),
    }
}

/// Any tree that a golden file can hold.
#[derive(Clone, Debug, Tree)]
pub enum Node {
    Leaf(#[tree(rename = "value")] NamedArray),
    Map(#[tree(rename = "at")] BTreeMap<String, Node>),
    Stack(#[tree(rename = "layers")] Stacked<Box<Node>>),
}

pub fn tree(value: &Value) -> Node {
    if value.get("dtype").is_some() {
        Node::Leaf(array(value))
    } else if let Some(stack) = value.get("$stacked") {
        Node::Stack(Stacked::new(axis(stack), Box::new(tree(&value["layers"]))).unwrap())
    } else {
        Node::Map(value.as_object().unwrap().iter().map(|(key, child)| (key.clone(), tree(child))).collect())
    }
}

/// The arrays of an object, by name.
pub fn arrays(value: &Value) -> BTreeMap<String, NamedArray> {
    value.as_object().unwrap().iter().map(|(key, child)| (key.clone(), array(child))).collect()
}

/// The bound that the README gives for a case's computed floats.
pub fn tolerance(case: &Value) -> Tolerance {
    if text(&case["name"]).contains("big_offset") { Tolerance::new(5e-3, 0.0) } else { Tolerance::default() }
}

/// Asserts close values, and the peer's order of axes.
#[track_caller]
pub fn assert_matches<T: Tree>(actual: &T, expected: &T, tolerance: Tolerance) {
    assert_close(actual, expected, tolerance);
    for ((path, actual), expected) in tree_leaves_with_paths(actual).unwrap().iter().zip(tree_leaves(expected).unwrap())
    {
        assert_eq!(actual.axes(), expected.axes(), "the order of the axes of {path:?}");
    }
}
