//! Config values that speak of layers, and layers of several kinds.

use axtree::checkpoint::Resize;
use serde_json::{Value, json};

use super::{map, origins, stack, stack_map};
use crate::checkpoint::fixture::{Folder, counting};
use crate::checkpoint::{keep, refused, resized, to};

/// The value of `key` after a resize of four layers, by a map that says `rule` of it.
#[track_caller]
fn followed(rule: &str, value: Value, request: Resize) -> Value {
    let map = stack_map(&format!("settings.key = {rule}"));
    resized(&stack(json!({ "depth": 4, "key": value })), &request.map(map)).0.json("config.json")["key"].clone()
}

#[test]
fn items_move_with_their_layers_in_lists_texts_and_tables() {
    let (rule, request) = (r#"{ per = "layer" }"#, || keep("layer", &[3, 1, 1]));
    assert_eq!(followed(rule, json!([0, 10, 20, 30]), request()), json!([30, 10, 10]));
    assert_eq!(followed(rule, json!("M*-E"), request()), "E**");
    assert_eq!(followed(rule, json!({ "01": "a", "02": "b" }), request()), json!({ "01": "a", "02": "a" }));
    assert_eq!(followed(rule, json!(7), request()), 7);
}

#[test]
fn an_absent_list_is_written_only_if_its_formula_no_longer_holds() {
    let rule = r#"{ per = "layer", default = "i % 2" }"#;
    assert_eq!(followed(rule, Value::Null, keep("layer", &[2, 3])), Value::Null);
    assert_eq!(followed(rule, json!([]), keep("layer", &[1, 2])), json!([1, 0]));
}

#[test]
fn numbers_of_layers_are_renumbered() {
    let members = r#"{ indexes = "layer" }"#;
    assert_eq!(followed(members, json!([0, 3]), keep("layer", &[3, 1, 0])), json!([0, 2]));
    assert_eq!(followed(members, json!([0, 3]), to("layer", 5)), json!([0, 3, 4]));
    assert_eq!(followed(members, json!([0, 1, 2, 3]), keep("layer", &[1, 3])), json!([0, 1]));
    let pointers = r#"{ indexes = "layer", inherited = false }"#;
    assert_eq!(followed(pointers, json!([3, -2]), to("layer", 5)), json!([3, -3]));
    assert_eq!(followed(pointers, json!(2), keep("layer", &[2, 3])), 0);
    let by_default = r#"{ indexes = "layer", default = "i % 2 == 1" }"#;
    assert_eq!(followed(by_default, Value::Null, keep("layer", &[1, 2])), json!([0]));
    assert_eq!(followed(by_default, Value::Null, to("layer", 2)), Value::Null);

    let (source, map) = (stack(json!({ "depth": 4, "key": [1, 3] })), stack_map(&format!("settings.key = {pointers}")));
    assert!(resized(&source, &to("layer", 3).map(map.clone())).1.warnings[1].contains("`key` no longer lists 3"));
    refused(source.with_setting("key", json!(3)), &to("layer", 3).map(map), &["`key` refers to 3 of `layer`"]);
}

#[test]
fn a_count_of_layers_at_one_end_follows_or_refuses() {
    let (first, last) = (r#"{ first = "layer" }"#, r#"{ last = "layer" }"#);
    assert_eq!(followed(first, json!(2), keep("layer", &[0, 2, 3])), 1);
    assert_eq!(followed(first, json!(4), to("layer", 6)), 6);
    assert_eq!(followed(first, json!(28), to("layer", 6)), 28);
    assert_eq!(followed(last, json!(2), keep("layer", &[0, 1, 3])), 1);
    assert_eq!(followed(last, json!(0), to("layer", 6)), 0);
    let request = keep("layer", &[2, 0]).map(stack_map(&format!("settings.key = {first}")));
    refused(stack(json!({ "depth": 4, "key": 2 })), &request, &["`key` says that the first 2", "not all come first"]);
}

#[test]
fn a_hidden_state_keeps_its_place() {
    let rule = r#"{ hidden_state = "layer" }"#;
    assert_eq!(followed(rule, json!([-2, -1, 0, 2, 4]), to("layer", 6)), json!([-4, -1, 0, 2, 6]));
    assert_eq!(followed(rule, json!(3), keep("layer", &[0, 2, 3])), 2);
}

#[test]
fn a_new_layer_is_modelled_on_one_of_the_kind_that_its_place_has() {
    let map = stack_map(
        r#"invariants.kind = { per = "layer", value = "(i + 1) % step == 0", refuse = "`step` sets the kinds" }"#,
    );
    let source = stack(json!({ "depth": 3, "step": 3 }));
    assert_eq!(origins(&resized(&source, &to("layer", 6).map(map.clone())).0), [0, 1, 2, 1, 1, 2]);
    assert_eq!(origins(&resized(&source, &keep("layer", &[1, 0, 2]).map(map.clone())).0), [1, 0, 2]);
    refused(&source, &keep("layer", &[1, 2]).map(map.clone()), &["`step` sets the kinds", "2 at 1"]);
    refused(source.with_setting("step", json!(4)), &to("layer", 4).map(map), &["a new one at 3"]);
}

#[test]
fn one_stack_never_cuts_the_list_of_another() {
    let map = map(r#"[axes]
        layer = { config = "encoder_layers" }
        decoder_layer = { config = "decoder_layers", role = "layer" }
        [tensors]
        "encoder.{layer}.w" = ["1"]
        "decoder.{decoder_layer}.w" = ["1"]"#);
    let config = json!({ "encoder_layers": 2, "decoder_layers": 2, "layer_types": ["a", "b"], "decoder_layer_types": ["c", "d"] });
    let source = Folder::new(
        config,
        &["encoder.0.w", "encoder.1.w", "decoder.0.w", "decoder.1.w"].map(|name| counting(name, &[1], 0)),
    );
    for (axis, expected) in [("layer", json!([["b"], ["c", "d"]])), ("decoder_layer", json!([["a", "b"], ["d"]]))] {
        let config = resized(&source, &keep(axis, &[1]).map(map.clone())).0.json("config.json");
        assert_eq!(json!([config["layer_types"], config["decoder_layer_types"]]), expected);
    }
}
