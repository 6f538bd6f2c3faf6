//! Values in real configs that a resize must not leave stale, by the built-in maps.

use axtree::checkpoint::{AxisMap, Change, Resize};
use serde_json::{Value, json};

use super::fixture::{Folder, counting, gpt2, llama};
use super::{keep, resized, to};

/// A Llama-like stack of `layers` norms.
fn stack(model_type: &str, layers: usize, mut config: Value) -> Folder {
    (config["model_type"], config["num_hidden_layers"], config["hidden_size"]) =
        (model_type.into(), layers.into(), 2.into());
    let norm = |layer| counting(&format!("model.layers.{layer}.input_layernorm.weight"), &[2], layer);
    Folder::new(config, &(0..layers).map(norm).collect::<Vec<_>>())
}

/// Whether each layer slides, as transformers reads a config, given what it makes of one with no list.
fn sliding(output: &Folder, implied: impl Fn(&Value, u64) -> bool) -> Vec<bool> {
    let config = output.json("config.json");
    let slides = |layer: u64| {
        config["layer_types"][layer as usize]
            .as_str()
            .map_or_else(|| implied(&config, layer), |kind| kind == "sliding_attention")
    };
    (0..config["num_hidden_layers"].as_u64().unwrap()).map(slides).collect()
}

#[test]
fn each_layer_of_qwen2_keeps_its_window() {
    let source = stack("qwen2", 4, json!({ "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 2 }));
    let implied = |config: &Value, layer| layer >= config["max_window_layers"].as_u64().unwrap();
    assert_eq!(sliding(&resized(&source, &keep("layer", &[0, 2, 3])).0, implied), [false, true, true]);
    assert_eq!(sliding(&resized(&source, &keep("layer", &[3, 0, 2])).0, implied), [true, false, true]);
}

#[test]
fn layers_keep_the_kinds_of_the_configs_own_pattern() {
    let source = stack("gemma3_text", 7, json!({ "sliding_window_pattern": 6 }));
    let extension: AxisMap = "format = 1\nextends = \"gemma2\"".parse().unwrap();
    for request in [to("layer", 8), to("layer", 8).map(extension)] {
        let kinds = sliding(&resized(&source, &request).0, |_, layer| (layer + 1) % 6 != 0);
        assert_eq!(kinds, [true, true, true, true, true, false, true, true]);
    }
}

#[test]
fn moving_layers_whose_attention_is_scaled_by_their_number_is_warned_of() {
    let names_key = |source: &Folder, request: &Resize| {
        resized(source, request).1.warnings.iter().any(|warning| warning.contains("scale_attn_by_inverse_layer_idx"))
    };
    let scaled = gpt2().with_setting("scale_attn_by_inverse_layer_idx", json!(true));
    assert!(names_key(&scaled, &keep("layer", &[1])));
    assert!(!names_key(&scaled, &to("layer", 3)) && !names_key(&gpt2(), &keep("layer", &[1])));
}

#[test]
fn rotary_scaling_keeps_the_length_that_it_started_from() {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let grown = |key: &str, scaling: Value| {
        let (output, report) = resized(&llama().with_setting(key, scaling), &to("position", 64));
        (output.json("config.json")[key].clone(), report.warnings.len())
    };
    for (key, kind) in [("rope_scaling", "llama3"), ("rope_parameters", "yarn"), ("rope_scaling", "longrope")] {
        let expected = json!({ "rope_type": kind, "factor": 8.0, ORIGINAL: 32 });
        assert_eq!(grown(key, json!({ "rope_type": kind, "factor": 8.0 })), (expected, 0));
    }
    let stated = json!({ "rope_type": "llama3", ORIGINAL: 16 });
    assert_eq!(grown("rope_scaling", stated.clone()), (stated, 0));
    let by_kind = grown(
        "rope_parameters",
        json!({ "full_attention": { "rope_type": "llama3" }, "sliding_attention": { "rope_type": "default" } }),
    );
    assert_eq!(
        json!([by_kind.0["full_attention"][ORIGINAL], by_kind.0["sliding_attention"][ORIGINAL]]),
        json!([32, null])
    );
    assert_eq!(grown("rope_scaling", json!({ "type": "dynamic", "factor": 2.0 })).1, 1);
}

#[test]
fn a_count_of_heads_that_the_class_has_a_default_for_is_written() {
    let config = json!({ "model_type": "qwen2", "hidden_size": 64, "num_attention_heads": 32, "num_hidden_layers": 1 });
    let source = Folder::new(
        config,
        &["q", "k"].map(|name| counting(&format!("model.layers.0.self_attn.{name}_proj.bias"), &[64], 0)),
    );
    assert_eq!(resized(&source, &to("head", 16)).0.json("config.json")["num_key_value_heads"], 16);
}

#[test]
fn sinusoidal_positions_of_distilbert_go_on_and_learned_ones_are_copied() {
    const TABLE: &str = "distilbert.embeddings.position_embeddings.weight";
    let new_row = |is_sinusoidal: bool| {
        let config = json!({ "model_type": "distilbert", "dim": 2, "max_position_embeddings": 3, "sinusoidal_pos_embds": is_sinusoidal });
        let source = Folder::new(config, &[counting(TABLE, &[3, 2], 0)]);
        resized(&source, &Resize::new().axis("position", Change::Grow(1))).0.floats(TABLE).split_off(6)
    };
    assert_eq!((new_row(true), new_row(false)), (vec![3f64.sin() as f32, 3f64.cos() as f32], vec![0.0, 1.0]));
}

#[test]
fn the_vocabulary_of_gemma_3_is_in_its_text_config() {
    const TABLE: &str = "language_model.model.embed_tokens.weight";
    for model_type in ["gemma3", "not_yet_mapped"] {
        let config = json!({ "model_type": model_type, "text_config": { "model_type": "gemma3_text", "vocab_size": 8, "hidden_size": 2 } });
        let (output, _) = resized(&Folder::new(config, &[counting(TABLE, &[8, 2], 0)]), &to("vocab", 9));
        let config = output.json("config.json");
        assert_eq!((&config["text_config"]["vocab_size"], config.get("vocab_size")), (&json!(9), None));
        assert_eq!(output.floats(TABLE)[16..], [7.0, 8.0]);
    }
}
