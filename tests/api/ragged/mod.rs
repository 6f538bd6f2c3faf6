//! Lists of unequal length.

mod errors;
mod model;

use axtree::prelude::*;
use axtree::{Ragged, bf16, checkpoint};

type Lists = Ragged<NamedArray>;

#[derive(Clone, Debug, Tree)]
struct Hit {
    energy: NamedArray,
    position: NamedArray,
}

fn vector<E: axtree::Element>(axis: &str, values: &[E]) -> NamedArray {
    NamedArray::from_slice(values, [(axis, values.len())]).unwrap()
}

fn numbers() -> Lists {
    Ragged::from_vecs(&[vec![1, -2, 3], vec![], vec![-4, 5]]).unwrap()
}

/// Three events of 2, 0 and 1 hits. The positions have their element axis last.
fn events() -> Result<Ragged<Hit>> {
    let position = NamedArray::from_slice(&[3.0f32, 0.0, 6.0, 4.0, 1.0, 8.0], [("xy", 2), ("hit", 3)])?;
    let hits = Hit { energy: vector("hit", &[10, 20, 30]), position };
    Ragged::from_offsets(&vector("event", &[0, 2, 2, 3]), &hits, "hit")
}

#[test]
fn offsets_may_be_i32_u32_or_i64_and_need_not_start_at_zero() -> Result<()> {
    for dtype in [DType::I32, DType::U32, DType::I64] {
        let offsets = vector("list", &[1, 3, 3, 4]).cast(dtype)?;
        let lists = Ragged::from_offsets(&offsets, &vector("item", &[9, 1, 2, 3, 9]), "item")?;
        assert_eq!(lists.to_vecs::<i32>()?, [vec![1, 2], vec![], vec![3]]);
        let (offsets, content) = lists.to_offsets()?;
        assert_eq!(
            (&offsets.to_vec::<i32>()?[..5], &content.to_vec::<i32>()?[..3]),
            (&[0, 2, 2, 3, 3][..], &[1, 2, 3][..])
        );
    }
    Ok(())
}

#[test]
fn a_predicate_sees_one_whole_record() -> Result<()> {
    let far = events()?.filter(|hit| hit.position.norm()?.gt(2.0))?;
    assert_eq!(far.map(|hit| Ok(hit.energy.clone()))?.to_vecs::<i32>()?, [vec![10], vec![], vec![30]]);
    assert_eq!(far.map(|hit| Ok(hit.position.clone()))?.to_vecs::<f32>()?, [vec![3.0, 4.0], vec![], vec![6.0, 8.0]]);
    Ok(())
}

#[test]
fn records_are_reduced_field_by_field() -> Result<()> {
    let events = events()?;
    let sums = events.sum()?;
    assert_eq!(events.read::<i32>(&sums.energy)?, [30, 0, 30]);
    assert_eq!(events.read::<f32>(&sums.position)?, [3.0, 5.0, 0.0, 0.0, 6.0, 8.0]);
    Ok(())
}

#[test]
fn padded_records_go_both_ways() -> Result<()> {
    let events = events()?;
    let padded = events.to_padded(("slot", 3))?;
    assert_eq!(events.read::<i32>(&padded.values.energy)?, [10, 20, 0, 0, 0, 0, 30, 0, 0]);
    let again = Ragged::from_padded(&padded.values, &padded.present.sum("slot")?, "slot")?;
    let positions = again.map(|hit| Ok(hit.position.clone()))?.to_vecs::<f32>()?;
    assert_eq!(positions[..3], [vec![3.0, 4.0, 0.0, 1.0], vec![], vec![6.0, 8.0]]);
    Ok(())
}

#[test]
fn a_small_list_is_not_rounded_by_a_large_neighbour() -> Result<()> {
    let lists = Ragged::from_vecs(&[vec![1e30f32], vec![0.25, 0.5], vec![f32::NAN, 1.0], vec![2.0]])?;
    let [sums, least, greatest] = [lists.sum()?, lists.min()?, lists.max()?].map(|x| lists.read::<f32>(&x).unwrap());
    assert_eq!([sums[1], sums[3], least[1], greatest[3]], [0.75, 2.0, 0.25, 2.0]);
    assert!(sums[2].is_nan() && least[2].is_nan() && greatest[2].is_nan());
    Ok(())
}

