//! Files in format 1, which every later version must open. They are never regenerated.

use std::path::{Path, PathBuf};

use axtree::checkpoint::{AxisMap, Change, diff, inspect, load, resize};
use axtree::nn::{Embedding, LayerNorm, Linear, RmsNorm};
use axtree::optim::{Adam, Sgd};
use axtree::prelude::*;
use axtree::{Ragged, Tolerance, arena, assert_close};

use super::fixture::{Folder, WEIGHTS};
use super::round_trip::{bytes_of, model};
use super::{refused, to};

fn committed(name: &str) -> PathBuf {
    Path::new("tests/data/format1").join(name)
}

#[test]
fn a_saved_tree_loads_and_resizes() -> Result<()> {
    let template = (model(1, 1), NamedArray::placeholder([("vocab", 1)], DType::BF16)?);
    assert_eq!(bytes_of(&load(&template, committed("tree.safetensors"))?.0), bytes_of(&model(3, 2)));
    let output = Folder::absent();
    resize(committed("tree.safetensors"), &output, &to("vocab", 4))?;
    let (grown, moment) = load(&template, &output)?;
    assert_eq!((grown.vocab.size(), &grown.embed.to_vec::<f32>()?[6..]), (4, &[2.0, 3.0][..]));
    assert_eq!(moment.to_vec::<axtree::bf16>()?, [1.0, 1.0, 1.0, 0.0].map(axtree::bf16::from_f32));
    Ok(())
}

/// One of each of the library's own trees, whose private field names are in users' files too.
fn library_trees() -> Result<impl Tree> {
    let row = NamedArray::arange(("embed", 2), DType::F32)?;
    let table = (row.broadcast([("vocab", 3)])? + 1.0)?;
    let mut linear = Linear::new(table.clone(), Some(table.sum("embed")?), "embed")?;
    let (mut adam, mut sgd) = (Adam::new(0.5).init(&linear)?, Sgd::new(0.25).momentum(0.5).init(&linear)?);
    let grads = linear.clone();
    adam.update(&mut linear, &grads)?;
    sgd.update(&mut linear, &grads)?;
    let layout =
        arena::Layout::new().add("table", arena::Kind::fixed(), &table)?.add("state", arena::Kind::time(1), &row)?;
    let mut arena = arena::Arena::new(&layout, 2, 1)?;
    arena.write("table", &table)?;
    arena.write("state", &row.broadcast([("time", 2), ("batch", 1)])?)?;
    let norms = (LayerNorm::init(("embed", 2), 1e-5)?, RmsNorm::init(("embed", 2), 1e-5)?);
    let layouts =
        (Ragged::from_vecs(&[vec![1, 2], vec![], vec![3]])?, arena.take_context()?, arena, arena::pack(&grads)?);
    Ok((linear, Embedding::new(table, "vocab")?, norms, adam, sgd, layouts))
}

#[test]
fn saved_layers_optimizers_lists_and_arenas_load() -> Result<()> {
    let loaded = load(&eval_shape(library_trees)?, committed("library.safetensors"))?;
    assert_close(&loaded, &library_trees()?, Tolerance::default());
    Ok(())
}

#[test]
fn a_map_with_every_key_resizes_its_model() -> Result<()> {
    let (output, request) = (Folder::absent(), to("position", 3).map(AxisMap::read(committed("map.toml"))?));
    let request = ["vocab", "layer", "head"].iter().fold(request, |request, axis| request.axis(axis, Change::Grow(1)));
    resize(committed("model"), &output, &request)?;
    let expected = serde_json::json!({
        "words": 3, "text": { "length": 4 }, "context": 4, "depth": 2, "heads": 2, "width": 2, "kinds": ["near", "near"],
    });
    assert_eq!(output.json("config.json"), expected);
    assert_eq!([output.floats("net.table"), output.floats("output")], [[1.0, 3.0, 2.0]; 2]);
    assert_eq!(output.floats("net.places"), [9.0, 1.0, 2.0, 1.0]);
    assert_eq!([output.floats("net.block.0.gamma"), output.floats("net.block.1.gamma")], [[1.0, 1.0], [5.0, 6.0]]);
    assert_eq!([output.floats("net.block.0.out"), output.floats("net.block.1.out")], [[7.0, 8.0, 0.0, 0.0], [0.0; 4]]);
    assert_eq!(output.tensors()["net.mask"].bytes, [1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1]);
    Ok(())
}

#[test]
fn a_newer_format_is_refused_clearly() {
    let mut bytes = std::fs::read(committed("tree.safetensors")).unwrap();
    let stated = br#""axtree.format":"1"#;
    let at = bytes.windows(stated.len()).position(|window| window == stated).unwrap();
    bytes[at + stated.len() - 1] = b'2';
    let newer = Folder::absent().with(WEIGHTS, bytes);
    let words = ["format 2", "up to 1", "upgrade axtree"];
    refused(&newer, &to("vocab", 4), &words);
    let errors =
        [load(&(), &newer).unwrap_err(), inspect(&newer, None).unwrap_err(), diff(&newer, &newer).unwrap_err()];
    for error in errors {
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    }
    let error = "format = 3\nsomething_new = true".parse::<AxisMap>().unwrap_err().to_string();
    assert!(["format 3", "up to 2", "upgrade axtree"].iter().all(|word| error.contains(word)), "{error}");
}

#[test]
fn a_map_can_tie_a_tensor_to_a_built_in_one_by_the_dimensions_that_format_1_gave_that() {
    let tied_to_answers = |dims: &str| {
        format!("format = 1\nextends = \"llama\"\ntensors.copy = {{ axes = {dims}, tied = \"qa_outputs.weight\" }}")
            .parse::<AxisMap>()
    };
    tied_to_answers(r#"["2", "embed"]"#).unwrap();
    assert!(tied_to_answers(r#"["label", "embed"]"#).unwrap_err().to_string().contains("with the same axes"));
}
