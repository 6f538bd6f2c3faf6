//! `resize_axis`, beyond what Haliax does.

use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, cast_floats};
use proptest::prelude::*;

use crate::common::*;

#[test]
fn axis_fields_follow_and_other_leaves_are_shared() -> Result<()> {
    let model = Lm::new();
    let grown = resize_axis(&model, "vocab", 8, Fill::mean())?;
    assert_eq!((grown.vocab, grown.embed.axis("vocab")?.size()), (Axis::new("vocab", 8), 8));
    assert!(grown.blocks.stacked().weight.shares_memory(&model.blocks.stacked().weight));
    assert!(resize_axis(&model, "vocab", 5, Fill::mean())?.embed.shares_memory(&model.embed));
    Ok(())
}

#[test]
fn the_layer_axis_of_a_stack_grows_and_shrinks() -> Result<()> {
    let model = Lm::new();
    let mut layers = model.blocks.unstack()?;
    assert_close(
        &resize_axis(&model, "layer", 2, Fill::mean())?.blocks.unstack()?,
        &layers[..2].to_vec(),
        Tolerance::EXACT,
    );
    layers.push(tree_map(&layers[0], NamedArray::zeros_like)?);
    assert_close(&resize_axis(&model, "layer", 4, Fill::zeros())?.blocks.unstack()?, &layers, Tolerance::EXACT);
    Ok(())
}

#[test]
fn it_works_inside_jit_on_shapes_and_on_parts() -> Result<()> {
    let grow = |model: &Lm, key: &Key| resize_axis(model, "vocab", 9, Fill::truncated_normal(key));
    let (model, key) = (Lm::new(), Key::new(1));
    let eager = grow(&model, &key)?;
    assert_close(&jit(grow).call(&model, &key)?, &eager, Tolerance::default());

    let shapes = grow(&eval_shape(|| Ok(model.clone()))?, &key)?;
    assert!(shapes.embed.is_placeholder());
    assert_eq!(axtree::tree_structure(&shapes)?, axtree::tree_structure(&eager)?);

    let parts = resize_axis(&partition(&model, |path, _| path.ends_with("bias"))?, "vocab", 9, Fill::mean())?;
    assert_close(&combine(&parts.0, &parts.1)?, &resize_axis(&model, "vocab", 9, Fill::mean())?, Tolerance::EXACT);
    Ok(())
}

#[test]
fn fills_are_constants_functions_or_chosen_by_path() -> Result<()> {
    let x = array(&[1.0f32, 3.0], [("i", 2)]);
    let fill = Fill::by_path(|path| match path.to_string().as_str() {
        "0" => Fill::mean(),
        "1" => Fill::with(|old, added| old.take("i", 1)? + NamedArray::arange(added, old.dtype())),
        _ => Fill::constant(-7.0),
    });
    let grown = resize_axis(&(x.clone(), x.clone(), x.cast(DType::I8)?), "i", 4, fill)?;
    assert_eq!((floats(&grown.0), floats(&grown.1)), (vec![1.0, 3.0, 2.0, 2.0], vec![1.0, 3.0, 3.0, 4.0]));
    assert_eq!(grown.2.to_vec::<i8>()?, [1, 3, -7, -7]);
    let misfit = resize_axis(&x, "i", 3, Fill::with(|old, _| Ok(old.clone())));
    assert_fails(misfit, ErrorKind::Axis, &["f32[i=2]", "f32[i=1]"]);
    Ok(())
}

#[test]
fn several_names_are_resized_at_once() -> Result<()> {
    let square = array(&[1.0f32, 3.0, 5.0, 7.0], [("embed", 2), ("embed_out", 2)]);
    let grown = resize_axis(&square, ["embed", "embed_out"], 3, Fill::mean())?;
    assert_eq!(floats(&grown), [1.0, 3.0, 2.0, 5.0, 7.0, 6.0, 3.0, 5.0, 4.0]);
    Ok(())
}

