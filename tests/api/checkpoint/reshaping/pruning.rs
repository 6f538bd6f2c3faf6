use axtree::__private::Remedy;
use axtree::checkpoint::{Change, Ranking, Resize, resize};
use serde_json::json;

use super::super::fixture::{Folder, llama};
use super::super::{refused, resized, to};
use super::{config, down, floats, stack, up};

fn per_layer(axis: &str, lists: &[&[usize]]) -> Resize {
    let runs = lists.iter().map(|list| list.iter().map(|&entry| entry..entry + 1).collect());
    Resize::new().axis(axis, Change::KeepPerLayer(runs.enumerate().collect()))
}

/// Two layers of three experts. All weights of an expert, and its row of the router, are its number in `sizes`.
fn mixtral(sizes: [[f32; 3]; 2]) -> Folder {
    let mut tensors = Vec::new();
    for (layer, sizes) in sizes.iter().enumerate() {
        let module = format!("model.layers.{layer}.block_sparse_moe");
        tensors.push(floats(&format!("{module}.gate.weight"), &[3, 2], sizes.map(|size| [size; 2]).as_flattened()));
        let expert = |(number, &size)| floats(&format!("{module}.experts.{number}.w2.weight"), &[2, 3], &[size; 6]);
        tensors.extend(sizes.iter().enumerate().map(expert));
    }
    Folder::new(config("mixtral", 2), &tensors).with_setting("num_local_experts", json!(3))
}

#[test]
fn each_layer_keeps_what_its_list_says() {
    let (output, _) = resized(&stack("llama", &[1.0, 1.0]), &per_layer("mlp", &[&[2, 0], &[1, 2]]));
    assert_eq!([output.floats(&up(0)), output.floats(&up(1))], [[5.0, 6.0, 1.0, 2.0], [4.0, 5.0, 6.0, 7.0]]);
    assert_eq!(output.json("config.json")["intermediate_size"], 2);
}

#[test]
fn lists_that_the_config_cannot_express_are_refused() {
    let source = stack("llama", &[1.0, 1.0]);
    refused(&source, &per_layer("mlp", &[&[0, 1], &[1]]), &["layer 0 keeps 2", "layer 1 keeps 1"]);
    refused(&source, &per_layer("mlp", &[&[0]]), &["layer 1 has `mlp`, but no list"]);
    refused(&source, &per_layer("mlp", &[&[0], &[0], &[0]]), &["do not exist", ": 2"]);
    refused(&source, &per_layer("mlp", &[&[0], &[3]]), &["layer 1", "there is no entry 3"]);
    refused(&source, &per_layer("mlp", &[&[0, 0], &[1, 2]]), &["layer 0", "kept twice"]);
    refused(&source, &per_layer("mlp", &[]), &["at least one"]);
    refused(&source, &per_layer("embed", &[&[0], &[1]]), &["cannot differ by layer"]);
    refused(llama(), &per_layer("head", &[&[0, 1], &[0, 2]]), &["layer 0 need 1 of `kv_head`", "layer 1 need 2"]);
}

#[test]
fn magnitude_is_the_product_of_what_goes_in_and_what_comes_out() {
    // The rows going in grow with their number. In layer 1 nothing comes out of the last.
    let source =
        stack("llama", &[1.0, 1.0]).with_tensors(&[floats(&down(1), &[2, 3], &[9.0, 1.0, 0.0, 9.0, 1.0, 0.0])]);
    let (output, _) = resized(&source, &to("mlp", 1).by(Ranking::Magnitude));
    assert_eq!([output.floats(&up(0)), output.floats(&up(1))], [[5.0, 6.0], [2.0, 3.0]]);
}

#[test]
fn a_unit_goes_by_its_largest_weight_in_all_tiles_of_a_large_tensor() {
    let (width, name) = (600_000, "model.layers.0.mlp.down_proj.weight");
    let mut values = vec![0.0; width * 3];
    (values[0], values[width * 3 - 2], values[2], values[width * 3 - 1]) = (1.0, 1.2, 1.0, 1.0);
    let source = Folder::new(config("llama", 1), &[floats(name, &[width, 3], &values)])
        .with_setting("hidden_size", json!(width));
    let kept = resized(&source, &to("mlp", 1).by(Ranking::Magnitude)).0.floats(name);
    assert_eq!([kept[0], kept[width - 1]], [0.0, 1.2]);
}

#[test]
fn magnitude_needs_a_private_axis_that_shrinks_and_finite_weights() {
    let (source, by) = (stack("llama", &[1.0, f32::NAN]), |request: Resize| request.by(Ranking::Magnitude));
    refused(&source, &by(to("mlp", 4)), &["nothing to choose"]);
    refused(&source, &by(to("layer", 1)), &["`layer` cannot be pruned"]);
    refused(&source, &by(to("mlp", 2)), &["layers.1.mlp.down_proj", "not finite"]);
}

#[test]
fn keys_are_pooled_with_their_neighbours_or_repeated() {
    let keys = |output: &Folder| output.floats("model.layers.0.self_attn.k_proj.bias");
    let (pooled, report) = resized(&llama(), &to("kv_head", 1));
    assert_eq!((keys(&pooled), report.warnings.len()), (vec![1.5, 2.5, 3.5], 1));
    assert_eq!(pooled.json("config.json")["num_key_value_heads"], 1);
    let (repeated, report) = resized(&llama(), &to("kv_head", 4));
    assert_eq!(keys(&repeated), [0.0, 1.0, 2.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 3.0, 4.0, 5.0]);
    assert_eq!(report.warnings, [""; 0]);
    refused(llama(), &to("kv_head", 3), &["from 2 to 3", "1, 2, 4"]);
    refused(llama(), &to("kv_head", 1).axis("head", Change::To(2)), &["one of them at a time"]);
}

#[test]
fn the_router_keeps_the_rows_of_the_experts_that_stay() {
    let (output, _) = resized(&mixtral([[3.0, 1.0, 2.0], [1.0, 2.0, 3.0]]), &to("expert", 2).by(Ranking::Magnitude));
    for (layer, [first, second]) in [[3.0, 2.0], [2.0, 3.0]].into_iter().enumerate() {
        let own = |name: &str| output.floats(&format!("model.layers.{layer}.block_sparse_moe.{name}.weight"));
        assert_eq!(own("gate"), [first, first, second, second]);
        assert_eq!([own("experts.0.w2"), own("experts.1.w2")], [[first; 6], [second; 6]]);
    }
    assert_eq!(output.tensors().len(), 6);
}

#[test]
fn a_token_cannot_take_more_experts_than_there_are() {
    let source = mixtral([[1.0; 3]; 2]);
    assert_eq!(resize(&source, Folder::absent(), &to("expert", 1)).unwrap_err().remedy(), Some(Remedy::TopK));
    assert_eq!(resized(&source, &to("expert", 1).top_k(1)).0.json("config.json")["num_experts_per_tok"], 1);
    assert_eq!(resized(&source, &Resize::new().top_k(3)).0.json("config.json")["num_experts_per_tok"], 3);
    refused(&source, &Resize::new().top_k(4), &["from 1 to 3"]);
    refused(llama(), &Resize::new().top_k(1), &["does not state a number of experts"]);
}
