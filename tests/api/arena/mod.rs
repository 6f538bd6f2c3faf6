//! Arenas, and packed trees.

mod model;
mod pack;
mod recurrent;

use axtree::arena::{Arena, Kind, Layout};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close, checkpoint};

#[derive(Clone, Debug, Tree)]
struct Linear {
    weight: NamedArray,
    bias: NamedArray,
}

fn counting(axes: &[(&str, usize)], first: usize) -> NamedArray {
    let values: Vec<f32> = (first..).take(axes.iter().map(|axis| axis.1).product()).map(|x| x as f32).collect();
    NamedArray::from_slice(&values, axes).unwrap()
}

fn linear() -> Linear {
    Linear { weight: counting(&[("in", 2), ("out", 2)], 1), bias: counting(&[("out", 2)], 5) }
}

fn layout() -> Result<Layout> {
    Layout::new()
        .add("parameters.first", Kind::fixed(), &linear())?
        .add("state", Kind::time(1), &linear().bias)?
        .add("gradients.first", Kind::fixed().backward(), &linear())?
        .add("parameters.scale", Kind::fixed(), &NamedArray::scalar(0.0f32))?
        .add("lengths", Kind::batch(), &NamedArray::scalar(0))
}

/// Three steps of two sequences, with the parameters 1 to 7.
fn arena() -> Result<Arena> {
    let mut arena = Arena::new(&layout()?, 3, 2)?;
    arena.write("parameters.first", &linear())?;
    arena.write("parameters.scale", &NamedArray::scalar(7.0f32))?;
    arena.write("state", &counting(&[("time", 3), ("batch", 2), ("out", 2)], 10))?;
    Ok(arena)
}

