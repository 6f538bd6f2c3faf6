//! The files in `tests/data/format2`, which every later version must open.

use axtree::checkpoint::{AxisMap, Change, Resize, ResizeReport, inspect, resize};
use serde_json::json;

use crate::checkpoint::fixture::Folder;
use crate::checkpoint::{keep, refused, to};

const MODEL: &str = "tests/data/format2/model";

fn map() -> AxisMap {
    AxisMap::read("tests/data/format2/map.toml").unwrap()
}

fn resized(request: Resize) -> (Folder, ResizeReport) {
    let output = Folder::absent();
    let report = resize(MODEL, &output, &request.map(map())).unwrap();
    (output, report)
}

#[test]
fn the_axes_have_their_names_and_roles() {
    let summary = inspect(MODEL, Some(&map())).unwrap();
    let axes =
        "vocab=4, position=3, layer=2, head=4, kv_head=2, mlp=4, expert=2, width=2\n  vision.layer=2, vision.embed=3\n";
    assert!(summary.to_string().contains(axes), "{summary}");
    assert!(summary.to_string().contains("experts.{expert}.up"), "{summary}");
    assert_eq!(["width", "vision.layer"].map(|axis| summary.role(axis)), [Some("embed"), Some("layer")]);
    let outline = map().outline().unwrap().to_string();
    assert!(outline.contains("RMSNorm before a branch, epsilon `epsilon`, scale 1 + weight"), "{outline}");
    assert!(outline.ends_with("written by table, output"), "{outline}");
}

#[test]
fn a_new_layer_comes_before_the_trailing_one_and_the_settings_follow() {
    let (output, report) = resized(to("layer", 3).axis("vision.layer", Change::To(3)));
    assert_eq!(
        [0, 1, 2, 3].map(|layer| output.floats(&format!("text.block.{layer}.qkv"))[0]),
        [0.0, 100.0, 100.0, 200.0]
    );
    assert_eq!(output.floats("vision.block.2.weight"), [0.0; 3]);
    let config = output.json("config.json");
    let text = &config["text_config"];
    assert_eq!(
        json!([text["kinds"], text["plain_layers"], text["leading"], text["sharing"], config["feature_layer"]]),
        json!([["near", "far", "far"], [2, 3], 1, 2, -3])
    );
    assert_eq!((&output.json("generation_config.json")["watched"], report.warnings.len()), (&json!([[1, 2]]), 0));
    refused(MODEL, &keep("layer", &[0]).map(map()), &["`watched` refers to [1,2]"]);
    assert!(
        resized(keep("layer", &[1])).1.warnings.iter().any(|warning| warning.contains("scaled by the layer's number"))
    );
}

#[test]
fn the_other_axes_grow() {
    let request = to("vocab", 5).axis("position", Change::To(4)).axis("head", Change::To(6)).axis("mlp", Change::To(6));
    let (output, report) = resized(request.axis("expert", Change::To(3)));
    let config = output.json("config.json");
    let text = &config["text_config"];
    assert_eq!(
        json!([
            config["words"],
            text["words"],
            text["end"],
            text["reach"],
            text["kv_heads"],
            text["ratio"],
            text["rounded"]
        ]),
        json!([5, 5, 3, 3, 3, 3, false])
    );
    assert_eq!(output.floats("text.places")[10..], [5f64.sin() as f32, 5f64.cos() as f32]);
    assert_eq!(output.floats("text.block.0.qkv")[7..], [7.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(
        (output.floats("text.block.1.gate"), output.floats("text.block.0.experts.2.up").len()),
        (vec![100.0, 101.0, 100.0], 12)
    );
    assert_eq!(output.floats("codec.0.weight").len(), 4);
    assert_eq!(
        report.warnings,
        ["resizing `expert` changes the model's outputs: new experts take tokens from the old ones"]
    );
    refused(MODEL, &to("expert", 1).map(map()), &["`experts_per_token`"]);
    refused(MODEL, &to("mlp", 5).map(map()), &["`text_config.ratio` must be mlp / width"]);
}
