//! Shards, saves in the background, and loading with no template.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use axtree::checkpoint::{SaveOptions, load_all, save_in_background, save_with};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{Lm, assert_fails, counting, floats};

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn in_shards(bytes: u64) -> SaveOptions {
    SaveOptions::new().shard_bytes(bytes)
}

#[test]
fn shards_are_filled_in_order_and_listed_in_an_index() -> Result<()> {
    let (root, model) = (tempdir().unwrap(), Lm::new());
    let folder = root.path().join("model");
    // The table has 40 bytes, each of the three weights 16, and each bias 8.
    save_with(&model, &folder, &in_shards(32))?;
    let shard = |number: usize| format!("model-0000{number}-of-00004.safetensors");
    let places = [
        ("embed", 1),
        ("blocks.0.weight", 2),
        ("blocks.1.weight", 2),
        ("blocks.2.weight", 3),
        ("blocks.0.bias", 3),
        ("blocks.1.bias", 3),
        ("blocks.2.bias", 4),
    ];
    let index: Value = serde_json::from_slice(&fs::read(folder.join("model.safetensors.index.json")).unwrap()).unwrap();
    let weight_map = BTreeMap::from(places.map(|(name, number)| (name, shard(number))));
    assert_eq!(index, json!({ "metadata": { "total_size": 112 }, "weight_map": weight_map }));
    let third = fs::read(folder.join(shard(3))).unwrap();
    let weight = SafeTensors::deserialize(&third).unwrap().tensor("blocks.2.weight").unwrap();
    assert_eq!(weight.data(), bytemuck::cast_slice::<_, u8>(&floats(&model.blocks.stacked().weight)[8..]));
    assert_close(&checkpoint::load(&eval_shape(|| Lm::init(&Key::new(1)))?, &folder)?, &model, Tolerance::EXACT);

    let grown = root.path().join("grown");
    checkpoint::resize(&folder, &grown, &checkpoint::Resize::new().axis("vocab", checkpoint::Change::To(9)))?;
    assert_eq!(checkpoint::load(&model, &grown)?.vocab.size(), 9);
    Ok(())
}

#[test]
fn shards_replace_earlier_shards_and_nothing_else() -> Result<()> {
    let (root, model) = (tempdir().unwrap(), Lm::new());
    let (folder, file) = (root.path().join("model"), root.path().join("file"));
    save_with(&model, &folder, &in_shards(32))?;
    save_with(&model, &folder, &in_shards(112))?;
    assert_eq!(names_in(&folder), ["model.safetensors"]);

    [folder.join("notes.txt"), file.clone()].iter().for_each(|path| fs::write(path, "mine").unwrap());
    assert_fails(save_with(&model, &folder, &in_shards(32)), ErrorKind::Io, &["`notes.txt`", "left as it is"]);
    assert_fails(save_with(&model, &file, &in_shards(32)), ErrorKind::InvalidArgument, &["is not a folder"]);
    assert_fails(
        save_with(&model, root.path().join("new"), &in_shards(0)),
        ErrorKind::InvalidArgument,
        &["at least 1"],
    );
    assert_eq!([names_in(root.path()), names_in(&folder)], [["file", "model"], ["model.safetensors", "notes.txt"]]);
    Ok(())
}

#[test]
fn two_leaves_of_one_name_are_refused_in_different_shards_too() {
    let leaf = |name| BTreeMap::from([(name, counting(&[("i", 2)]))]);
    let (root, tree) = (tempdir().unwrap(), BTreeMap::from([("a", leaf("b.c")), ("a.b", leaf("c"))]));
    assert_fails(save_with(&tree, root.path().join("out"), &in_shards(1)), ErrorKind::Checkpoint, &["`a.b.c`"]);
}

#[test]
fn a_save_in_the_background_has_the_values_of_its_start_and_a_later_save_wins() -> Result<()> {
    let (root, size) = (tempdir().unwrap(), 3 << 20);
    let step = jit(|x: &mut NamedArray| (&*x + 1.0).map(|next| *x = next));
    let (mut x, mut savings) = (NamedArray::from_vec(vec![0.0f32; size], [("i", size)])?, Vec::new());
    for name in ["first", "second", "second"] {
        savings.push(save_in_background(&vec![x.clone()], root.path().join(name), &SaveOptions::new())?);
        step.call(&mut x)?;
    }
    checkpoint::save(&vec![NamedArray::scalar(3.0f32)], root.path().join("second"))?;
    savings.into_iter().try_for_each(|saving| saving.wait())?;
    assert!(load_all(root.path().join("first"))?["0"].to_host()?.as_bytes() == vec![0; 4 * size]);
    assert_eq!(floats(&load_all(root.path().join("second"))?["0"]), [3.0]);
    Ok(())
}

#[test]
fn a_save_in_the_background_that_cannot_be_done_says_so_and_leaves_nothing() -> Result<()> {
    let (root, model, options) = (tempdir().unwrap(), Lm::new(), SaveOptions::new());
    assert_fails(save_in_background(&model, root.path(), &options), ErrorKind::InvalidArgument, &["is a folder"]);
    let shapes = eval_shape(|| Lm::init(&Key::new(0)))?;
    assert_fails(save_in_background(&shapes, root.path().join("out"), &options), ErrorKind::NoValues, &["`embed`"]);

    // What is at the path is looked at only when the finished file is given its name.
    let socket = root.path().join("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_fails(save_in_background(&model, &socket, &options)?.wait(), ErrorKind::Io, &["is not a file"]);
    assert_eq!(names_in(root.path()), ["socket"]);
    Ok(())
}

#[test]
fn any_safetensors_file_loads_as_a_map_that_saves_under_the_same_names() -> Result<()> {
    let root = tempdir().unwrap();
    let (foreign, copy) = (root.path().join("foreign"), root.path().join("copy"));
    let view = |dtype, shape: &[usize], bytes| TensorView::new(dtype, shape.into(), bytes).unwrap();
    let tensors = [
        ("h.0.w", view(Dtype::I16, &[2, 1], &[1, 0, 0xff, 0xff])),
        ("step", view(Dtype::U8, &[], &[9])),
        ("none", view(Dtype::F32, &[0, 3], &[])),
    ];
    safetensors::serialize_to_file(tensors, None, &foreign).unwrap();
    checkpoint::save(&load_all(&foreign)?, &copy)?;
    for path in [&foreign, &copy] {
        let shown: Vec<_> = load_all(path)?.iter().map(|(name, array)| format!("{name} {array}")).collect();
        assert_eq!(shown, ["h.0.w i16[dim0=2, dim1=1] [[1], [-1]]", "none f32[dim0=0, dim1=3] []", "step u8[] 9"]);
    }
    safetensors::serialize_to_file([("scales", view(Dtype::F8_E8M0, &[1], &[0]))], None, &foreign).unwrap();
    assert_fails(load_all(&foreign), ErrorKind::Checkpoint, &["`scales` is F8_E8M0"]);
    Ok(())
}

#[test]
fn a_saved_tree_loads_as_a_map_with_its_axes_and_keys() -> Result<()> {
    let (root, model) = (tempdir().unwrap(), Lm::new());
    save_with(&(model.clone(), Key::new(5)), root.path().join("out"), &in_shards(32))?;
    let all = load_all(root.path().join("out"))?;
    assert_eq!((all.len(), all["1"].dtype()), (8, DType::Key));
    assert_eq!(format!("{:?}", all["0.blocks.2.weight"]), "f32[embed=2, out=2]");
    assert_close(&all["0.embed"], &model.embed, Tolerance::EXACT);
    Ok(())
}