#[test]
fn statistics_of_bf16_are_taken_in_f32() -> Result<()> {
    let x = NamedArray::full([("i", 1000)], DType::BF16, 3.0)?;
    let grown = resize_axis(&x, "i", 1001, Fill::truncated_normal(&Key::new(0)))?;
    assert_eq!(grown.to_vec::<axtree::bf16>()?[1000].to_f32(), 3.0);
    Ok(())
}

#[test]
fn the_statistics_of_long_axes_are_those_of_f64_arithmetic() -> Result<()> {
    // Far from zero, with one wild row: sums of squares about any one row would cancel badly.
    for axes in [[("vocab", 4099), ("embed", 130)], [("embed", 130), ("vocab", 4099)]] {
        let noise = random::normal(&Key::new(2), axes, DType::F32)?;
        let x = (noise + 1000.0)?.update_slice([("vocab", 0)], &NamedArray::scalar(900.0f32))?;
        let key = Key::new(3);
        let added = resize_axis(&x, "vocab", 4101, Fill::truncated_normal(&key))?.slice("vocab", 4099..)?;
        let (wide, noise) = (x.cast(DType::F64)?, random::truncated_normal(&key, added.axes(), DType::F32, -2.0..2.0)?);
        let expected = ((noise.cast(DType::F64)? * wide.std("vocab", 0))? + wide.mean("vocab"))?;
        assert_close(&added.cast(DType::F64)?, &expected, Tolerance::new(2e-3, 0.0));
    }
    Ok(())
}

#[test]
fn bad_requests_name_their_cause() {
    let model = Lm::new();
    let missing = resize_axis(&model, "vocb", 8, Fill::mean());
    assert_fails(missing, ErrorKind::Axis, &["resize_axis: no axis `vocb`; the tree has vocab, embed, layer, out"]);
    let mismatched = (counting(&[("vocab", 16)]), vec![counting(&[("vocab", 13)])]);
    assert_fails(
        resize_axis(&mismatched, "vocab", 20, Fill::mean()),
        ErrorKind::Axis,
        &["`1.0` has vocab=13", "`0` has vocab=16"],
    );
    let counts = vec![array(&[1, 2], [("vocab", 2)])];
    assert_fails(
        resize_axis(&counts, "vocab", 3, Fill::mean()),
        ErrorKind::DType,
        &["`0`", "i32[vocab=2]", "Fill::zeros"],
    );
    assert_fails(resize_axis(&counting(&[("vocab", 0)]), "vocab", 3, Fill::mean()), ErrorKind::Axis, &["empty"]);
    assert_fails(
        resize_axis(&model, "vocab", usize::MAX, Fill::mean()),
        ErrorKind::OutOfMemory,
        &["`embed`", "too large"],
    );
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    #[ignore = "slow"]
    fn growing_then_shrinking_gives_the_old_bytes(
        seed: u64,
        axis in prop::sample::select(&["vocab", "embed", "layer"]),
        dtype in prop::sample::select(&[DType::F16, DType::BF16, DType::F32, DType::F64]),
        added in 1..3usize,
        fill in 0..3usize,
    ) {
        let model = cast_floats(&Lm::init(&Key::new(seed))?, dtype)?;
        let size = model.embed.axis(axis).unwrap_or(model.blocks.axis()).size();
        let fills = [Fill::mean(), Fill::zeros(), Fill::truncated_normal(&Key::new(seed))];
        let grown = resize_axis(&model, axis, size + added, fills[fill].clone())?;
        let back = resize_axis(&grown, axis, size, Fill::mean())?;
        prop_assert_eq!(axtree::tree_structure(&back)?, axtree::tree_structure(&model)?);
        for (old, new) in tree_leaves(&model)?.into_iter().zip(tree_leaves(&back)?) {
            prop_assert_eq!(old.to_host()?.as_bytes().to_vec(), new.to_host()?.as_bytes().to_vec());
        }
    }
}
