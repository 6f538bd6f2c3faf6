//! `inspect` and `diff`.

use axtree::checkpoint::{Change, FillRule, diff, inspect};
use serde_json::json;

use super::fixture::{Folder, counting, gpt2};
use super::{keep, resized, to};

#[test]
fn a_summary_is_a_tree_with_the_layers_folded() {
    let expected = "\
gpt2: 12 tensors, 442 B in 2 files
axes, named by an axis map (gpt2): vocab=8, position=3, layer=2, mlp=8, head=2, embed=2, head_dim=1, qkv=3

h.{layer}
  attn
    bias           u8[1, 1, position=3, key_position=3]  2 × 9 B
    c_attn.bias    f32[qkv*head*head_dim=6]              2 × 24 B
    c_proj.weight  f32[head*head_dim=2, embed=2]         2 × 16 B
  mlp
    c_fc.weight    f32[embed=2, mlp=8]                   2 × 64 B
    c_proj.weight  f32[mlp=8, embed=2]                   2 × 64 B
wpe.weight         f32[position=3, embed=2]              24 B
wte.weight         f32[vocab=8, embed=2]                 64 B";
    assert_eq!(inspect(gpt2().sharded(), None).unwrap().to_string(), expected);
}

#[test]
fn growth_leaves_the_shared_part_identical_even_in_fused_dimensions() {
    let source = gpt2();
    let (grown, _) = resized(
        &source,
        &to("head", 3).axis("embed", Change::To(3)).axis("layer", Change::To(3)).fill(FillRule::Zeros),
    );
    let found = diff(&source, &grown).unwrap();
    assert!(found.shared_identical() && !found.is_empty());
    let axes: Vec<_> = found.axes.iter().map(|axis| (axis.name.as_str(), axis.a, axis.b)).collect();
    assert_eq!(axes, ["layer", "head", "embed"].map(|name| (name, Some(2), Some(3))));
    assert_eq!(
        (found.tensors.len(), found.identical_tensors, found.only_in_a.len(), found.only_in_b.len()),
        (10, 2, 0, 5)
    );
    assert_eq!(found.settings.last().unwrap().to_string(), "config.json: n_inner (absent) -> 8");
    assert!(!diff(&source, resized(&source, &keep("mlp", &[0, 2])).0).unwrap().shared_identical());
}

#[test]
fn shards_and_prefixes_are_no_difference_but_values_and_side_files_are() {
    let source = gpt2();
    let prefixed: Vec<_> =
        source.tensors().into_iter().map(|(name, tensor)| (format!("transformer.{name}"), tensor)).collect();
    assert!(diff(&source, Folder::new(source.json("config.json"), &prefixed).sharded()).unwrap().is_empty());
    let other = gpt2()
        .with_tensors(&[counting("wpe.weight", &[3, 2], 1)])
        .with("vocab.txt", "a")
        .with_setting("n_layer", json!(9));
    let found = diff(&source, other).unwrap();
    assert_eq!((found.tensors[0].a.name.as_str(), found.shared_identical()), ("wpe.weight", false));
    assert_eq!((found.files, found.settings[0].key.as_str()), (vec!["vocab.txt".into()], "n_layer"));
}
