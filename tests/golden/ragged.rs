use std::collections::BTreeMap;

use axtree::prelude::*;
use axtree::{Ragged, Tolerance};
use serde_json::Value;

use crate::cases::*;

type Record = BTreeMap<String, NamedArray>;

fn integers(value: &Value, axis: &str) -> Result<NamedArray> {
    let values: Vec<i64> = items(value).iter().map(|x| x.as_i64().unwrap()).collect();
    NamedArray::from_slice(&values, [(axis, values.len())])
}

fn lists(value: &Value) -> Result<Ragged<Record>> {
    let (offsets, fields) = (integers(&value["offsets"], "list")?, arrays(&value["fields"]));
    let stored = match value.get("element_index") {
        Some(index) => {
            let index = Ragged::from_offsets(&offsets, &integers(index, "item")?, "item")?;
            index.look_up(&fields, "item")?.map(|element| Ok(element.values.clone()))?
        }
        None => Ragged::from_offsets(&offsets, &fields, "item")?,
    };
    value.get("list_index").map_or(Ok(stored.clone()), |index| stored.take_lists(&integers(index, "list")?))
}

fn predicate(formula: &str, record: &Record) -> Result<NamedArray> {
    match formula {
        "value > 0" => record["value"].gt(0.0),
        "value > 100" => record["value"].gt(100.0),
        "value < 100" => record["value"].lt(100.0),
        "x > -0.5 and abs(y) < 1" => record["x"].gt(-0.5)? & record["y"].abs()?.lt(1.0),
        "id % 2 == 0" => (&record["id"] % 2)?.eq(0),
        "x > 100" => record["x"].gt(100.0),
        other => panic!("unknown predicate {other}"),
    }
}

fn transform(formula: &str, lists: &Ragged<Record>) -> Result<NamedArray> {
    match formula {
        "a * a" => lists.transform(|[a]| &a["value"] * &a["value"]),
        "a - b" => lists.transform(|[a, b]| &a["value"] - &b["value"]),
        "a * b - c" => lists.transform(|[a, b, c]| &a["value"] * &b["value"] - &c["value"]),
        "a.x * b.y - a.y * b.x" => lists.transform(|[a, b]| (&a["x"] * &b["y"])? - &a["y"] * &b["x"]),
        "a.id + b.id * c.id" => lists.transform(|[a, b, c]| &a["id"] + &b["id"] * &c["id"]),
        other => panic!("unknown formula {other}"),
    }
}

fn assert_lists(actual: &Ragged<Record>, expected: &Value) -> Result<()> {
    let (offsets, content) = actual.to_offsets()?;
    let offsets: Vec<usize> = offsets.to_vec::<i32>()?[..=actual.len()?].iter().map(|&x| x as usize).collect();
    assert_eq!(offsets, items(&expected["offsets"]).iter().map(size).collect::<Vec<_>>());
    let content = tree_map(&content, |field| field.slice("item", ..offsets[offsets.len() - 1]))?;
    assert_matches(&content, &arrays(&expected["fields"]), Tolerance::new(0.0, 0.0));
    Ok(())
}

#[test]
fn operations_give_awkward_results() {
    each("ragged", "cases", |case| {
        let (input, expected) = (lists(&case["input"])?, &case["result"]);
        let per_list = match text(&case["op"]) {
            // Awkward counts in 64 bits, and we in 32.
            "sizes" => input.sizes()?.cast(DType::I64)?,
            "transform" => transform(text(&case["formula"]), &input)?,
            "filter" => return assert_lists(&input.filter(|x| predicate(text(&case["predicate"]), x))?, expected),
            "select" => {
                let mask: Vec<bool> = items(&case["mask"]).iter().map(|flag| flag.as_bool().unwrap()).collect();
                return assert_lists(&input.select(&NamedArray::from_slice(&mask, [("list", mask.len())])?)?, expected);
            }
            other => panic!("unknown operation {other}"),
        };
        assert_matches(&per_list.slice("list", ..input.len()?)?, &array(expected), Tolerance::default());
        Ok(())
    });
}
