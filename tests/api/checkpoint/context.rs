//! Rope scaling, other sizes of image, and labels by name.

use axtree::checkpoint::{Change, FillRule, Resize, Rope, Severity};
use serde_json::{Value, json};

use super::fixture::{Folder, WEIGHTS, counting, gpt2, llama, raw};
use super::{keep, refused, resized, to};

/// The config of a Llama of 32 positions and heads of 4, with these `settings`, after scaling to 128 positions.
fn scaled(settings: Value, rope: Rope) -> Value {
    let mut config =
        json!({ "model_type": "llama", "max_position_embeddings": 32, "hidden_size": 8, "num_attention_heads": 2 });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let source = Folder::new(config, &[counting("model.norm.weight", &[8], 0)]);
    resized(&source, &to("position", 128).rope(rope)).0.json("config.json")
}

#[test]
fn rope_scaling_is_written_in_the_form_that_the_config_has() {
    let newest = scaled(json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 100.0 } }), Rope::Yarn);
    assert_eq!(
        newest["rope_parameters"],
        json!({ "rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32 })
    );
    assert_eq!(newest.get("rope_scaling"), None);
    for (version, key) in [("4.43.0.dev0", "rope_type"), ("4.9.1", "type")] {
        let config = scaled(json!({ "rope_scaling": null, "transformers_version": version }), Rope::Linear);
        assert_eq!(config["rope_scaling"], json!({ key: "linear", "factor": 4.0 }));
    }
}

#[test]
fn a_larger_base_slows_the_slowest_frequency_by_the_factor() {
    // With 4 rotated dimensions, that frequency is the inverse root of the base.
    assert_eq!(scaled(json!({ "rope_theta": 100 }), Rope::Theta)["rope_theta"], 1600.0);
    assert_eq!(scaled(json!({}), Rope::Theta)["rope_theta"], 160_000.0);
    let llama3 =
        scaled(json!({ "rope_theta": 100, "rope_scaling": { "rope_type": "llama3", "factor": 8.0 } }), Rope::Theta);
    assert_eq!(
        llama3["rope_scaling"],
        json!({ "rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32 })
    );
}

#[test]
fn earlier_scaling_of_the_same_kind_goes_on() {
    let yarn =
        json!({ "rope_scaling": { "type": "yarn", "factor": 2, "original_max_position_embeddings": 16, "mscale": 1 } });
    assert_eq!(
        scaled(yarn, Rope::Yarn)["rope_scaling"],
        json!({ "type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "mscale": 1 })
    );
    let linear = json!({ "rope_scaling": { "rope_type": "linear", "factor": 8 } });
    assert_eq!(scaled(linear, Rope::Linear)["rope_scaling"]["factor"], 32.0);
}

#[test]
fn rope_scaling_is_refused_where_it_would_do_nothing_or_undo_another() {
    let yarn = to("position", 64).rope(Rope::Yarn);
    refused(gpt2(), &yarn, &["table of positions", "`interpolate`"]);
    refused(llama(), &to("position", 16).rope(Rope::Yarn), &["`position` larger"]);
    refused(llama(), &to("vocab", 17).rope(Rope::Theta), &["`position` larger"]);
    refused(llama().path().join(WEIGHTS), &yarn, &["folder"]);
    refused(llama().with_setting("rope_scaling", json!({ "rope_type": "llama3" })), &yarn, &["`llama3`", "`theta`"]);
    refused(
        llama().with_setting("model_type", json!("phi3")).with_setting("rope_theta", json!(1e4)),
        &yarn,
        &["`longrope`"],
    );
}

#[test]
fn growth_says_what_the_new_positions_are_worth() {
    let note = |source: Folder, request: Resize| resized(&source, &request).1.notes.concat();
    assert!(note(gpt2(), to("position", 9)).contains("from 3 on are untrained"));
    assert!(note(gpt2(), to("position", 9)).contains("`interpolate`"));
    assert!(note(llama(), to("position", 64)).contains("`yarn`"));
    assert_eq!(note(gpt2(), to("position", 9).fill(FillRule::Interpolate)), "");
    let severity = |rope| resized(&llama(), &to("position", 128).rope(rope)).1.impacts[0].severity;
    assert_eq!([Rope::Yarn, Rope::Linear].map(severity), [Severity::Small, Severity::Large]);
}

/// A ViT for images of 4 pixels, whose table has 9 for the class and then the grid `[[0, 256], [0, 256]]`.
fn vit() -> Folder {
    let table = [9.0f32, 0.0, 256.0, 0.0, 256.0].into_iter().flat_map(f32::to_le_bytes).collect();
    let tensors = [
        raw("embeddings.position_embeddings", "F32", &[1, 5, 1], table),
        counting("embeddings.patch_embeddings.projection.weight", &[1, 3, 2, 2], 0),
    ];
    Folder::new(json!({ "model_type": "vit", "image_size": 4, "hidden_size": 1, "num_attention_heads": 1 }), &tensors)
}

#[test]
fn the_grid_of_an_image_is_resampled_by_cubic_convolution() {
    let processor = json!({ "size": { "shortest_edge": 6 }, "crop_size": { "height": 4, "width": 4 } });
    let (output, report) = resized(&vit().with("preprocessor_config.json", processor.to_string()), &to("image", 8));
    // With a = -3/4, the kernel is 225, 67, -27 and -9 in 256 at the distances 1/4, 3/4, 5/4 and 7/4.
    let row = [-27.0, 67.0 - 9.0, 225.0 - 27.0, 225.0 + 67.0 - 9.0];
    assert_eq!(output.floats("embeddings.position_embeddings"), [&[9.0], &row.repeat(4)[..]].concat());
    assert_eq!(output.json("config.json")["image_size"], 8);
    assert_eq!(
        output.json("preprocessor_config.json"),
        json!({ "size": { "shortest_edge": 12 }, "crop_size": { "height": 8, "width": 8 } })
    );
    assert_eq!((report.axes[0].old, report.axes[0].new), (4, 8));
    assert_eq!(report.changed, ["embeddings.position_embeddings"]);
}

#[test]
fn an_image_that_the_model_cannot_take_is_refused() {
    refused(vit(), &to("image", 1), &["pixels", "patches of 2"]);
    refused(vit(), &to("image", usize::MAX), &["1024 patches"]);
    refused(vit(), &keep("image", &[0]), &["give it a size"]);
    refused(vit().with_setting("image_size", json!(6)), &to("image", 8), &["`image_size`", "2 patches"]);
    refused(vit().with_setting("model_type", json!("swin")), &to("image", 8), &["`swin`", "`dinov2`"]);
    refused(llama(), &to("image", 8), &["no axis `image`", "`llama`"]);
}

#[test]
fn a_saved_tree_keeps_axes_that_are_named_as_those_of_images_and_adapters() -> axtree::Result<()> {
    for (file, axis) in [(WEIGHTS, "image"), ("adapter_model.safetensors", "rank")] {
        let source = Folder::absent().with("config.json", "{}");
        axtree::checkpoint::save(
            &axtree::NamedArray::from_slice(&[1.0f32, 3.0], [(axis, 2)])?,
            source.path().join(file),
        )?;
        let (output, _) = resized(&source, &to(axis, 3));
        assert_eq!(output.tensors().values().next().unwrap().floats(), [1.0, 3.0, 2.0]);
    }
    Ok(())
}

fn classifier() -> Folder {
    let names = json!({ "0": "O", "1": "crane", "2": "LOC", "3": "crane" });
    llama().with_setting("id2label", names).with_tensors(&[counting("score.bias", &[4], 10)])
}

#[test]
fn labels_are_kept_and_added_by_name() {
    let (output, _) = resized(&classifier(), &Resize::new().keep_labels(["LOC", "O"]).add_labels(["DATE"]));
    assert_eq!(output.floats("score.bias"), [12.0, 10.0, 11.0]);
    assert_eq!(output.json("config.json")["id2label"], json!({ "0": "LOC", "1": "O", "2": "DATE" }));
    assert_eq!(output.json("config.json")["label2id"], json!({ "LOC": 0, "O": 1, "DATE": 2 }));
    let (output, _) = resized(&classifier(), &keep("label", &[3]).add_labels(["O"]));
    assert_eq!(output.json("config.json")["id2label"], json!({ "0": "crane", "1": "O" }));
}

#[test]
fn a_label_that_is_unknown_or_not_unique_is_refused() {
    for (request, cause) in [
        (Resize::new().keep_labels(["loc"]), "no label `loc`; the model has `LOC`, `O`"),
        (Resize::new().keep_labels(["crane"]), "labels 1, 3 are all named `crane`"),
        (Resize::new().keep_labels(["O", "O"]), "`O` is kept twice"),
        (Resize::new().keep_labels([""; 0]), "at least one"),
        (Resize::new().add_labels(["LOC"]), "label `LOC`: the model has it already"),
        (Resize::new().add_labels(["A", "A"]), "`A` is added twice"),
        (Resize::new().add_labels([""]), "empty name"),
        (Resize::new().add_labels(["A"]).axis("label", Change::Grow(2)), "a size too"),
    ] {
        refused(classifier(), &request, &[cause]);
    }
    refused(llama(), &Resize::new().add_labels(["A"]), &["no axis `label`"]);
}
