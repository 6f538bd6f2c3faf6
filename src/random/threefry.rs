//! Threefry 2x32 with 20 rounds (Salmon et al., 2011). Keys and counters are used as in JAX with
//! `jax_threefry_partitionable`.

use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary;
use crate::trace::{NamedArray, constant, iota};

const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
const KEY_PARITY: u32 = 0x1BD1_1BDA;

/// The high and the low u32 of a 64-bit block.
pub(super) type Words = [NamedArray; 2];

pub(super) fn split_words(wide: &NamedArray) -> Result<Words> {
    Ok([wide.with(Binary::ShiftRight, 32)?.convert(DType::U32)?, wide.convert(DType::U32)?])
}

pub(super) fn join_words([high, low]: &Words) -> Result<NamedArray> {
    high.convert(DType::U64)?.with(Binary::ShiftLeft, 32)?.binary(Binary::Or, &low.convert(DType::U64)?)
}

/// The row-major position of each element of `axes`. It is computed from the named axes alone, so an axis that `vmap`
/// adds does not change it.
pub(super) fn counters(axes: &[Axis]) -> Result<Words> {
    let count = axes.iter().fold(1u64, |count, axis| count.saturating_mul(axis.size.max(1) as u64));
    let dtype = if u32::try_from(count).is_ok() { DType::U32 } else { DType::U64 };
    let mut position = constant(dtype, 0)?;
    for &axis in axes {
        position = position.with(Binary::Mul, axis.size)?.binary(Binary::Add, &iota(axis, dtype)?)?;
    }
    if dtype == DType::U32 { Ok([constant(dtype, 0)?, position]) } else { split_words(&position) }
}

/// Encrypts each counter with each key.
pub(super) fn threefry(key: &NamedArray, counter: &Words) -> Result<Words> {
    let [high, low] = split_words(&key.bitcast(DType::U64)?)?;
    let parity = high.binary(Binary::Xor, &low)?.with(Binary::Xor, KEY_PARITY)?;
    let schedule = [high, low, parity];
    let add = |a: &NamedArray, b: &NamedArray| a.binary(Binary::Add, b);
    let (mut a, mut b) = (add(&schedule[0], &counter[0])?, add(&schedule[1], &counter[1])?);
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            a = add(&a, &b)?;
            let rotated = b.with(Binary::ShiftLeft, rotation)? | b.with(Binary::ShiftRight, 32 - rotation)?;
            b = a.binary(Binary::Xor, &rotated?)?;
        }
        a = add(&a, &schedule[group % 3])?;
        b = add(&b, &schedule[(group + 1) % 3].with(Binary::Add, group)?)?;
    }
    Ok([a, b])
}
