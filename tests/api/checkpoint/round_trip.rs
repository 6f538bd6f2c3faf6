//! `save` and `load`.

use std::collections::BTreeMap;

use axtree::checkpoint::{LoadOptions, load, load_with, save};
use axtree::prelude::*;
use axtree::{ErrorKind, bf16, f16};
use safetensors::SafeTensors;

#[derive(Clone, Tree)]
pub struct Model {
    pub vocab: Axis,
    pub embed: NamedArray,
    pub blocks: Stacked<BTreeMap<String, NamedArray>>,
    pub key: Key,
}

pub fn counting(axes: &[(&str, usize)]) -> NamedArray {
    let values: Vec<f32> = (0..axes.iter().map(|axis| axis.1).product()).map(|n: usize| n as f32).collect();
    NamedArray::from_slice(&values, axes).unwrap()
}

pub fn model(vocab: usize, layers: usize) -> Model {
    let block = BTreeMap::from([("w".to_owned(), counting(&[("layer", layers), ("embed", 2)]))]);
    Model {
        vocab: Axis::new("vocab", vocab),
        embed: counting(&[("vocab", vocab), ("embed", 2)]),
        blocks: Stacked::new(("layer", layers), block).unwrap(),
        key: Key::new(7 << 32 | 9),
    }
}

pub fn bytes_of(tree: &impl Tree) -> Vec<(String, Vec<u8>)> {
    let leaf = |leaf: &NamedArray| (format!("{leaf:?}"), leaf.to_host().unwrap().as_bytes().to_vec());
    tree_leaves(tree).unwrap().iter().map(|own| leaf(own)).collect()
}

#[test]
fn every_dtype_comes_back_bit_for_bit() -> Result<()> {
    macro_rules! arrays {
        ($($values:expr),*) => { vec![$(NamedArray::from_slice(&$values, [("x", 3)])?),*] };
    }
    let mut tree = arrays!([true, false, true], [i8::MIN, 0, 1], [i16::MIN, 0, 1], [i32::MIN, 0, 1], [i64::MIN, 0, 1]);
    tree.extend(arrays!([u8::MAX, 0, 1], [u16::MAX, 0, 1], [u32::MAX, 0, 1], [u64::MAX, 0, 1]));
    tree.extend(arrays!([0x7e01, 0x8000, 1].map(f16::from_bits), [0x7fc1, 0x8000, 1].map(bf16::from_bits)));
    tree.extend(arrays!([0x7fa0_0001, 1 << 31, 1].map(f32::from_bits), [u64::MAX, 1 << 63, 1].map(f64::from_bits)));
    tree.extend([NamedArray::scalar(-0.0f32), counting(&[("x", 3), ("none", 0)]), counting(&[("long", 600_000)])]);
    let (folder, tree) = (tempfile::tempdir().unwrap(), (tree, Key::new(u64::MAX - 1)));
    let path = folder.path().join("new folder/tree.safetensors");
    save(&tree, &path)?;
    assert!(bytes_of(&load(&tree, &path)?) == bytes_of(&tree));
    assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
    Ok(())
}

#[test]
fn another_reader_sees_nested_stacks_layer_by_layer() -> Result<()> {
    let leaf = counting(&[("embed", 2), ("expert", 3), ("layer", 2)]);
    let tree = BTreeMap::from([("{a}", Stacked::new(("layer", 2), Stacked::new(("expert", 3), leaf)?)?)]);
    let file = tempfile::NamedTempFile::new().unwrap();
    save(&tree, file.path())?;
    let bytes = std::fs::read(file.path()).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(stored.len(), 6);
    assert_eq!(stored.tensor("{a}.1.2").unwrap().data(), [5f32.to_le_bytes(), 11f32.to_le_bytes()].concat());
    assert_eq!(bytes_of(&load(&tree, file.path())?), bytes_of(&tree));
    Ok(())
}

