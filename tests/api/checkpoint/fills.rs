//! Streaming gives what `resize_axis` gives in memory, at every size of tensor.

use axtree::checkpoint::{AxisMap, Change, FillRule, Resize, load, save};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};

use super::fixture::Folder;
use super::round_trip::{bytes_of, counting, model};
use super::{keep, refused, resized, to};

fn saved(tree: &impl Tree) -> Folder {
    let file = Folder::absent();
    save(tree, &file).unwrap();
    file
}

fn streamed<T: Tree>(tree: &T, request: &Resize) -> T {
    load(tree, resized(&saved(tree), request).0).unwrap()
}

#[test]
fn the_mean_is_that_of_resize_axis_however_a_tensor_is_tiled() -> Result<()> {
    // Many small slices, many rows, wide rows, and several large slices.
    for (outer, rows, inner) in [(120_000, 3, 3), (1, 2_100, 1_000), (1, 3, 400_000), (2, 9, 140_000)] {
        let x = random::normal(&Key::new(0), [("outer", outer), ("row", rows), ("inner", inner)], DType::F32)?;
        let expected = resize_axis(&x, "row", rows + 2, Fill::mean())?;
        let error = (streamed(&x, &to("row", rows + 2)) - expected)?.abs()?.max(..)?.item::<f32>()?;
        assert!(error < 1e-6, "{error} for {x:?}");
    }
    Ok(())
}

#[test]
fn noise_has_the_mean_and_spread_of_all_chunks_together() -> Result<()> {
    // Each chunk of a ramp has a far smaller spread than the whole, whose deviation is n / sqrt(12).
    let n = 2_500_000;
    let grown = streamed(&counting(&[("row", n)]), &to("row", 2 * n).fill(FillRule::Normal)).to_vec::<f32>()?;
    let scaled: Vec<f64> = grown[n..].iter().map(|&x| (f64::from(x) / n as f64 - 0.5) * 12f64.sqrt()).collect();
    let moment = |power| scaled.iter().map(|x| x.powi(power)).sum::<f64>() / n as f64;
    // A unit normal cut off at two deviations has the variance 0.7737.
    assert!(moment(1).abs() < 0.005 && (moment(2) - 0.7737).abs() < 0.005, "{} {}", moment(1), moment(2));
    assert!(scaled.iter().all(|x| x.abs() < 2.001));
    assert_ne!(scaled[..8], scaled[1 << 20..][..8]);
    Ok(())
}

#[test]
fn each_fill_gives_its_values() -> Result<()> {
    let x = counting(&[("outer", 2), ("row", 3)]);
    let second_row = |request: Resize| streamed(&x, &request).to_vec::<f32>().map(|all| all[all.len() / 2..].to_vec());
    assert_eq!(second_row(to("row", 5).fill(FillRule::Zeros))?, [3.0, 4.0, 5.0, 0.0, 0.0]);
    assert_eq!(second_row(to("row", 7).fill(FillRule::Copy))?, [3.0, 4.0, 5.0, 3.0, 4.0, 5.0, 3.0]);
    assert_eq!(second_row(to("row", 5).fill(FillRule::Interpolate))?, [3.0, 3.5, 4.0, 4.5, 5.0]);
    assert_eq!(second_row(to("row", 2).fill(FillRule::Interpolate))?, [3.0, 5.0]);
    assert_eq!(second_row(Resize::new().axis("row", Change::Shrink(1)))?, [3.0, 4.0]);
    assert_eq!(second_row(keep("row", &[2, 0]))?, [5.0, 3.0]);
    Ok(())
}

#[test]
fn a_saved_tree_is_resized_like_one_in_memory() -> Result<()> {
    let (tree, mut request) = (model(4, 2), Resize::new());
    let mut expected = tree.clone();
    for (axis, size) in [("vocab", 6), ("layer", 4), ("embed", 3)] {
        (expected, request) = (resize_axis(&expected, axis, size, Fill::mean())?, request.axis(axis, Change::To(size)));
    }
    assert_close(&streamed(&tree, &request), &expected, Tolerance::default());
    let layers = |fill| streamed(&tree, &to("layer", 3).fill(fill)).blocks.stacked()["w"].to_vec::<f32>();
    assert_eq!(layers(FillRule::Interpolate)?, [0.0, 1.0, 1.0, 2.0, 2.0, 3.0]);
    assert_eq!(layers(FillRule::Copy)?, [0.0, 1.0, 2.0, 3.0, 0.0, 1.0]);
    let grown = streamed(&tree, &request.fill(FillRule::Normal));
    assert_eq!(
        bytes_of(&streamed(&grown, &to("vocab", 4).axis("layer", Change::To(2)).axis("embed", Change::To(2)))),
        bytes_of(&tree)
    );
    Ok(())
}

#[test]
fn both_axes_of_nested_stacks_grow_at_once() -> Result<()> {
    let tree = Stacked::new(("layer", 2), Stacked::new(("expert", 2), counting(&[("layer", 2), ("expert", 2)]))?)?;
    let grown = streamed(&tree, &to("layer", 3).axis("expert", Change::To(3)));
    assert_eq!(grown.stacked().stacked().to_vec::<f32>()?, [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1.0, 2.0, 1.5]);
    Ok(())
}

#[test]
fn an_optimizers_new_moments_are_zero_whatever_the_fill() -> Result<()> {
    let mut tree = model(4, 2);
    let mut optimizer = axtree::optim::Adam::new(0.1).init(&tree)?;
    let gradients = tree.clone();
    optimizer.update(&mut tree, &gradients)?;
    let grown =
        streamed(&(tree, optimizer.clone()), &to("vocab", 5).axis("layer", Change::To(3)).fill(FillRule::Normal));
    let expected = resize_axis(&resize_axis(&optimizer, "vocab", 5, Fill::zeros())?, "layer", 3, Fill::zeros())?;
    assert_eq!(bytes_of(&grown.1), bytes_of(&expected));
    Ok(())
}

#[test]
fn a_map_says_which_tensors_of_a_saved_tree_get_zeros() -> Result<()> {
    let map: AxisMap = "format = 1\ntensors = { 1 = { fill = { mlp = 0 } } }".parse()?;
    let grown = streamed(&vec![counting(&[("mlp", 2)]); 2], &to("mlp", 3).map(map));
    assert_eq!([grown[0].to_vec::<f32>()?, grown[1].to_vec()?], [[0.0, 1.0, 0.5], [0.0, 1.0, 0.0]]);
    Ok(())
}

#[test]
fn integers_grow_with_zeros_and_have_no_mean() -> Result<()> {
    let counts = vec![NamedArray::from_slice(&[3u8, 5], [("vocab", 2)])?];
    assert_eq!(streamed(&counts, &to("vocab", 3))[0].to_vec::<u8>()?, [3, 5, 0]);
    refused(saved(&counts), &to("vocab", 3).fill(FillRule::Mean), &["`0`", "cannot fill u8 values with their mean"]);
    Ok(())
}

#[test]
fn leaves_that_disagree_about_the_size_are_both_named() {
    let tree = std::collections::BTreeMap::from([
        ("weights", counting(&[("vocab", 16)])),
        ("state", counting(&[("vocab", 13)])),
    ]);
    refused(saved(&tree), &to("vocab", 20), &["`weights` has vocab=16, but `state` has vocab=13"]);
}
