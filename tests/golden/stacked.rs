use std::collections::BTreeMap;

use axtree::Tolerance;
use axtree::prelude::*;
use serde_json::Value;

use crate::cases::*;

#[test]
fn maps_give_haliax_trees() {
    each("stacked", "maps", |case| {
        let trees: Vec<Node> = items(&case["trees"]).iter().map(tree).collect();
        let function = text(&case["function"]);
        let one = |x: &NamedArray| match function {
            "center" => x - x.mean(..),
            "unit_norm" => x / x.norm(),
            "total" => x.sum(..),
            other => panic!("unknown function {other}"),
        };
        let two = |[x, y]: [&NamedArray; 2]| x + y * y.sum(..);
        let (aware, plain) = match &trees[..] {
            [x, y] => (stacked_zip_map([x, y], two)?, tree_zip_map([x, y], two)?),
            _ => (stacked_map(&trees[0], one)?, tree_map(&trees[0], one)?),
        };
        assert_matches(&aware, &tree(&case["scan_aware"]), Tolerance::default());
        assert_matches(&plain, &tree(&case["plain"]), Tolerance::default());
        Ok(())
    });
}

pub type Layer = BTreeMap<String, NamedArray>;

pub fn block(h: &NamedArray, layer: &Layer) -> Result<NamedArray> {
    (h.dot(&layer["weight"], "embed")?.rename("out", "embed")? + &layer["bias"])?.tanh()
}

fn stack(value: &Value) -> Result<Stacked<Layer>> {
    Stacked::new(axis(&value["$stacked"]), arrays(&value["layers"]))
}

#[test]
fn loops_give_haliax_results() {
    each("stacked", "loops", |case| {
        let (stack, init) = (stack(&case["stack"])?, array(&case["init"]));
        assert_matches(&stack.fold(&init, block)?, &array(&case["fold"]), Tolerance::default());
        let scanned = stack.scan(&init, &(), |h, layer, ()| {
            let h = block(h, layer)?;
            Ok((h.clone(), h.sum("embed")?))
        })?;
        assert_matches(&scanned, &(array(&case["scan_carry"]), array(&case["scan_outputs"])), Tolerance::default());
        Ok(())
    });
}
