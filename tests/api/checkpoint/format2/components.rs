//! Models of several parts, and configs that nest.

use axtree::checkpoint::{AxisMap, Change, inspect};
use serde_json::{Value, json};

use super::map;
use crate::checkpoint::fixture::{Folder, counting, llama};
use crate::checkpoint::{keep, refused, resized, to};

const TWO_TOWERS: &str = r#"
components.text = { main = true, under = "language_model.", scope = "text_config", model_type = "gpt2" }
components.vision = { under = "vision_tower.", scope = "vision_config", model_type = "bert" }
tensors.projector = ["embed", "vision.embed"]
"#;

/// The Llama fixture beside a BERT of the same depth.
fn two_towers(edit: impl Fn(&mut Value)) -> Folder {
    let mut config = json!({
        "model_type": "two_towers", "image_token_index": 14, "text_config": llama().json("config.json"),
        "vision_config": { "hidden_size": 3, "num_hidden_layers": 2, "layer_types": ["c", "d"] },
    });
    config["text_config"]["layer_types"] = json!(["a", "b"]);
    config["text_config"]["eos_token_id"] = json!(15);
    edit(&mut config);
    let mut tensors: Vec<_> =
        llama().tensors().into_iter().map(|(name, tensor)| (format!("language_model.{name}"), tensor)).collect();
    tensors.extend(
        [0, 1].map(|layer| counting(&format!("vision_tower.encoder.layer.{layer}.output.dense.bias"), &[3], layer)),
    );
    tensors.push(counting("projector", &[12, 3], 0));
    Folder::new(config, &tensors)
}

const TABLE: &str = "language_model.model.embed_tokens.weight";

#[test]
fn each_component_has_its_own_axes_and_its_own_scope() {
    let (source, map) = (two_towers(|_| {}), map(TWO_TOWERS));
    let lists = |output: &Folder| {
        let config = output.json("config.json");
        json!(
            ["text_config", "vision_config"]
                .map(|scope| [&config[scope]["num_hidden_layers"], &config[scope]["layer_types"]])
        )
    };
    assert_eq!(lists(&resized(&source, &keep("layer", &[1]).map(map.clone())).0), json!([[1, ["b"]], [2, ["c", "d"]]]));
    let (output, _) = resized(&source, &keep("vision.layer", &[1]).map(map.clone()));
    assert_eq!(lists(&output), json!([[2, ["a", "b"]], [1, ["d"]]]));
    assert_eq!(output.floats("vision_tower.encoder.layer.0.output.dense.bias"), [1.0, 2.0, 3.0]);
    assert_eq!(output.json("config.json").as_object().unwrap().len(), 4);
    assert_eq!(resized(&source, &to("vision.embed", 2).map(map)).0.tensors()["projector"].shape, [12, 2]);
}

#[test]
fn a_part_of_an_unknown_type_is_copied_unless_it_is_the_language_model() {
    let new_tower = two_towers(|config| config["vision_config"]["model_type"] = json!("new"));
    let (output, _) = resized(&new_tower, &to("layer", 1).map(map(TWO_TOWERS)));
    assert_eq!(output.tensors().keys().filter(|name| name.starts_with("vision_tower")).count(), 2);
    refused(&new_tower, &to("vision.embed", 4).map(map(TWO_TOWERS)), &["has no axis map"]);

    let new_text = two_towers(|config| config["text_config"]["model_type"] = json!("new"));
    assert_eq!(inspect(&new_text, Some(&map(TWO_TOWERS))).unwrap().named_by, "the config's vocabulary size");
    refused(&new_text, &to("mlp", 6).map(map(TWO_TOWERS)), &["no axis map is built in"]);
}

#[test]
fn a_nested_vocabulary_grows_with_or_without_a_map() {
    for request in [to("vocab", 17), to("vocab", 17).map(map(TWO_TOWERS))] {
        for (outer, expected) in [(Value::Null, Value::Null), (json!(16), json!(17)), (json!(9), json!(9))] {
            let (output, _) = resized(&two_towers(|config| config["vocab_size"] = outer.clone()), &request);
            let config = output.json("config.json");
            assert_eq!(json!([config["text_config"]["vocab_size"], config["vocab_size"]]), json!([17, expected]));
            assert_eq!(output.tensors()[TABLE].shape, [17, 12]);
        }
    }
}

#[test]
fn token_ids_are_checked_in_every_scope_of_the_language_model() {
    for request in [to("vocab", 14), to("vocab", 14).map(map(TWO_TOWERS))] {
        refused(
            two_towers(|_| {}),
            &request,
            &["`text_config.eos_token_id` in config.json is 15", "`image_token_index` in"],
        );
    }
}

#[cfg(feature = "tokens")]
#[test]
fn tokens_are_added_to_a_nested_model() {
    use axtree::tokens::{AddTokens, add_tokens};

    let source = two_towers(|config| config["text_config"]["vocab_size"] = json!(76)).with_tensors(&[counting(
        TABLE,
        &[76, 12],
        0,
    )]);
    let source = source.with("tokenizer.json", include_bytes!("../../../data/tokenizers/wordpiece/tokenizer.json"));
    for resize in [axtree::checkpoint::Resize::new(), axtree::checkpoint::Resize::new().map(map(TWO_TOWERS))] {
        let output = Folder::absent();
        assert_eq!(add_tokens(&source, &output, &AddTokens::new(["<new>"]).resize(resize)).unwrap().added[0].id, 76);
        assert_eq!(output.json("config.json")["text_config"]["vocab_size"], 77);
        assert_eq!(output.tensors()[TABLE].shape, [77, 12]);
    }
}

#[test]
fn a_flat_map_is_refused_on_a_nested_config() {
    let nested = json!({ "model_type": "qwen2_5_vl", "text_config": llama().json("config.json") });
    let source = llama().with("config.json", nested.to_string());
    for axis in ["vocab", "layer", "mlp", "position", "head"] {
        let request = axtree::checkpoint::Resize::new().axis(axis, Change::Grow(2));
        refused(&source, &request.map(AxisMap::builtin("qwen2").unwrap()), &["the scope `text_config`"]);
    }
}

#[test]
fn a_size_that_stands_under_another_key_is_not_written_under_the_maps() {
    let map = map("axes.vocab.config = \"vocab_size\"\ntensors.w = [\"vocab\"]");
    let model = |config| Folder::new(config, &[counting("w", &[5], 0)]);
    refused(model(json!({ "n_words": 5 })), &to("vocab", 6).map(map.clone()), &["`vocab_size`", "5, under `n_words`"]);
    assert_eq!(resized(&model(json!({})), &to("vocab", 6).map(map)).0.json("config.json"), json!({ "vocab_size": 6 }));
}

#[test]
fn the_lists_of_a_format_1_map_are_beside_their_axis() {
    let map: AxisMap = r#"format = 1
        axes.layer = { config = "text.depth", lists = { kinds = ["near", "far"], stated = [] } }
        tensors."h.{layer}.w" = ["1"]"#
        .parse()
        .unwrap();
    let config =
        json!({ "layer_types": ["x", "y"], "text": { "depth": 2, "stated": [1, 2], "layer_types": ["a", "b"] } });
    let source = Folder::new(config, &["h.0.w", "h.1.w"].map(|name| counting(name, &[1], 0)));
    assert_eq!(
        resized(&source, &keep("layer", &[1]).map(map)).0.json("config.json"),
        json!({ "layer_types": ["x", "y"], "text": { "depth": 1, "stated": [2], "layer_types": ["b"], "kinds": ["far"] } })
    );
}
