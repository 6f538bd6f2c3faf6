use axtree::checkpoint::{AxisMap, FillRule, Severity};
use serde_json::json;

use super::super::fixture::{Folder, raw};
use super::super::{refused, resized, to};
use super::{bert, down, floats, stack, up};

/// `old` and then `count` times `new`.
fn extended(old: &[f32], new: f32, count: usize) -> Vec<f32> {
    [old, &vec![new; count]].concat()
}

#[test]
fn an_rms_stream_is_padded_with_zeros_and_its_norms_make_up_for_them() {
    let (output, report) = resized(&stack("llama", &[1.0]), &to("embed", 8));
    assert_eq!(output.floats("model.embed_tokens.weight")[..8], extended(&[1.0, 3.0], 0.0, 6));
    assert_eq!(output.floats(&down(0)), extended(&[1.0; 6], 0.0, 18));
    assert_eq!(output.floats("model.norm.weight"), extended(&[1.0, 2.0], 1.5, 6));
    assert_eq!(output.json("config.json")["rms_norm_eps"], 2.5e-6);
    let reader = output.floats(&up(0));
    assert!(reader[..2] == [1.0, 2.0] && reader[2..8].windows(2).all(|pair| pair[0] != pair[1]), "{reader:?}");
    assert_eq!((report.warnings, report.notes), (vec![], vec!["widening `embed` rounds no stored value".to_owned()]));
}

#[test]
fn gemmas_stream_grows_with_its_embedding_and_its_scales_count_from_one() {
    let (output, report) = resized(&stack("gemma", &[1.0]), &to("embed", 8));
    assert_eq!(output.floats("model.embed_tokens.weight")[..8], extended(&[1.0, 3.0], 0.0, 6));
    assert_eq!(output.floats(&down(0))[..6], [2.0; 6]);
    // The scales 3 and 5 are halved.
    assert_eq!(output.floats("model.norm.weight"), extended(&[0.5, 1.5], 1.0, 6));
    assert_eq!((&output.json("config.json")["rms_norm_eps"], report.warnings.len()), (&json!(1e-5), 0));
}

#[test]
fn an_epsilon_that_another_norm_shares_stays_and_the_stream_is_scaled() {
    let source =
        stack("qwen3", &[1.0]).with_tensors(&[floats("model.layers.0.self_attn.q_norm.weight", &[2], &[1.0; 2])]);
    let (output, report) = resized(&source, &to("embed", 8));
    assert_eq!(output.json("config.json")["rms_norm_eps"], 1e-5);
    assert_eq!(output.floats("model.embed_tokens.weight")[..2], [2.0, 6.0]);
    // The tied head is twice as large now, so the last norm is halved again.
    assert_eq!(output.floats("model.norm.weight")[..2], [0.5, 1.0]);
    assert!(report.notes[1].contains("scaled by 0.5000"), "{report}");
    let headless = source.with_setting("architectures", json!(["Qwen3Model"]));
    assert_eq!(resized(&headless, &to("embed", 8)).0.floats("model.norm.weight")[..2], [1.0, 2.0]);
}

#[test]
fn a_layer_norm_stream_is_padded_with_its_mean_and_heads_that_fill_it_follow() {
    let config = json!({ "model_type": "gpt2", "n_embd": 2, "n_head": 1, "n_layer": 1, "layer_norm_epsilon": 1e-5 });
    let tensors = [
        floats("wte.weight", &[1, 2], &[1.0, 3.0]),
        floats("h.0.attn.c_proj.weight", &[2, 2], &[1.0, 2.0, 3.0, 4.0]),
        floats("ln_f.weight", &[2], &[2.0, 4.0]),
        floats("ln_f.bias", &[2], &[5.0, 7.0]),
    ];
    let source = Folder::new(config, &tensors);
    let (output, report) = resized(&source, &to("embed", 8));
    assert_eq!(output.floats("wte.weight"), extended(&[1.0, 3.0], 2.0, 6));
    assert_eq!(output.floats("ln_f.bias"), extended(&[5.0, 7.0], 0.0, 6));
    assert_eq!((&output.json("config.json")["n_head"], report.warnings.len()), (&json!(4), 0));
    refused(&source, &to("embed", 5), &["each is 2 wide", "such as 6"]);
}

#[test]
fn a_post_norm_stream_is_repeated_and_its_readers_sum_to_the_old_ones() {
    let (output, report) = resized(&bert(1), &to("embed", 12));
    assert_eq!(output.floats("embeddings.word_embeddings.weight")[..12], [1.0, 3.0].repeat(6));
    assert_eq!(output.floats("encoder.layer.0.output.LayerNorm.weight"), [2.0; 12]);
    let reader = output.floats("encoder.layer.0.intermediate.dense.weight");
    let mut copies: Vec<f32> = reader[..12].iter().step_by(2).copied().collect();
    assert_eq!(copies.iter().map(|&weight| f64::from(weight)).sum::<f64>(), 1.0);
    copies.sort_by(f32::total_cmp);
    assert!(copies.windows(2).all(|pair| pair[0] != pair[1]), "{copies:?}");
    assert_eq!(report.warnings, [""; 0]);

    let odd = resized(&bert(1), &to("embed", 5)).1;
    assert!(odd.warnings[0].contains("whole multiple of 2 keeps them unchanged, such as 6 or 8"), "{odd}");
}

#[test]
fn the_report_says_how_much_the_dtype_rounds() {
    let scale = raw("model.norm.weight", "BF16", &[2], vec![0x80, 0x3f, 0x80, 0x3f]);
    let report = resized(&stack("llama", &[1.0]).with_tensors(&[scale]), &to("embed", 3)).1;
    let words = ["in 2 tensors", "as bf16", "1 part in 256", "four times the width, 8"];
    assert!(words.iter().all(|word| report.notes[0].contains(word)), "{report}");
}

#[test]
fn a_proof_is_not_inherited() {
    let warnings = |more: &str| {
        let map: AxisMap = format!("format = 2\nextends = \"llama\"\n{more}").parse().unwrap();
        resized(&stack("llama", &[1.0]), &to("embed", 8).map(map)).1.warnings
    };
    assert!(warnings("")[0].contains("has not been proved"));
    assert_eq!(warnings("widens = [\"embed\"]"), [""; 0]);
}

#[test]
fn layers_for_multi_token_prediction_get_a_warning() {
    let map = "format = 2\nextends = 'llama'\nwidens = ['embed']\n[tensors]\n'mtp.fc.weight' = ['_', 'embed']";
    let source = stack("llama", &[1.0]).with_tensors(&[floats("mtp.fc.weight", &[1, 2], &[1.0, 2.0])]);
    let warnings = resized(&source, &to("embed", 8).map(map.parse().unwrap())).1.warnings;
    assert!(warnings.len() == 1 && warnings[0].contains("multi-token prediction"), "{warnings:?}");
}

#[test]
fn a_fill_takes_the_place_of_the_recipe() {
    let (output, report) = resized(&stack("llama", &[1.0]), &to("embed", 8).fill(FillRule::Normal));
    assert_eq!(output.floats("model.norm.weight")[..2], [2.0, 4.0]);
    assert_eq!(report.impacts[0].severity, Severity::Ruinous);
}

#[test]
fn a_map_that_names_an_unlisted_tensor_or_norm_is_refused() {
    for (field, words) in
        [("scaled = { tabel = 1 }", "`tabel`, which is not in [tensors]"), ("head_norm = \"last\"", "[norms]")]
    {
        let error = format!("format = 2\nextends = \"llama\"\naxes.embed.{field}").parse::<AxisMap>().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
