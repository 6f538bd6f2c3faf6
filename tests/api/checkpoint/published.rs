//! Published weights, into trees of other designs and back.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use axtree::checkpoint::{AxisMap, Layout, LoadOptions, Published};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, bf16};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use tempfile::{TempDir, tempdir};

const MAP: &str = r#"
    format = 1
    prefixes = ["net."]
    [axes]
    vocab = { config = "vocab_size" }
    embed = {}
    head = { config = "heads" }
    head_dim = {}
    qkv = { default = 3 }
    layer = {}
    [tensors]
    "table" = ["vocab", "embed"]
    "output" = { axes = ["vocab", "embed"], tied = "table" }
    "h.{layer}.fused.w" = ["embed", "qkv * head * head_dim"]
    "h.{layer}.mask" = { axes = ["1"], buffer = "zeros" }
"#;

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;
type Fields = BTreeMap<&'static str, NamedArray>;

fn counting(name: &str, shape: &[usize], first: usize) -> (String, (Vec<usize>, Vec<f32>)) {
    (name.into(), (shape.into(), (0..shape.iter().product()).map(|index: usize| (first + index) as f32).collect()))
}

fn write(path: &Path, tensors: &Tensors) {
    let view =
        |(shape, values): &(Vec<usize>, Vec<f32>)| (shape.clone(), bytemuck::cast_slice::<_, u8>(values).to_vec());
    let parts: Vec<_> = tensors.iter().map(|(name, tensor)| (name, view(tensor))).collect();
    let views =
        parts.iter().map(|(name, (shape, bytes))| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn stored(path: &Path, name: &str) -> Vec<f32> {
    let bytes = fs::read(path).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

/// Two layers of width 2, with 2 heads of 2. The output layer's values begin at `output`, and the table's at 0.
fn model(output: usize) -> (TempDir, Published) {
    let folder = tempdir().unwrap();
    let tensors = Tensors::from([
        counting("net.table", &[3, 2], 0),
        counting("output", &[3, 2], output),
        counting("net.h.0.fused.w", &[2, 12], 100),
        counting("net.h.1.fused.w", &[2, 12], 200),
        counting("net.h.0.mask", &[1], 0),
    ]);
    let path = folder.path().join("model");
    fs::create_dir(&path).unwrap();
    write(&path.join("model.safetensors"), &tensors);
    fs::write(path.join("config.json"), r#"{"vocab_size": 3, "heads": 2}"#).unwrap();
    fs::write(path.join("pytorch_model.bin"), "stale").unwrap();
    let published = Published::open_with(&path, &MAP.parse::<AxisMap>().unwrap()).unwrap();
    (folder, published)
}

fn shape(axes: &[(&str, usize)]) -> NamedArray {
    NamedArray::placeholder(axes, DType::F32).unwrap()
}

#[derive(Clone, Debug, Tree)]
struct Mine {
    tokens: NamedArray,
    blocks: Stacked<Fields>,
}

/// The table is transposed, and the fused weight is three, each with its axes in another form.
fn mine() -> (Mine, Layout) {
    let blocks = Fields::from([
        ("query", shape(&[("layer", 2), ("head", 2), ("head_dim", 2), ("embed", 2)])),
        ("key", shape(&[("embed", 2), ("width", 4), ("layer", 2)])),
        ("value", shape(&[("layer", 2), ("embed", 2), ("head_dim", 2), ("head", 2)])),
    ]);
    let mut layout = Layout::new().rename("tokens", "table").axis("width", ["head", "head_dim"]);
    for (index, name) in ["query", "key", "value"].into_iter().enumerate() {
        layout = layout.split(&format!("blocks.{{layer}}.{name}"), "h.{layer}.fused.w", "qkv", index);
    }
    (Mine { tokens: shape(&[("embed", 2), ("vocab", 3)]), blocks: Stacked::new(("layer", 2), blocks).unwrap() }, layout)
}

fn values(array: &NamedArray) -> Vec<i32> {
    array.to_vec::<f32>().unwrap().into_iter().map(|value| value as i32).collect()
}

#[test]
fn tensors_are_renamed_transposed_split_and_merged() -> Result<()> {
    let ((_folder, published), (template, layout)) = (model(0), mine());
    let loaded = published.load(&template, &layout)?;
    let blocks = loaded.blocks.stacked();
    assert_eq!(published.axis("head_dim")?.size(), 2);
    assert_eq!(values(&loaded.tokens), [0, 2, 4, 1, 3, 5]);
    assert_eq!(values(&blocks["query"])[..10], [100, 112, 101, 113, 102, 114, 103, 115, 200, 212]);
    assert_eq!(values(&blocks["key"])[..10], [104, 204, 105, 205, 106, 206, 107, 207, 116, 216]);
    assert_eq!(values(&blocks["value"])[..10], [108, 110, 109, 111, 120, 122, 121, 123, 208, 210]);
    Ok(())
}

#[test]
fn saving_what_was_loaded_gives_the_same_files_less_stale_weights() -> Result<()> {
    let ((folder, published), (template, layout)) = (model(0), mine());
    let (source, output) = (folder.path().join("model"), folder.path().join("out"));
    published.save(&published.load(&template, &layout)?, &layout, &output)?;
    for name in ["model.safetensors", "config.json"] {
        assert_eq!(fs::read(output.join(name)).unwrap(), fs::read(source.join(name)).unwrap());
    }
    assert!(!output.join("pytorch_model.bin").exists());
    Ok(())
}

#[test]
fn saving_a_part_changes_only_its_elements_and_a_tied_copy() -> Result<()> {
    let ((folder, published), (template, layout)) = (model(0), mine());
    let loaded = published.load(&template, &layout)?;
    let (part, _) = partition(&loaded, |path, _| path.ends_with("key") || path.ends_with("tokens"))?;
    let negated =
        |x: &NamedArray| NamedArray::from_slice(&values(x).iter().map(|&x| -x as f32).collect::<Vec<_>>(), x.axes());
    published.save(&tree_map(&part, negated)?, &layout, folder.path().join("out"))?;
    let file = folder.path().join("out/model.safetensors");
    assert_eq!(stored(&file, "net.h.1.fused.w")[2..10], [202.0, 203.0, -204.0, -205.0, -206.0, -207.0, 208.0, 209.0]);
    assert_eq!([stored(&file, "net.table"), stored(&file, "output")], [[0.0, -1.0, -2.0, -3.0, -4.0, -5.0]; 2]);
    Ok(())
}

#[test]
fn an_output_layer_that_differs_from_the_table_is_not_taken_for_tied() {
    let (template, layout) = mine();
    let error = model(50).1.load(&template, &layout).unwrap_err().to_string();
    assert!(error.ends_with("unused: `output`"), "{error}");
}

#[test]
fn one_error_lists_what_is_missing_unused_and_mismatched() {
    let ((_folder, published), (mut template, layout)) = (model(0), mine());
    template.tokens = shape(&[("embed", 2), ("vocab", 4)]);
    let value = template.blocks.stacked_mut().remove("value").unwrap();
    template.blocks.stacked_mut().insert("extra", value);
    let error = published.load(&template, &layout).unwrap_err().to_string();
    let parts = [
        "missing: `blocks.0.extra`, `blocks.1.extra`",
        "a part of `net.h.0.fused.w`",
        "`tokens` is f32[embed=2, vocab=4], but `net.table` is f32[vocab=3, embed=2]",
    ];
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn options_let_a_template_differ_and_a_vec_holds_layers_too() -> Result<()> {
    let (_folder, published) = model(0);
    let half = NamedArray::placeholder([("embed", 2), ("all", 12)], DType::BF16)?;
    let template = (vec![half.clone(), half], NamedArray::scalar(7));
    let layout = Layout::new().rename("0.{layer}", "h.{layer}.fused.w").axis("all", ["qkv", "head", "head_dim"]);
    let options = LoadOptions::new().ignore_unused().keep_missing();
    assert!(published.load_with(&template, &layout, &options).unwrap_err().to_string().contains("`cast_floats`"));
    let (layers, kept) = published.load_with(&template, &layout, &options.cast_floats())?;
    assert_eq!(layers[1].to_vec::<bf16>()?, (200..224).map(|value| bf16::from_f32(value as f32)).collect::<Vec<_>>());
    assert_eq!(kept.item::<i32>()?, 7);
    Ok(())
}

#[test]
fn tensors_of_different_lengths_are_fused_into_one_leaf_and_back() -> Result<()> {
    let folder = tempdir().unwrap();
    let (source, output) = (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
    write(&source, &Tensors::from([counting("q.w", &[2, 3], 0), counting("k.w", &[2, 1], 10)]));
    let (published, layout) = (Published::open(&source)?, Layout::new().fuse("both", &["q", "k"], "out"));
    let template = |size| Fields::from([("both.w", shape(&[("in", 2), ("out", size)]))]);
    let loaded = published.load(&template(4), &layout)?;
    assert_eq!(values(&loaded["both.w"]), [0, 1, 2, 10, 3, 4, 5, 11]);
    published.save(&loaded, &layout, &output)?;
    assert_eq!(fs::read(output).unwrap(), fs::read(source).unwrap());
    assert!(published.load(&template(5), &layout).unwrap_err().to_string().contains("its tensors add up to out=4"));
    Ok(())
}

#[test]
fn a_tensor_of_many_slabs_is_transposed_whole() -> Result<()> {
    let folder = tempdir().unwrap();
    let (source, output) = (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
    let (outer, rows, columns) = (2, 301, 500);
    write(&source, &Tensors::from([counting("w", &[outer, rows * columns], 0)]));
    let map = "format = 1\naxes = { a = {}, b = { default = 301 }, c = {} }\ntensors = { w = ['a', 'b * c'] }";
    let (published, layout) = (Published::open_with(&source, &map.parse()?)?, Layout::new().rename("", "w"));
    let loaded = published.load(&shape(&[("c", columns), ("a", outer), ("b", rows)]), &layout)?;
    let expected = (0..columns).flat_map(|c| (0..outer * rows).map(move |ab| (ab * columns + c) as i32));
    assert!(values(&loaded).into_iter().eq(expected));
    published.save(&loaded, &layout, &output)?;
    assert!(fs::read(output).unwrap() == fs::read(source).unwrap());
    Ok(())
}

#[test]
fn a_save_that_would_lose_something_writes_nothing() -> Result<()> {
    let ((folder, published), (template, layout)) = (model(0), mine());
    let (loaded, output) = (published.load(&template, &layout)?, folder.path().join("out"));
    let refusal = |tree: &dyn Tree, layout: &Layout| published.save(tree, layout, &output).unwrap_err().to_string();
    assert!(refusal(&template, &layout).contains("no values"));
    assert!(refusal(&loaded, &Layout::new()).contains("missing: `tokens`"));
    let twice = Layout::new().rename("0", "table").rename("1", "table");
    assert!(refusal(&[loaded.tokens.clone(), loaded.tokens.clone()], &twice).contains("several leaves: `net.table`"));
    assert!(refusal(&loaded, &Layout::new().rename("a.{layer}", "b")).contains("same placeholders"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert_eq!(published.save(&loaded, &layout, folder.path().join("model")).unwrap_err().kind(), ErrorKind::Io);
    Ok(())
}

#[test]
fn an_entry_that_two_leaves_take_does_not_make_up_for_one_that_none_takes() -> Result<()> {
    let (folder, published) = model(0);
    let part = shape(&[("embed", 2), ("head", 2), ("head_dim", 2)]);
    let template = vec![[part.clone(), part.clone(), part]; 2];
    let layout = |entries: [usize; 3]| {
        let split = |layout: Layout, (leaf, entry)| {
            layout.split(&format!("{{layer}}.{leaf}"), "h.{layer}.fused.w", "qkv", entry)
        };
        entries.into_iter().enumerate().fold(Layout::new(), split)
    };
    let error = published.load(&template, &layout([0, 0, 2])).unwrap_err().to_string();
    assert!(error.contains("a part of `net.h.0.fused.w`"), "{error}");

    let loaded = published.load_with(&template, &layout([0, 1, 2]), &LoadOptions::new().ignore_unused())?;
    let error = published.save(&loaded, &layout([0, 0, 2]), folder.path().join("out")).unwrap_err().to_string();
    assert!(error.contains("several leaves: `net.h.0.fused.w`, `net.h.1.fused.w`"), "{error}");
    Ok(())
}

#[test]
fn a_model_in_shards_is_loaded_and_saved_shard_for_shard() -> Result<()> {
    let ((folder, whole), (template, layout)) = (model(0), mine());
    let (source, output) = (folder.path().join("shards"), folder.path().join("out"));
    // The stack and the tied pair each span both shards.
    let shards = [
        ("model-00001-of-00002.safetensors", [("net.table", [3, 2], 0), ("net.h.1.fused.w", [2, 12], 200)]),
        ("model-00002-of-00002.safetensors", [("output", [3, 2], 0), ("net.h.0.fused.w", [2, 12], 100)]),
    ];
    fs::create_dir(&source).unwrap();
    let mut places = BTreeMap::new();
    for (file, tensors) in shards {
        write(&source.join(file), &tensors.map(|(name, shape, first)| counting(name, &shape, first)).into());
        places.extend(tensors.map(|(name, ..)| (name, file)));
    }
    let index = "model.safetensors.index.json";
    fs::write(source.join(index), serde_json::json!({ "weight_map": places }).to_string()).unwrap();
    fs::write(source.join("pytorch_model.bin.index.json"), "stale").unwrap();
    fs::copy(folder.path().join("model/config.json"), source.join("config.json")).unwrap();

    let published = Published::open_with(&source, &MAP.parse()?)?;
    let loaded = published.load(&template, &layout)?;
    assert_close(&loaded, &whole.load(&template, &layout)?, Tolerance::EXACT);

    published.save(&tree_map(&loaded, |x| x + 1000)?, &layout, &output)?;
    for (file, tensors) in shards {
        for (name, shape, first) in tensors {
            assert_eq!(stored(&output.join(file), name), counting(name, &shape, first + 1000).1.1, "{name}");
        }
    }
    assert_eq!(fs::read(output.join(index)).unwrap(), fs::read(source.join(index)).unwrap());
    assert_eq!(fs::read_dir(&output).unwrap().count(), 4);
    Ok(())
}

#[test]
fn with_no_map_a_dimension_is_split_among_the_leafs_axes_in_their_order() -> Result<()> {
    let folder = tempdir().unwrap();
    let (source, output) = (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
    write(&source, &Tensors::from([counting("w", &[6, 4], 0)]));
    let (published, layout) = (Published::open(&source)?, Layout::new().rename("", "w"));
    let loaded = published.load(&shape(&[("head", 2), ("head_dim", 3), ("pair", 2), ("half", 2)]), &layout)?;
    assert!(values(&loaded).into_iter().eq(0..24));
    published.save(&loaded, &layout, &output)?;
    assert_eq!(fs::read(output).unwrap(), fs::read(source).unwrap());
    // These have 24 elements too, but not within the stored dimensions.
    for axes in [&[("embed", 4), ("head", 2), ("head_dim", 3)][..], &[("a", 3), ("b", 8)], &[("all", 24)]] {
        assert!(published.load(&shape(axes), &layout).unwrap_err().to_string().contains("`w` is f32[6, 4]"));
    }
    Ok(())
}

#[test]
fn a_layout_names_stored_axes_as_a_map_would() -> Result<()> {
    let ((folder, mapped), (template, layout)) = (model(0), mine());
    let unmapped = Published::open(folder.path().join("model/model.safetensors"))?;
    let query = Stacked::new(("layer", 2), template.blocks.stacked()["query"].clone())?;
    let split = || Layout::new().split("{layer}", "net.h.{layer}.fused.w", "qkv", 0);
    let load = |layout: Layout| unmapped.load_with(&query, &layout, &LoadOptions::new().ignore_unused());
    let loaded =
        load(split().stored_axes("w", ["embed"]).stored_axes("fused.w", ["embed", "qkv", "head", "head_dim"]))?;
    assert_close(loaded.stacked(), &mapped.load(&template, &layout)?.blocks.stacked()["query"], Tolerance::EXACT);

    let refusal = |ending, axes: &[&str]| load(split().stored_axes(ending, axes)).unwrap_err().to_string();
    assert!(refusal("used.w", &["embed"]).contains("has a name that ends with that"));
    assert!(refusal("w", &["qkv", "embed", "head", "head_dim"]).contains("[2, 12], which does not split into [qkv=3,"));
    assert!(
        refusal("w", &["embed", "qkv", "heads", "head_dim"]).contains("the axes `qkv`, `heads`, which the leaf lacks")
    );
    assert!(refusal("w", &["embed", "qkv", "head", "head"]).contains("twice"));
    Ok(())
}