#[test]
fn narrow_types_are_summed_in_32_bits() -> Result<()> {
    let halves = Ragged::from_vecs(&[[vec![bf16::from_f32(256.0)], vec![bf16::ONE; 2]].concat()])?;
    assert_eq!(halves.read::<bf16>(&halves.sum()?)?, [bf16::from_f32(258.0)]);
    let bytes = Ragged::from_vecs(&[[200u8, 200]])?;
    assert_eq!(bytes.read::<u32>(&bytes.sum()?)?, [400]);
    let flags = Ragged::from_vecs(&[[true, false, true]])?;
    assert_eq!((flags.read::<i32>(&flags.sum()?)?, flags.read::<bool>(&flags.min()?)?), (vec![2], vec![false]));
    Ok(())
}

#[test]
fn a_list_that_fills_its_capacity_is_whole() -> Result<()> {
    for size in [32, 32_768] {
        let full = Ragged::from_vecs(&[(1..=size).collect::<Vec<i32>>()])?;
        assert_eq!(full.element_axis()?.size(), size as usize);
        assert_eq!(full.read::<i32>(&full.filter(|x| x.gt(0))?.sum()?)?, [size * (size + 1) / 2]);
    }
    let slots = Ragged::from_vecs(&[[7]; 32])?;
    assert_eq!(slots.select(&slots.present()?)?.to_vecs::<i32>()?, [[7]; 32]);
    Ok(())
}

#[test]
fn an_empty_tree_has_no_lists_and_the_same_structure() -> Result<()> {
    let empty = events()?.empty_like()?;
    assert!(empty.is_empty()? && empty.filter(|hit| hit.energy.ge(0))?.is_empty()?);
    assert_eq!(axtree::tree_structure(&empty)?, axtree::tree_structure(&events()?)?);
    Ok(())
}

#[test]
fn a_chain_is_one_program_for_data_of_many_sizes() -> Result<()> {
    let chain = jit(|lists: &Lists| {
        let even = lists.filter(|x| (x % 2)?.eq(0))?;
        even.select(&even.sizes()?.gt(0)?)?.map(|x| x * 10)?.packed()
    });
    for count in 0..8 {
        let lists: Vec<Vec<i32>> = (0..count).map(|size| (1..=size).collect()).collect();
        let expected: Vec<Vec<i32>> = (2..count).map(|size| (1..=size / 2).map(|x| 20 * x).collect()).collect();
        assert_eq!(chain.call(&Ragged::from_vecs(&lists)?)?.to_vecs::<i32>()?, expected);
    }
    assert_eq!(chain.traces(), 1);
    Ok(())
}

#[test]
fn batches_given_one_capacity_share_a_program() -> Result<()> {
    let sizes = jit(Lists::sizes);
    for count in [1, 40, 100] {
        let lists = Ragged::from_vecs(&vec![[7, 8]; count])?.with_capacity(100, 200)?;
        assert_eq!(lists.read::<i32>(&sizes.call(&lists)?)?, vec![2; count]);
    }
    assert_eq!(sizes.traces(), 1);
    Ok(())
}

#[test]
fn inside_jit_what_would_be_an_error_is_missing() -> Result<()> {
    let build = jit(|offsets: &NamedArray| Ragged::from_offsets(offsets, &vector("item", &[1, 2, 3]), "item"));
    let lists = build.call(&vector("list", &[0i64, 2, 1, 3, 1 << 32]))?;
    assert_eq!(lists.to_vecs::<i32>()?, [vec![1, 2], vec![], vec![2, 3], vec![]]);
    assert_eq!(lists.read::<bool>(&lists.present()?)?, [true, false, true, false]);

    let taken = jit(Lists::take_lists).call(&numbers(), &vector("list", &[3, 2]))?;
    assert_eq!(taken.read::<bool>(&taken.present()?)?, [false, true]);
    let taken = jit(Lists::take_elements).call(&numbers(), &Ragged::from_vecs(&[vec![3, 2], vec![0], vec![]])?)?;
    assert_eq!(taken.to_options::<i32>()?, [vec![None, Some(3)], vec![None], vec![]]);
    let products = jit(|lists: &Lists| lists.transform(|[a, b]| a * b)).call(&numbers())?;
    assert_eq!(numbers().read::<i32>(&products)?, [0, 0, -20]);
    Ok(())
}

