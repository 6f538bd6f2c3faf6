//! Each bad offset, mask, index and shape is named.

use axtree::Ragged;
use axtree::prelude::*;

use super::{numbers, vector};

#[track_caller]
fn refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.starts_with("Ragged::") && message.contains(cause), "{message}");
}

#[test]
fn bad_offsets_are_named() {
    let from = |offsets: NamedArray| Ragged::from_offsets(&offsets, &vector("item", &[1, 2, 3]), "item");
    refused(from(vector("list", &[0, 2, 1])), "offset 2 is 1, but the one before is 2");
    refused(from(vector("list", &[-1, 2])), "offset 0 is -1, which is out of range for item=3");
    refused(from(vector("list", &[0, 4u32])), "offset 1 is 4, which is out of range for item=3");
    refused(from(vector("list", &[0, 1i64 << 32])), "offset 1 is 4294967296");
    refused(from(vector::<i32>("list", &[])), "there are no offsets");
    refused(from(vector("list", &[0.0f32])), "the offsets must be integers, not f32[list=1]");
    refused(from(NamedArray::scalar(0)), "the offsets must have one axis");
    refused(from(vector("item", &[0])), "has the axis of the lists, `item`");
}

#[test]
fn bad_bounds_and_lengths_are_named() {
    let content = vector("item", &[1, 2, 3]);
    let from =
        |starts, stops| Ragged::from_starts_stops(&vector("list", starts), &vector("list", stops), &content, "item");
    refused(from(&[0, 2], &[1, 1]), "list 1 starts at 2, after its stop at 1");
    refused(from(&[1], &[4]), "list 0 is 1..4, which is out of range for item=3");
    refused(from(&[1], &[1, 2]), "the starts are i32[list=1], but the stops are i32[list=2]");
    let padded = NamedArray::from_slice(&[1, 2], [("list", 1), ("slot", 2)]).unwrap();
    refused(
        Ragged::from_padded(&padded, &vector("list", &[3]), "slot"),
        "length 0 is 3, which is out of range for slot=2",
    );
    refused(Ragged::from_padded(&padded, &vector("list", &[1, 1]), "slot"), "the axis of the lengths, list=2");
    refused(numbers().to_padded(("slot", 2)), "list 0 has 3 elements, too many for slot=2");
    refused(numbers().with_capacity(0, usize::MAX), "the limit is");
}

#[test]
fn fields_that_do_not_share_the_element_axis_are_named() {
    let from = |second| Ragged::from_offsets(&vector("list", &[0]), &(vector("item", &[1, 2]), second), "item");
    refused(from(vector("item", &[1])), "`1` has item=1, but `0` has item=2");
    refused(from(vector("other", &[1])), "at `1`: i32[other=1] lacks the element axis `item`");
}

#[test]
fn bad_masks_and_predicates_are_named() {
    refused(numbers().select(&vector("list", &[true, false])), "the mask is bool[list=2], but there are 3 lists");
    refused(numbers().select(&vector("list", &[1, 0, 1])), "the mask must be booleans");
    refused(numbers().select(&vector("row", &[true; 3])), "the mask must have the one axis `list`");
    refused(numbers().filter(|x| x + 1), "the predicate must return a bool");
    refused(numbers().filter(|_| Ok(vector("flag", &[true]))), "the predicate must return a scalar");
    refused(numbers().transform(|[a, b, _]| a + b), "list 1 has 0 elements, not 3");
    refused(numbers().read::<i32>(&vector("list", &[1])), "lacks the axis of the lists");
}

#[test]
fn bad_indices_are_named() -> Result<()> {
    refused(numbers().take_lists(&vector("list", &[0, 3])), "entry 1 of the index is 3, but there are 3 lists");
    refused(numbers().take_lists(&vector("list", &[u64::MAX])), "is 18446744073709551615");
    let index = Ragged::from_vecs(&[vec![0], vec![], vec![1, 2]])?;
    refused(numbers().take_elements(&index), "position 2 of list 2, which has 2 elements");
    refused(numbers().take_elements(&Ragged::from_vecs(&[[0]])?), "the index has 1 lists, but there are 3");
    refused(index.look_up(&vector("row", &[7, 8]), "row"), "list 2 asks for row 2, which is out of range for row=2");
    Ok(())
}

#[test]
fn bounds_that_a_tree_map_broke_are_named() -> Result<()> {
    refused(tree_map(&numbers(), |x| x.cast(DType::F32))?.sizes(), "`len` became f32[]");
    refused(tree_map(&numbers(), |x| x * 100)?.to_vecs::<i32>(), "`len` is 300");
    refused(tree_map(&numbers(), |x| x * 10)?.to_vecs::<i32>(), "list 2 is 30..50");
    Ok(())
}
