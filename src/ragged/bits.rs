//! Counting and finding the set bits of u32 words, with operations that vectorize.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary::{Add, And, Mul, ShiftLeft, ShiftRight, Sub};
use crate::trace::{NamedArray, constant};

/// The number of bits in a word.
pub(super) const BITS: usize = 32;

/// The stages of a parallel population count: words in which each field of 2, 4 and 8 bits holds the number of bits
/// that were set in that field.
fn field_counts(words: &NamedArray) -> Result<[NamedArray; 3]> {
    let pairs = words.binary(Sub, &words.with(ShiftRight, 1)?.with(And, 0x5555_5555)?)?;
    let nibbles = pairs.with(And, 0x3333_3333)?.binary(Add, &pairs.with(ShiftRight, 2)?.with(And, 0x3333_3333)?)?;
    let bytes = nibbles.binary(Add, &nibbles.with(ShiftRight, 4)?)?.with(And, 0x0f0f_0f0f)?;
    Ok([pairs, nibbles, bytes])
}

/// The number of set bits in each word, as an i32.
pub(super) fn count_ones(words: &NamedArray) -> Result<NamedArray> {
    let [.., bytes] = field_counts(words)?;
    bytes.with(Mul, 0x0101_0101)?.with(ShiftRight, 24)?.convert(DType::I32)
}

/// For each word, the position of the set bit that has `rank` set bits below it. It is found by binary search.
pub(super) fn nth_set_bit(words: &NamedArray, rank: &NamedArray) -> Result<NamedArray> {
    let [pairs, nibbles, bytes] = field_counts(words)?;
    let halves = bytes.binary(Add, &bytes.with(ShiftRight, 8)?)?.with(And, 0x00ff_00ff)?;
    let (mut rank, mut position) = (rank.clone(), rank.constant(0)?);
    for (counts, width) in [(&halves, 16u32), (&bytes, 8), (&nibbles, 4), (&pairs, 2), (words, 1)] {
        let lower_count = counts.binary(ShiftRight, &position)?.with(And, (1u32 << width) - 1)?;
        let in_upper_half = rank.ge(&lower_count)?;
        rank = in_upper_half.select(&rank.binary(Sub, &lower_count)?, &rank)?;
        position = in_upper_half.select(&position.with(Add, width)?, &position)?;
    }
    Ok(position)
}

/// For each bit position, the index of the word that contains it, and a word with only that bit set.
pub(super) fn locate(positions: &NamedArray) -> Result<[NamedArray; 2]> {
    let bit_index = positions.with(And, BITS - 1)?.convert(DType::U32)?;
    Ok([positions.with(ShiftRight, BITS.ilog2())?, constant(DType::U32, 1)?.binary(ShiftLeft, &bit_index)?])
}
