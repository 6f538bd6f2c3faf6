//! Merging and resizing LoRA adapters. `tests/peers/adapters.py` holds the same to peft.

use axtree::checkpoint::{Change, MergeOptions, Resize, ResizeReport, merge_adapter};
use serde_json::{Value, json};

use super::fixture::{Folder, Named, counting, raw, safetensors};
use super::{refused, resized, to};

const CONFIG: &str = "adapter_config.json";
const UP: &str = "model.layers.0.mlp.up_proj";
const TABLE: &str = "model.embed_tokens";

fn floats(name: &str, shape: &[usize], values: &[f32]) -> Named {
    raw(name, "F32", shape, values.iter().copied().flat_map(f32::to_le_bytes).collect())
}

/// A Llama with a tied head, whose table is `[[0, 1], [2, 3], [4, 5]]`, as is its one other weight.
fn base() -> Folder {
    let config = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": true, "vocab_size": 3,
        "hidden_size": 2, "intermediate_size": 3, "num_hidden_layers": 1, "num_attention_heads": 1,
    });
    Folder::new(config, &[TABLE, UP].map(|module| counting(&format!("{module}.weight"), &[3, 2], 0)))
}

/// An adapter of rank 1 and scale 2, unless `settings` say otherwise.
fn adapter(settings: Value, tensors: &[Named]) -> Folder {
    let mut config = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 2 });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let tensors: Vec<Named> = tensors.iter().map(|(name, tensor)| (stored(name), tensor.clone())).collect();
    Folder::absent().with(CONFIG, config.to_string()).with("adapter_model.safetensors", safetensors(&tensors))
}

fn stored(name: &str) -> String {
    format!("base_model.model.{name}")
}

/// The product `[[10, 0], [20, 0], [-10, 0]]`.
fn lora(module: &str) -> Vec<Named> {
    vec![
        floats(&format!("{module}.lora_A.weight"), &[1, 2], &[10.0, 0.0]),
        floats(&format!("{module}.lora_B.weight"), &[3, 1], &[1.0, 2.0, -1.0]),
    ]
}

fn merged(base: &Folder, adapter: &Folder) -> (Folder, ResizeReport) {
    let output = Folder::absent();
    let report = merge_adapter(base, adapter, &output, &MergeOptions::new()).unwrap();
    (output, report)
}

#[track_caller]
fn not_merged(base: &Folder, adapter: &Folder, words: &[&str]) {
    let output = Folder::absent();
    let error = merge_adapter(base, adapter, &output, &MergeOptions::new()).unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
    assert_eq!(output.neighbours(), [""; 0]);
}

#[test]
fn merging_adds_the_scaled_product_and_keeps_all_else() {
    let (output, report) = merged(&base(), &adapter(json!({}), &lora(UP)));
    assert_eq!(output.floats(&format!("{UP}.weight")), [20.0, 1.0, 42.0, 3.0, -16.0, 5.0]);
    assert_eq!(report.changed, [format!("{UP}.weight")]);
    assert_eq!(output.read("config.json"), base().read("config.json"));
    let patterned = adapter(json!({ "alpha_pattern": { "p_proj": 7, r"\d\.mlp.*": 1, "up_proj": 9 } }), &lora(UP));
    assert_eq!(merged(&base(), &patterned).0.floats(&format!("{UP}.weight"))[0], 10.0);
}

#[test]
fn a_weight_of_many_blocks_is_merged_and_normalized_as_a_whole() {
    // Each row of the sum is its own number all along, and so each column is 0 to 1499.
    let (rows, columns) = (1500, 1600);
    let numbers: Vec<f32> = (0..rows).map(|row| row as f32).collect();
    let config = json!({ "model_type": "bert", "architectures": ["BertModel"] });
    let base = Folder::new(config, &[raw("table.weight", "F32", &[rows, columns], vec![0; 4 * rows * columns])]);
    let length = (numbers.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>()).sqrt() as f32;
    let tensors = [
        floats("table.lora_embedding_A", &[1, rows], &numbers),
        floats("table.lora_embedding_B", &[columns, 1], &vec![0.5; columns]),
        floats("table.lora_magnitude_vector", &[columns], &vec![3.0 * length; columns]),
    ];
    let values = merged(&base, &adapter(json!({ "use_dora": true }), &tensors)).0.floats("table.weight");
    assert!(
        values
            .chunks(columns)
            .zip(numbers)
            .all(|(row, number)| row.iter().all(|value| (value - 3.0 * number).abs() < 0.1))
    );
}

