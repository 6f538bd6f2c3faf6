use axtree::checkpoint::{Change, FillRule, Resize};
use serde_json::json;

use super::super::{keep, refused, resized};
use super::{bert, down, stack, up};

fn after(layers: &[usize]) -> Change {
    Change::Insert(layers.iter().map(|&layer| layer..layer + 1).collect())
}

fn insert(layers: &[usize]) -> Resize {
    Resize::new().axis("layer", after(layers))
}

#[test]
fn an_inserted_layer_is_a_silent_copy_of_the_one_before_it() {
    let source = stack("llama", &[1.0, 2.0, 3.0]).with_setting("layer_types", json!(["a", "b", "c"]));
    let (output, report) = resized(&source, &insert(&[2, 0, 0]));
    let firsts = |name: fn(usize) -> String| (0..6).map(|layer| output.floats(&name(layer))[0]).collect::<Vec<_>>();
    assert_eq!(firsts(up), [1.0, 1.0, 1.0, 2.0, 3.0, 3.0]);
    assert_eq!(firsts(down), [1.0, 0.0, 0.0, 2.0, 3.0, 0.0]);
    assert_eq!(output.json("config.json")["layer_types"], json!(["a", "a", "a", "b", "c", "c"]));
    assert_eq!((report.axes[0].new, report.warnings.len()), (6, 0));
}

#[test]
fn the_norm_that_ended_a_layer_moves_to_the_last_one_inserted_after_it() {
    let (output, _) = resized(&bert(2), &insert(&[0, 0]).axis("layer", Change::Grow(1)));
    let scale = |layer| output.floats(&format!("encoder.layer.{layer}.output.LayerNorm.weight"))[0];
    assert_eq!([0, 1, 2, 3, 4].map(scale), [1.0, 1.0, 2.0, 1.0, 3.0]);
}

#[test]
fn layers_are_named_by_their_old_numbers_and_count_towards_a_multiple() {
    let request = keep("layer", &[0, 2]).axis("layer", after(&[2])).axis("layer", Change::MultipleOf(4));
    let (output, _) = resized(&stack("llama", &[1.0, 2.0, 3.0]), &request);
    assert_eq!([0, 1, 2, 3].map(|layer| output.floats(&down(layer))[0]), [1.0, 3.0, 0.0, 0.0]);
    assert_eq!(output.json("config.json")["num_hidden_layers"], 4);
}

#[test]
fn a_place_that_does_not_exist_is_refused() {
    let source = stack("llama", &[1.0, 2.0]);
    refused(&source, &insert(&[2]), &["there is no entry 2"]);
    refused(&source, &insert(&[]), &["name an entry"]);
    refused(&source, &keep("layer", &[0]).axis("layer", after(&[1])), &["after entry 1", "dropped"]);
    refused(&source, &Resize::new().axis("mlp", after(&[0])), &["only layers"]);
    refused(&source, &insert(&[0]).fill(FillRule::Interpolate), &["interpolated"]);
}
