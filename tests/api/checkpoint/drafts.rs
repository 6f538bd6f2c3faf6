//! Models that have no map: the refusal, the draft, and how they are shown.

use axtree::__private::Remedy;
use axtree::checkpoint::{AxisMap, inspect, resize};
use serde_json::json;

use super::fixture::{Folder, counting, llama};
use super::{refused, resized, to};

fn draft(source: &Folder) -> String {
    inspect(source, None).unwrap().draft_map()
}

#[test]
fn the_refusal_names_the_nearest_map_and_that_map_works() {
    let source = llama().with_setting("model_type", json!("llama9"));
    refused(&source, &to("mlp", 6), &["matches 7 of the 7 tensors", "`extends = \"llama\"`"]);
    assert_eq!(resize(&source, Folder::absent(), &to("mlp", 6)).unwrap_err().remedy(), Some(Remedy::AxisMap));
    resized(&source, &to("mlp", 6).map("format = 2\nextends = \"llama\"".parse().unwrap()));
}

fn two_stacks(config: serde_json::Value) -> Folder {
    let names = ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0", "decoder.layers.1"];
    Folder::new(config, &names.map(|name| counting(&format!("model.{name}.fc1.weight"), &[7, 3], 0)))
}

#[test]
fn two_stacks_of_one_depth_get_their_own_keys() {
    let source = two_stacks(json!({
        "d_model": 3, "num_hidden_layers": 2, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 7, "decoder_ffn_dim": 7,
    }));
    let request = to("decoder_layer", 1).axis("encoder_mlp", axtree::checkpoint::Change::To(5));
    let (output, _) = resized(&source, &request.map(draft(&source).parse().unwrap()));
    let config = output.json("config.json");
    assert_eq!(
        ["encoder_layers", "decoder_layers", "encoder_ffn_dim", "decoder_ffn_dim"].map(|key| config[key].clone()),
        [2, 1, 5, 7]
    );
    assert_eq!(output.tensors().values().map(|tensor| tensor.shape[0]).collect::<Vec<_>>(), [7, 5, 5]);
}

#[test]
fn one_key_is_not_given_to_two_stacks() {
    let draft = draft(&two_stacks(json!({ "num_layers": 2 })));
    assert_eq!(
        draft.matches(r#"config = "?", role = "layer" } # it has 2 entries, and the key may be num_layers"#).count(),
        2,
        "{draft}"
    );
    assert!(draft.parse::<AxisMap>().unwrap_err().to_string().contains("`?`"));
}

#[test]
fn experts_are_folded_and_the_steps_of_a_sequence_are_not() {
    let mut tensors = Vec::new();
    for layer in 0..2 {
        tensors.extend((0..3).map(|expert| counting(&format!("layers.{layer}.experts.{expert}.w"), &[5], 0)));
        tensors.extend(
            [(0, [5, 11]), (1, [11, 5])]
                .map(|(step, shape)| counting(&format!("layers.{layer}.mlp.{step}.w"), &shape, 0)),
        );
    }
    let source = Folder::new(json!({ "n_layers": 2, "num_experts": 3, "dim": 5 }), &tensors);
    let expected = r#"[tensors]
"layers.{layer}.experts.{expert}.w" = ["embed"]
"layers.{layer}.mlp.0.w" = ["embed", "11"]
"layers.{layer}.mlp.1.w" = ["11", "embed"]"#;
    assert!(draft(&source).ends_with(expected), "{}", draft(&source));
    let summary = inspect(&source, None).unwrap().to_string();
    assert!(summary.contains("experts.{expert}.w  f32[5]      6 × 20 B"), "{summary}");
}

#[test]
fn a_size_that_may_be_fused_or_a_coincidence_is_left_in_doubt() {
    let config = json!({ "hidden_size": 5, "intermediate_size": 7, "sliding_window": 9, "max_position_embeddings": 11, "n_layers": 1 });
    let sizes = [("gate_up", 14), ("window", 9), ("keys", 11)];
    let draft =
        draft(&Folder::new(config, &sizes.map(|(name, size)| counting(&format!("layers.0.{name}"), &[size], 0))));
    for doubt in ["14 is 2 * mlp", "9 is sliding_window", "11 is position"] {
        assert!(draft.contains(&format!("[\"?\"] # {doubt}, unless that is a coincidence")), "{draft}");
    }
}

#[test]
fn a_kernel_is_no_count_of_channels_and_a_padded_table_no_plain_number() {
    let config = json!({ "num_channels": 3, "max_position_embeddings": 20, "id2label": { "0": "no", "1": "yes" } });
    let shapes = [("kernel", 3), ("places", 22), ("classifier.bias", 2), ("pair", 2)];
    let draft = draft(&Folder::new(config, &shapes.map(|(name, size)| counting(name, &[size], 0))));
    for line in [r#""kernel" = ["?"]"#, r#"["?"] # 22 is 2 + position"#, r#"bias" = ["label"]"#, r#""pair" = ["2"]"#] {
        assert!(draft.contains(line), "{draft}");
    }
}
