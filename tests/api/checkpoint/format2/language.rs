//! Formulas, merging, and mistakes in maps.

use axtree::__private::Growth;
use axtree::checkpoint::{AxisMap, inspect, resize};
use proptest::prelude::*;
use serde_json::json;

use super::{map, stack, stack_map};
use crate::checkpoint::bad_input::{mistyped, seeded, typos};
use crate::checkpoint::fixture::{Folder, llama};
use crate::checkpoint::{refused, resized, to};

#[test]
fn formulas_have_the_values_that_python_gives_them() {
    let cases = [
        ("1 + 2 * 3 - -1", json!(8)),
        ("[7 // 2, -7 // 2, -7 % 3, 8 / 2, 1.5 * 3]", json!([3, -4, 2, 4, 4.5])),
        ("[layer, depth, inner.size, absent, usual]", json!([2, 2, 3, null, "x"])),
        ("[absent or 4, 0 and absent[9], not [], 1 if '' else 2 if 0 else 3]", json!([4, 0, true, 3])),
        ("[2 in some, 3 not in some, 1 in absent, 'b' in 'abc', not 1 == 2]", json!([true, true, false, true, true])),
        ("[some[0], some[-1], 'abc'[1], len(some), min(2, 1), max(2, 1)]", json!([1, 2, "b", 2, 1, 2])),
        ("[1 < 2, 2 <= 2, 1 > 2, 1 >= 2, 2 != 2.0, `if`]", json!([true, true, false, false, false, 9])),
    ];
    let source = stack(json!({ "depth": 1, "inner": { "size": 3 }, "some": [1, 2], "if": 9 }));
    let setting = |formula: &str| {
        stack_map(&format!("defaults.usual = \"x\"\nsettings.found = {{ set = \"{formula}\", with = \"layer\" }}"))
    };
    for (formula, expected) in cases {
        assert_eq!(
            resized(&source, &to("layer", 2).map(setting(formula))).0.json("config.json")["found"],
            expected,
            "{formula}"
        );
    }
    for formula in ["7 / 2", "1 // 0", "absent + 1", "some[2]"] {
        refused(&source, &to("layer", 2).map(setting(formula)), &["`found` must be", formula]);
    }
}

#[test]
fn an_extension_changes_single_fields_and_removes_entries() {
    let without_rule = map("extends = \"llama\"\naxes.embed.multiple_of = false");
    assert_eq!(resized(&llama(), &to("head", 8).map(without_rule)).0.json("config.json")["num_attention_heads"], 8);
    let without_tensor = map("extends = \"llama\"\ntensors.\"layers.{layer}.mlp.up_proj.{weight,bias}\" = false");
    refused(llama(), &to("layer", 1).map(without_tensor), &["does not describe `model.layers.0.mlp.up_proj.weight`"]);
}

#[test]
fn a_variant_holds_by_the_config_or_by_its_defaults() {
    let map = stack_map(
        "defaults.pre_norm = false\n[[variants]]\nwhen = \"not pre_norm\"\naxes.layer.fixed = \"it is post-norm\"",
    );
    resized(&stack(json!({ "depth": 1, "pre_norm": true })), &to("layer", 2).map(map.clone()));
    refused(stack(json!({ "depth": 1 })), &to("layer", 2).map(map), &["it is post-norm"]);
}

#[test]
fn growth_that_a_map_does_not_vouch_for_is_warned_of() {
    let map = map("axes.position = { config = \"depth\", config_only = true }");
    assert_eq!(map.outline().unwrap().axes[0].growth, Growth::ChangesOutputs);
    assert!(
        resized(&stack(json!({ "depth": 0 })).with_setting("depth", json!(4)), &to("position", 8).map(map)).1.warnings
            [0]
        .contains("changes")
    );
}

#[test]
fn a_mistake_in_a_map_is_named() {
    let cases = [
        ("tensors.w = [\"a - 1\"]", "not a valid dimension"),
        ("tensors.w = [\"_ * _\"]", "more than one `_`"),
        ("tensors.w = [\"a + 1\", \"a\"]", "`a` twice"),
        ("tensors.w = [\"a / a\"]", "declares as its `groups`"),
        ("tensors.w = { axes = [], writes = \"a\" }", "writes `a`"),
        ("tensors.w = { axes = [], cases = [{ axes = [] }] }", "needs a `when`"),
        ("axes.b.default = \"a +\"", "`a +` is not a valid formula"),
        ("axes.b.default = \"floor(a)\"", "cannot call `floor` like this; the functions are"),
        ("axes.b.role = \"depth\"", "depth"),
        ("settings.k = { per = \"b\" }", "`b`, which is not in [axes]"),
        ("settings.k = { per = \"a\", first = \"a\" }", "exactly one"),
        ("settings.k = { set = 1 }", "must be used together"),
        ("settings.k = { per = \"a\", file = \"../x.json\" }", "outside"),
        ("invariants.k = { value = \"a\" }", "`refuse` or `warn`"),
        ("norms.n = { kind = \"batch\", epsilon = 1 }", "batch"),
        ("variants = [{ axes.a.fixed = \"\" }]", "variant 1 has no `when`"),
        ("variants = [{ when = \"false\", axes.a.fixd = \"\" }]", "fixd"),
        ("components.c = { model_type = \"nothing\" }", "component `c`: no axis map is built in for `nothing`"),
        ("components.c = { undr = \"x\" }", "undr"),
    ];
    for (line, cause) in cases {
        let error = format!("format = 2\naxes.a = {{}}\n{line}").parse::<AxisMap>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let deep = format!("format = 2\naxes.a.default = \"{}1\"", "(".repeat(100_000));
    assert!(deep.parse::<AxisMap>().unwrap_err().to_string().contains("more than 256 tokens"));
    assert!("format = 1\nsettings = {}".parse::<AxisMap>().unwrap_err().to_string().contains("write `format = 2`"));
}

#[test]
fn every_built_in_map_is_sound_and_can_resize_something() {
    let types = AxisMap::model_types().unwrap();
    assert!(types.iter().any(|name| name == "llama") && !types.iter().any(|name| name.starts_with('_')));
    for name in types {
        assert!(!AxisMap::builtin(&name).unwrap().outline().unwrap().axes.is_empty(), "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_mistyped_map_is_refused_or_gives_an_output_that_it_describes(typos in typos()) {
        let text = mistyped(include_bytes!("../../../data/format2/map.toml").to_vec(), &typos);
        if let Ok(map) = String::from_utf8_lossy(&text).parse::<AxisMap>() {
            let (source, output) = ("tests/data/format2/model", Folder::absent());
            if resize(source, &output, &to("vision.layer", 1).map(map.clone())).is_ok() {
                prop_assert!(inspect(&output, Some(&map)).is_ok());
            }
        }
    }
}