#[track_caller]
fn refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn the_regions_of_a_dtype_share_one_allocation_with_the_parameters_first() -> Result<()> {
    let arena = arena()?;
    let leaves = axtree::tree_leaves_with_paths(&arena)?;
    let described: Vec<String> = leaves.iter().skip(1).map(|(path, leaf)| format!("{path}: {leaf:?}")).collect();
    // 7 parameters, a context row and 3 steps of 2 x 2, and 6 gradients.
    assert_eq!(described, ["buffers.f32: f32[flat=29]", "buffers.i32: i32[flat=2]"]);
    assert_eq!(leaves[1].1.to_vec::<f32>()?[..7], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    Ok(())
}

#[test]
fn a_subtree_is_a_derived_tree_or_one_flat_array() -> Result<()> {
    let mut arena = arena()?;
    assert_close(&arena.read_tree("parameters.first", &linear())?, &linear(), Tolerance::new(0.0, 0.0));
    arena.write_flat("parameters", &(arena.read_flat("parameters")? * 10.0)?)?;
    assert_eq!(arena.read("parameters.first.bias")?.to_vec::<f32>()?, [50.0, 60.0]);
    assert_eq!(arena.read("parameters.scale")?.item::<f32>()?, 70.0);
    Ok(())
}

#[test]
fn a_write_matches_axes_by_name_and_leaves_clones_alone() -> Result<()> {
    let mut arena = arena()?;
    let before = arena.clone();
    arena.write("parameters.first.weight", &counting(&[("out", 2), ("in", 2)], 0))?;
    assert_eq!(arena.read("parameters.first.weight")?.to_vec::<f32>()?, [0.0, 2.0, 1.0, 3.0]);
    assert_eq!(before.read("parameters.first.weight")?.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn a_write_inside_jit_updates_the_donated_buffer() -> Result<()> {
    let step = jit(|arena: &mut Arena| arena.write("state", &(arena.read("state")? + 1.0)?));
    let mut arena = arena()?;
    let text = step.lower(&arena)?.stablehlo()?;
    assert!(text.contains("tensor<29xf32> {tf.aliasing_output = 0"), "{text}");
    assert_eq!(text.matches("dynamic_update_slice").count(), 1);
    step.call(&mut arena)?;
    step.call(&mut arena)?;
    assert_eq!((arena.read("state")?.to_vec::<f32>()?[0], step.traces()), (12.0, 1));
    Ok(())
}

#[test]
fn a_resize_to_the_same_sizes_does_nothing() -> Result<()> {
    let before = arena()?;
    let mut after = before.clone();
    after.resize(3, 2)?;
    assert!(tree_leaves(&before)?.iter().zip(tree_leaves(&after)?).all(|(a, b)| a.shares_memory(b)));
    Ok(())
}

#[test]
fn gradients_flow_through_entries() -> Result<()> {
    let slope = grad(&arena()?, |arena| {
        let mut arena = arena.clone();
        arena.write("parameters.scale", &arena.read("parameters.first.bias")?.square()?.sum(..)?)?;
        arena.read("parameters.scale")
    })?;
    assert_eq!(slope.read_flat("parameters")?.to_vec::<f32>()?, [0.0, 0.0, 0.0, 0.0, 10.0, 12.0, 0.0]);
    Ok(())
}

#[test]
fn an_arena_goes_through_tree_maps_and_checkpoints_with_its_sizes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("arena.safetensors");
    checkpoint::save(&tree_map(&arena()?, |x| x * 2)?, &path)?;
    let loaded = checkpoint::load(&eval_shape(|| Arena::new(&layout()?, 2, 3))?, &path)?;
    assert_eq!((loaded.time(), loaded.batch()), (3, 2));
    assert_close(&loaded.read("state")?, &(arena()?.read("state")? * 2.0)?, Tolerance::new(0.0, 0.0));
    assert_eq!(axtree::cast_floats(&loaded, DType::F64)?.read("parameters.scale")?.item::<f64>()?, 14.0);
    Ok(())
}

#[test]
fn bad_layouts_are_named() -> Result<()> {
    let add = |path, kind, shape: &dyn Tree| layout()?.add(path, kind, shape);
    let scalar = NamedArray::scalar(0);
    refused(add("state", Kind::fixed(), &scalar), "there is an entry `state` already");
    refused(add("state.inner", Kind::fixed(), &scalar), "`state` is an entry, so it cannot hold `state.inner`");
    refused(add("parameters", Kind::fixed(), &scalar), "`parameters` holds other entries");
    refused(add("a..b", Kind::fixed(), &scalar), "the path `a..b` has an empty name");
    refused(add("x", Kind::time(0), &counting(&[("batch", 1)], 0)), "its kind adds `batch`");
    refused(add("key", Kind::fixed(), &Key::new(0)), "`key` is a key");
    refused(Arena::new(&add("x", Kind::time(usize::MAX), &scalar)?, 1, 2), "too large for any device");
    Ok(())
}

#[test]
fn bad_paths_and_shapes_are_named_and_change_nothing() -> Result<()> {
    let mut arena = arena()?;
    refused(arena.read("parameters.frist.bias"), "no entry `parameters.frist.bias`; `parameters` holds first, scale");
    refused(arena.read("stat"), "the layout holds parameters, state, gradients, lengths");
    refused(arena.read("parameters"), "`parameters` is a subtree, not an entry");
    refused(arena.read_with_context("lengths"), "`lengths` has no time");
    refused(arena.read_flat(""), "`parameters.first.weight` is f32 and `lengths` is i32");
    refused(arena.write("lengths", &counting(&[("batch", 2)], 0)), "expected i32[batch=2], found f32[batch=2]; cast");
    refused(arena.write_flat("parameters", &counting(&[("flat", 6)], 0)), "expected f32[flat=7], found f32[flat=6]");
    let half_right = Linear { weight: counting(&[("in", 2), ("out", 2)], 0), bias: counting(&[("out", 3)], 0) };
    refused(arena.write("parameters.first", &half_right), "entry `parameters.first.bias`: expected f32[out=2]");
    refused(arena.resize(usize::MAX, 2), "too large for any device");
    refused(
        arena.apply_context(&Arena::new(&layout()?, 3, 5)?.take_context()?),
        "at `state`: expected f32[time=1, batch=2",
    );
    refused(arena.apply_context(&Arena::new(&Layout::new(), 3, 2)?.take_context()?), "no rows for `state`");
    refused(resize_axis(&arena, "arena_time", 9, Fill::zeros())?.read("state"), "but their buffer has 29");
    assert_close(&arena, &self::arena()?, Tolerance::new(0.0, 0.0));
    Ok(())
}