#[test]
fn repeated_lists_are_packed_into_more_room() -> Result<()> {
    let repeated = Ragged::from_vecs(&[[7; 20]])?.take_lists(&vector("list", &[0, 0]))?;
    assert_eq!(repeated.packed()?.to_vecs::<i32>()?, [[7; 20]; 2]);
    let packed = jit(Lists::packed);
    assert_eq!(packed.call(&repeated.with_capacity(2, 40)?)?.to_vecs::<i32>()?, [[7; 20]; 2]);
    let cramped = packed.call(&repeated)?;
    assert_eq!(cramped.read::<bool>(&cramped.present()?)?, [true, false]);
    Ok(())
}

#[test]
fn gradients_reach_the_elements_that_were_used() -> Result<()> {
    let (offsets, x) = (vector("list", &[0, 3, 3, 5]), vector("item", &[1.0f32, -2.0, 3.0, 5.0, 4.0, 9.0]));
    let slope = grad(&x, |x| {
        let lists = Ragged::from_offsets(&offsets, x, "item")?.filter(|x| x.gt(0.0))?;
        let peaks = lists.sizes()?.gt(0)?.where_(lists.max(), 0.0)?;
        (lists.packed()?.map(NamedArray::square)?.sum()? + peaks)?.sum(..)
    })?;
    assert_eq!(slope.to_vec::<f32>()?, [2.0, 0.0, 7.0, 11.0, 8.0, 0.0]);
    Ok(())
}

#[test]
fn spare_slots_and_rows_put_no_nan_in_a_gradient() -> Result<()> {
    let (offsets, x) = (vector("list", &[0, 3, 3]), vector("item", &[-1.0f32, 13.0, 4.0]));
    let slope = grad(&(x, NamedArray::scalar(1.0f32)), |(x, scale)| {
        let lists = Ragged::from_offsets(&offsets, x, "item")?.filter(|x| x.gt(0.0))?;
        let gaps = lists.transform(|[a, b]| (a - b)?.sqrt()? * scale)?;
        let roots = lists.packed()?.map(NamedArray::sqrt)?.min()?;
        lists.sizes()?.eq(2)?.where_(gaps + roots, 0.0)?.sum(..)
    })?;
    let expected = (vector("item", &[0.0f32, 1.0 / 6.0, 0.25 - 1.0 / 6.0]), NamedArray::scalar(3.0f32));
    axtree::assert_close(&slope, &expected, axtree::Tolerance::default());
    Ok(())
}

#[test]
fn vmap_makes_lists_of_each_row() -> Result<()> {
    let rows = NamedArray::from_slice(&[1, -2, 3, -4, 5, 6], [("row", 2), ("item", 3)])?;
    let sums = vmap("row", &rows, |row| {
        Ragged::from_offsets(&vector("list", &[0, 2, 3]), row, "item")?.filter(|x| x.gt(0))?.sum()?.slice("list", ..2)
    })?;
    assert_eq!(sums.to_vec::<i32>()?, [1, 3, 5, 6]);
    Ok(())
}

#[test]
fn lists_go_through_tree_maps_and_checkpoints() -> Result<()> {
    let halved = tree_map(&events()?, |x| if x.dtype().is_float() { x * 0.5 } else { Ok(x.clone()) })?;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("events.safetensors");
    checkpoint::save(&halved.with_capacity(100, 100)?, &path)?;
    let loaded = checkpoint::load(&eval_shape(|| events()?.empty_like())?, &path)?;
    assert_eq!(loaded.map(|hit| Ok(hit.energy.clone()))?.to_vecs::<i32>()?, [vec![10, 20], vec![], vec![30]]);
    assert_eq!(loaded.read::<f32>(&loaded.sum()?.position)?, [1.5, 2.5, 0.0, 0.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn shapes_alone_give_shapes() -> Result<()> {
    let shapes = eval_shape(|| Ok(numbers()))?;
    let result = shapes.select(&shapes.present()?)?.packed()?.transform(|[a, b]| a + b)?;
    assert_eq!(format!("{result:?}"), "i32[list=32] (shape only)");
    Ok(())
}
