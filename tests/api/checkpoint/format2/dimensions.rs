//! Dimensions that are sums, and fills that go by a formula.

use axtree::checkpoint::{Change, FillRule, inspect};
use serde_json::json;

use super::map;
use crate::checkpoint::fixture::{Folder, counting};
use crate::checkpoint::{keep, refused, resized, to};

const HEADS: &str = r#"
[axes]
head = { config = "heads", groups = "kv_head", fill = -1 }
kv_head = { config = "kv_heads", fill = -2 }
[tensors]
"#;

fn heads(shape: &[usize]) -> Folder {
    Folder::new(json!({ "heads": 4, "kv_heads": 2 }), &[counting("w", shape, 0)])
}

#[test]
fn each_term_of_a_sum_changes_by_itself() {
    let map = map(&format!(r#"{HEADS}w = ["2", "head + 2 * kv_head"]"#));
    let (grown, _) = resized(&heads(&[2, 8]), &to("head", 6).map(map.clone()));
    let row = [0.0, 1.0, 2.0, 3.0, -1.0, -1.0, 4.0, 5.0, -2.0, 6.0, 7.0, -2.0];
    let next_row = row.map(|value| if value < 0.0 { value } else { value + 8.0 });
    assert_eq!(grown.floats("w"), [row, next_row].concat());
    let (pruned, _) = resized(&heads(&[2, 8]), &keep("head", &[2, 3]).map(map.clone()));
    assert_eq!(pruned.floats("w"), [2.0, 3.0, 5.0, 7.0, 10.0, 11.0, 13.0, 15.0]);
    assert!(inspect(&pruned, Some(&map)).unwrap().to_string().contains("f32[2, head + 2*kv_head=4]"));
    refused(heads(&[2, 9]), &to("head", 6).map(map), &["with 9 where head=4 (from `heads`) + 2 times kv_head=2"]);
}

#[test]
fn heads_that_are_stored_group_by_group_change_in_groups_or_within_them() {
    let map = map(&format!(r#"{HEADS}w = ["kv_head * (head / kv_head + 1) * _"]"#));
    let entries = |request: axtree::checkpoint::Resize| -> Vec<f32> {
        resized(&heads(&[12]), &request.map(map.clone())).0.floats("w").into_iter().step_by(2).collect()
    };
    assert_eq!(entries(to("head", 6)), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, -2.0, -2.0, -2.0]);
    assert_eq!(entries(keep("head", &[1, 3])), [2.0, 4.0, 8.0, 10.0]);
    assert_eq!(entries(keep("head", &[2, 3])), [6.0, 8.0, 10.0]);
}

#[test]
fn heads_grow_within_their_groups_if_the_number_of_those_is_fixed() {
    let map = map(&format!(r#"{}w = ["head + kv_head"]"#, HEADS.replace("fill = -2", "fixed = \"it is in the code\"")));
    let (output, _) = resized(&heads(&[6]), &to("head", 6).map(map.clone()));
    assert_eq!(output.floats("w"), [0.0, 1.0, -1.0, 2.0, 3.0, -1.0, 4.0, 5.0]);
    refused(heads(&[6]), &keep("head", &[2, 3]).map(map), &["also have to change `kv_head`", "it is in the code"]);
}

#[test]
fn the_terms_of_a_sum_have_their_own_means_and_noise() {
    let map = map(r#"axes.mlp = {}
        tensors = { w = ["2", "mlp + 1 + mlp"] }"#);
    let source = Folder::new(json!({}), &[counting("w", &[2, 5], 0)]);
    let (output, _) = resized(&source, &to("mlp", 3).map(map.clone()));
    assert_eq!(output.floats("w"), [0.0, 1.0, 0.5, 2.0, 3.0, 4.0, 3.5, 5.0, 6.0, 5.5, 7.0, 8.0, 9.0, 8.5]);
    let noisy = resized(&source, &to("mlp", 3).fill(FillRule::Normal).map(map)).0.floats("w");
    let mut noise = [(2, 0.5), (6, 3.5), (9, 5.5), (13, 8.5)].map(|(at, mean)| noisy[at] - mean);
    noise.sort_by(f32::total_cmp);
    assert!(noise.windows(2).all(|pair| pair[1] - pair[0] > 1e-4), "{noise:?}");
}

#[test]
fn a_fixed_table_of_positions_goes_on_by_its_formula() {
    // Row 3 of tables that are 4 wide. The angles are 3 and 3 / 100, or with the base itself 3 / 10000.
    let [fast, slow, slowest] = [3f64, 0.03, 0.0003];
    let layouts = [
        ("sinusoid", [fast.sin(), fast.cos(), slow.sin(), slow.cos()]),
        ("sinusoid_halves", [fast.sin(), slow.sin(), fast.cos(), slow.cos()]),
        ("sinusoid_inclusive", [fast.sin(), slowest.sin(), fast.cos(), slowest.cos()]),
    ];
    let source = Folder::new(json!({}), &[counting("w", &[2, 4], 0)]);
    for (fill, expected) in layouts {
        let map = map(&format!("axes.position.fill = \"{fill}\"\ntensors.w = [\"position\", \"4\"]"));
        let rows = resized(&source, &to("position", 4).map(map)).0.floats("w");
        assert_eq!(rows[..8], source.floats("w"));
        assert!(
            rows[12..].iter().zip(expected).all(|(found, expected)| (f64::from(*found) - expected).abs() < 1e-7),
            "{rows:?}"
        );
    }
}

#[test]
fn a_size_that_is_listed_for_each_layer_is_one_size_if_all_are_equal() {
    let map = map(r#"axes = { layer = { config = "depth", fill = "last" }, mlp = { config = "inner", fill = 0 } }
        tensors = { "h.{layer}.w" = ["mlp"] }"#);
    let model = |inner: [usize; 2]| {
        Folder::new(
            json!({ "depth": 2, "inner": inner }),
            &[0, 1].map(|layer| counting(&format!("h.{layer}.w"), &[inner[layer]], 0)),
        )
    };
    let (output, _) = resized(&model([3, 3]), &to("mlp", 4).axis("layer", Change::To(3)).map(map.clone()));
    assert_eq!(output.json("config.json")["inner"], json!([4, 4, 4]));
    refused(model([3, 5]), &to("mlp", 6).map(map.clone()), &["`inner` lists different ones"]);
    assert_eq!(
        resized(&model([3, 5]), &keep("layer", &[1, 0, 1]).map(map)).0.json("config.json")["inner"],
        json!([5, 3, 5])
    );
}
