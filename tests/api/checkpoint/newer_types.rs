//! Model types that got a map after the first release. What worked for them without one must go on working.

use axtree::checkpoint::{Change, FillRule, Layout, Published, diff, inspect};
use axtree::prelude::*;
use serde_json::json;

use super::fixture::{Folder, counting, llama};
use super::{keep, refused, resized, to};

#[test]
fn a_map_that_does_not_fit_leaves_the_vocabulary_to_its_size() {
    let config = json!({ "model_type": "phi", "vocab_size": 16, "num_hidden_layers": 1 });
    let other_names =
        Folder::new(config, &[counting("embd.wte.weight", &[16, 3], 0), counting("h.0.mixer.weight", &[3], 0)]);
    let other_sizes = llama().with_setting("model_type", json!("granite")).with_setting("intermediate_size", json!(7));
    for (source, cause) in
        [(other_names, "matches none of the tensors in the layers"), (other_sizes, "disagrees with the tensors")]
    {
        assert_eq!(resized(&source, &to("vocab", 17)).1.changed.len(), 1);
        refused(&source, &to("layer", 3), &["does not fit", cause]);
        assert!(inspect(&source, None).unwrap().to_string().contains(cause));
    }
}

#[test]
fn a_head_that_the_map_does_not_know_grows_with_the_vocabulary() {
    let source =
        llama().with_setting("model_type", json!("granite")).with_tensors(&[counting("medusa.weight", &[16, 12], 0)]);
    assert_eq!(resized(&source, &to("vocab", 17)).0.floats("medusa.weight").len(), 17 * 12);
}

#[test]
fn tensors_load_by_the_names_of_their_axes_or_else_by_their_order() {
    let load = |model_type: &str, axes: [(&str, usize); 2]| {
        let source =
            Folder::new(json!({ "model_type": model_type }), &[counting("model.embed_tokens.weight", &[3, 2], 0)]);
        let template = NamedArray::placeholder(axes, DType::F32)?;
        Published::open(&source)?
            .load(&template, &Layout::new().rename("", "model.embed_tokens.weight"))?
            .to_vec::<f32>()
    };
    assert_eq!(load("granite", [("embed", 2), ("vocab", 3)]).unwrap(), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
    assert_eq!(load("granite", [("rows", 3), ("columns", 2)]).unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert!(load("llama", [("rows", 3), ("columns", 2)]).is_err());
}

#[test]
fn diff_takes_a_sum_apart() {
    let config = json!({ "model_type": "phi3", "hidden_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1 });
    let source = Folder::new(config, &[counting("model.layers.0.self_attn.qkv_proj.weight", &[36, 12], 0)]);
    let grown = resized(&source, &to("head", 3).axis("embed", Change::To(18)).fill(FillRule::Zeros)).0;
    assert!(diff(&source, &grown).unwrap().shared_identical());
    let reordered = resized(&source, &keep("head", &[1]).axis("embed", Change::To(6))).0;
    assert!(!diff(&source, &reordered).unwrap().shared_identical());
}