#[test]
fn sizes_follow_the_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    for layers in [0, 3] {
        save(&(model(5, layers), Axis::new("position", 64)), file.path())?;
        let template = (eval_shape(|| Ok(model(2, 1)))?, Axis::new("position", 8));
        let (loaded, position) = load(&template, file.path())?;
        assert_eq!((loaded.vocab.size(), loaded.blocks.axis().size(), position.size()), (5, layers, 64));
        assert_eq!(bytes_of(&loaded), bytes_of(&model(5, layers)));
    }
    Ok(())
}

#[test]
fn one_error_lists_missing_unused_and_mismatched_tensors() -> Result<()> {
    let (x, y, file) = (counting(&[("x", 2)]), counting(&[("y", 2)]), tempfile::NamedTempFile::new().unwrap());
    save(&BTreeMap::from([("old", x.clone()), ("both", x.clone())]), file.path())?;
    let error = load(&BTreeMap::from([("new", x.clone()), ("both", y)]), file.path()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint);
    let faults = "missing: `new`; unused: `old`; mismatched: `both` is f32[x=2], not f32[y=2]";
    assert!(error.to_string().ends_with(faults), "{error}");

    let template = BTreeMap::from([("new", x), ("both", NamedArray::placeholder([("x", 2)], DType::F64)?)]);
    let lenient = LoadOptions::new().ignore_unused().keep_missing();
    assert!(load_with(&template, file.path(), &lenient).unwrap_err().to_string().contains("not f64[x=2]"));
    let loaded = load_with(&template, file.path(), &lenient.cast_floats())?;
    assert_eq!(loaded["both"].to_vec::<f64>()?, [0.0, 1.0]);
    assert!(loaded["new"].shares_memory(&template["new"]));
    Ok(())
}

#[test]
fn a_part_is_saved_without_its_holes() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let split = |model: &Model| partition(model, |path, _| path.starts_with("embed"));
    save(&split(&model(5, 2))?.0, file.path())?;
    assert_eq!(SafeTensors::deserialize(&std::fs::read(file.path()).unwrap()).unwrap().names(), ["embed"]);
    let loaded = load(&split(&model(2, 2))?.0, file.path())?;
    assert_eq!(bytes_of(&combine(&loaded, &split(&model(5, 2))?.1)?), bytes_of(&model(5, 2)));
    Ok(())
}

#[test]
fn a_tree_that_cannot_be_saved_leaves_the_earlier_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    save(&model(2, 2), file.path())?;
    let before = std::fs::read(file.path()).unwrap();

    let mut flat = model(2, 2);
    flat.blocks.stacked_mut().insert("w".into(), counting(&[("embed", 2)]));
    assert_eq!(save(&flat, file.path()).unwrap_err().path(), Some("blocks.w"));
    let shapes = vec![NamedArray::placeholder([("x", 2)], DType::F32)?];
    assert_eq!(save(&shapes, file.path()).unwrap_err().kind(), ErrorKind::NoValues);
    let one = |key| BTreeMap::from([(key, counting(&[("x", 1)]))]);
    let clash = BTreeMap::from([("a", one("b.c")), ("a.b", one("c"))]);
    assert!(save(&clash, file.path()).unwrap_err().to_string().contains("under the name `a.b.c`"));
    assert_eq!(std::fs::read(file.path()).unwrap(), before);
    Ok(())
}

#[test]
fn loading_a_field_of_a_saved_tree_names_the_prefix_that_is_missing() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (file, model) = (folder.path().join("run.safetensors"), BTreeMap::from([("bias", NamedArray::scalar(1.0f32))]));
    checkpoint::save(&BTreeMap::from([("model", model.clone())]), &file)?;
    let error = checkpoint::load_with(&model, &file, &LoadOptions::new().ignore_unused()).unwrap_err().to_string();
    assert!(error.contains("missing: `bias`; the file has `model.bias`, with a prefix"), "{error}");
    Ok(())
}
