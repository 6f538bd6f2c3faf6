//! Axis maps that users write.

use axtree::checkpoint::{AxisMap, inspect};
use proptest::prelude::*;
use serde_json::json;

use super::bad_input::{mistyped, seeded, typos};
use super::fixture::{WEIGHTS, counting, gpt2, llama};
use super::{resized, to};

#[test]
fn every_family_has_a_map() {
    for family in "gpt2 bert roberta xlm-roberta distilbert t5 llama mistral qwen2 qwen3 gemma gemma2".split(' ') {
        AxisMap::builtin(family).unwrap();
    }
    assert!(AxisMap::builtin("gpt3").unwrap_err().to_string().contains("gpt2"));
}

#[test]
fn a_map_can_add_to_a_built_in_one() {
    let source = llama().with_tensors(&[counting("second_head", &[16], 0)]);
    let text = "\u{feff}format = 1\r\nextends = \"llama\"\r\n[tensors]\r\nsecond_head = [\"vocab\"]\r\n";
    let source = source.with("map.toml", text);
    let (output, _) = resized(&source, &to("vocab", 17).map(AxisMap::read(source.path().join("map.toml")).unwrap()));
    assert_eq!(output.floats("second_head")[16], 7.5);
}

#[test]
fn with_no_config_sizes_come_from_the_tensors() {
    let (source, map) = (gpt2().without("config.json"), AxisMap::builtin("gpt2").unwrap());
    let output = super::Folder::absent();
    axtree::checkpoint::resize(source.path().join(WEIGHTS), &output, &to("mlp", 3).map(map)).unwrap();
    assert_eq!(output.tensors()["h.1.mlp.c_fc.weight"].shape, [2, 3]);
}

#[test]
fn a_mistake_in_a_map_is_named() {
    let cases = [
        ("tensors = { w = [\"vocb\"] }", "`vocb`, which is not in [axes]"),
        ("tensors = { w = [\"a\", \"a\"] }", "same_as"),
        ("tensors = { w = [\"a *\"] }", "not a valid dimension"),
        ("tensors = { \"h{a}.w\" = [] }", "whole segment"),
        ("tensors = { h.w = [] }", "needs quotes"),
        ("tensors = { w = { axes = [\"a\"], tied = \"v\" } }", "tied to `v`"),
        ("tensors = { w = { axes = [], fill = { a = 0 } } }", "does not have that axis"),
        ("tensors = { w = { axes = [\"a\"], fill = { a = \"ones\" } } }", "is not a fill"),
        ("tensors = { w = { axes = [\"a\"], buffer = \"causal\" } }", "at least 2"),
        ("axes.b = { default = \"a * a * a\" }", "one operation"),
        ("axes.b = { same_as = \"b\" }", "depends on"),
        ("axes.b = { confg = \"b\" }", "confg"),
        ("extends = \"nothing\"", "`nothing`"),
        ("tensors = ", "line 3"),
    ];
    for (line, cause) in cases {
        let error = format!("format = 1\naxes.a = {{}}\n{line}").parse::<AxisMap>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!("".parse::<AxisMap>().unwrap_err().to_string().contains("format = 1"));
}

#[test]
fn a_draft_is_refused_until_its_doubts_are_settled() {
    let source = llama().with_setting("model_type", json!("new")).with_setting("window", json!(16));
    let draft = inspect(&source, None).unwrap().draft_map();
    assert!(draft.contains(r#""model.embed_tokens.weight" = ["?", "embed"] # 16 is vocab or window"#), "{draft}");
    assert!(draft.parse::<AxisMap>().unwrap_err().to_string().contains("`?`"));
    let map = draft.replace("[\"?\"", "[\"vocab\"").parse().unwrap();
    let (output, _) = resized(&source, &to("vocab", 17).axis("layer", super::Change::To(1)).map(map));
    assert_eq!((output.tensors().len(), &output.json("config.json")["window"]), (4, &json!(16)));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_mistyped_map_is_refused_or_names_dimensions_of_the_right_size(typos in typos()) {
        let text = mistyped(include_bytes!("../../../src/axis_map/shipped/gpt2.toml").to_vec(), &typos);
        if let Ok(summary) = String::from_utf8_lossy(&text).parse().and_then(|map| inspect(gpt2(), Some(&map))) {
            for (axes, size) in summary.tensors.iter().flat_map(|tensor| tensor.axes.iter().zip(&tensor.shape)) {
                prop_assert!(size.is_multiple_of(axes.iter().map(|axis| axis.size()).product()));
            }
        }
    }
}