#[test]
fn a_changed_head_is_untied_from_its_embedding() {
    let (output, report) = merged(&base(), &adapter(json!({}), &lora("lm_head")));
    assert_eq!(output.floats("lm_head.weight"), [20.0, 1.0, 42.0, 3.0, -16.0, 5.0]);
    assert_eq!(output.floats(&format!("{TABLE}.weight")), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(output.json("config.json")["tie_word_embeddings"], false);
    assert_eq!((report.added, report.changed), (vec!["lm_head.weight".into()], vec![]));
    let t5 = Folder::new(json!({ "model_type": "t5" }), &[counting("shared.weight", &[3, 2], 0)]);
    not_merged(
        &t5,
        &adapter(json!({}), &lora("lm_head")),
        &["`shared.weight`", "`lm_head.weight`", "without merging it"],
    );
}

#[test]
fn the_weights_and_both_configs_tell_whether_the_head_is_tied() {
    let tensors = [
        floats(&format!("{TABLE}.lora_embedding_A"), &[1, 3], &[1.0; 3]),
        floats(&format!("{TABLE}.lora_embedding_B"), &[2, 1], &[1.0; 2]),
        counting(&format!("{TABLE}.base_layer.weight"), &[3, 2], 0),
    ];
    let adapter = adapter(json!({}), &tensors);
    for stated in [Value::Null, json!(true)] {
        let head = counting("lm_head.weight", &[3, 2], 10);
        let (output, _) = merged(&base().with_setting("tie_word_embeddings", stated).with_tensors(&[head]), &adapter);
        assert_eq!(output.floats(&format!("{TABLE}.weight")), [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
        assert_eq!(output.floats("lm_head.weight"), [10.0, 11.0, 12.0, 13.0, 14.0, 15.0]);
    }
    let (output, _) = merged(&base().with_setting("text_config", json!({ "tie_word_embeddings": false })), &adapter);
    assert_eq!(output.floats("lm_head.weight"), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(output.json("config.json")["tie_word_embeddings"], false);
}

#[test]
fn the_vocabulary_grows_to_the_saved_embedding() {
    let base = base().with_setting("tie_word_embeddings", json!(false)).with_tensors(&[counting(
        "lm_head.weight",
        &[3, 2],
        10,
    )]);
    let tensors = [lora(UP), vec![counting(&format!("{TABLE}.weight"), &[4, 2], 100)]].concat();
    let (output, report) = merged(&base.sharded(), &adapter(json!({}), &tensors));
    assert_eq!(output.floats(&format!("{TABLE}.weight"))[6..], [106.0, 107.0]);
    assert_eq!(output.floats("lm_head.weight")[4..], [14.0, 15.0, 12.0, 13.0]);
    assert_eq!(output.json("config.json")["vocab_size"], 4);
    assert!(report.warnings[0].contains("no tokenizer"), "{report}");
}

#[test]
fn an_adapter_beside_its_base_is_not_left_in_the_result() {
    let adapter = adapter(json!({}), &lora(UP));
    let both = adapter.names().iter().fold(base(), |folder, name| folder.with(name, adapter.read(name)));
    assert_eq!(merged(&both, &both).0.names(), base().names());
    let error = merge_adapter(&both, &adapter, &adapter, &MergeOptions::new().force()).unwrap_err();
    assert!(error.to_string().contains("is the adapter"), "{error}");
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_and_nothing_is_written() {
    let plain = |tensors: &[Named]| adapter(json!({ "base_model_name_or_path": "owner/other" }), tensors);
    let with_b = |shape: &[usize], values: &[f32]| {
        plain(&[lora(UP).remove(0), floats(&format!("{UP}.lora_B.weight"), shape, values)])
    };
    not_merged(&base(), &plain(&lora("model.layers.1.mlp.up_proj")), &["layers.1", "no such tensor", "`owner/other`"]);
    not_merged(&base(), &with_b(&[2, 1], &[0.0; 2]), &["[3, 2]", "[2, 2]"]);
    not_merged(&base(), &with_b(&[3, 1], &[0.0, f32::NAN, 0.0]), &["NaN", UP]);
    not_merged(&base(), &with_b(&[0], &[]), &["ZeRO-3"]);
    not_merged(&base(), &plain(&lora(UP)[..1]), &["needs both"]);
    not_merged(&base(), &plain(&[lora(UP), vec![counting(&format!("{UP}.lora_E"), &[1], 0)]].concat()), &["`lora_E`"]);
    not_merged(&base(), &base(), &["is not an adapter"]);
    not_merged(&plain(&lora(UP)), &base(), &["base model first"]);
    let quantized = base().with_tensors(&[raw(&format!("{UP}.weight"), "I8", &[3, 2], vec![0; 6])]);
    not_merged(&quantized, &plain(&lora(UP)), &["quantized"]);
}

#[test]
fn a_variant_that_is_not_known_is_refused_by_name() {
    for (settings, name) in [
        (json!({ "peft_type": "LOHA" }), "`LOHA`"),
        (json!({ "init_lora_weights": "olora" }), "`olora`"),
        (json!({ "target_parameters": ["experts.gate_up_proj"] }), "`target_parameters`"),
        (json!({ "use_next_years_lora": true }), "`use_next_years_lora`"),
        (json!({ "use_dora": true }), "`lora_magnitude_vector`"),
        (json!({ "r": 4 }), "the rank 4"),
        (json!({ "rank_pattern": { "(?!a)b": 1 } }), "`(?!a)b`"),
    ] {
        let adapter = adapter(settings, &lora(UP));
        not_merged(&base(), &adapter, &[name]);
        refused(&adapter, &to("rank", 8), &[name]);
    }
    let (_, report) = merged(&base(), &adapter(json!({ "colour": "red", "use_next_years_lora": false }), &lora(UP)));
    assert!(report.warnings[0].ends_with("ignored: `colour`"), "{report}");
}

#[test]
fn a_larger_rank_has_new_noise_and_zeros_and_the_same_scale() {
    for (settings, alpha) in [(json!({}), 8), (json!({ "use_rslora": true }), 4)] {
        let source = adapter(settings, &lora(UP));
        let (output, _) = resized(&source, &to("rank", 4));
        assert_eq!([&output.json(CONFIG)["r"], &output.json(CONFIG)["lora_alpha"]], [4, alpha]);
        let [a, b] = ["A", "B"].map(|matrix| output.floats(&stored(&format!("{UP}.lora_{matrix}.weight"))));
        assert_eq!(b, [1.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0]);
        assert!(
            a[..2] == [10.0, 0.0]
                && a[2..].iter().all(|value| (1e-6..0.71).contains(&value.abs()))
                && a[2..4] != a[4..6]
        );
        assert_eq!(merged(&base(), &output).0.tensors(), merged(&base(), &source).0.tensors());
        assert_eq!(resized(&source, &to("rank", 4)).0.tensors(), output.tensors());
        assert_ne!(resized(&source, &to("rank", 4).seed(1)).0.tensors(), output.tensors());
    }
}

#[test]
fn an_adapter_has_only_the_axes_that_its_tensors_show() {
    let wide =
        [counting(&format!("{UP}.lora_A.weight"), &[2, 2], 0), counting(&format!("{UP}.lora_B.weight"), &[3, 2], 0)];
    let source = adapter(json!({ "r": 2 }), &wide);
    refused(&source, &to("rank", 1), &["can only grow", UP]);
    refused(&source, &Resize::new().axis("rank", Change::Grow(usize::MAX)), &["the limit"]);
    refused(&source, &to("vocab", 9), &["no embedding"]);
    refused(&source, &to("mlp", 9), &["this is an adapter", "merge"]);
    let (output, _) = resized(&adapter(json!({}), &lora("lm_head")), &to("vocab", 4));
    assert_eq!(output.floats(&stored("lm_head.lora_B.weight"))[..3], [1.0, 2.0, -1.0]);
    assert!((output.floats(&stored("lm_head.lora_B.weight"))[3] - 2.0 / 3.0).abs() < 1e-6);
}
