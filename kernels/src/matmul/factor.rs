//! The operands of a matrix product, and their layouts in memory.

use std::ops::Range;

use super::Patches;
use crate::simd::widen;

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy)]
pub enum Elements<'a> {
    F32(&'a [f32]),
    /// The bits of bf16 numbers.
    Bf16(&'a [u16]),
    Patches(&'a Patches<'a>),
}

/// A row-major matrix. One of its axes is the inner one, which is summed over, and the other is the outer one.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    elements: Elements<'a>,
    rows: usize,
    columns: usize,
    pub(super) is_inner_last: bool,
}

impl<'a> Factor<'a> {
    /// A matrix of `[outer, inner]` if `is_inner_last`, and otherwise of `[inner, outer]`.
    pub fn new(elements: Elements<'a>, inner: usize, is_inner_last: bool) -> Self {
        let outer = match elements {
            Elements::F32(values) => values.len() / inner,
            Elements::Bf16(bits) => bits.len() / inner,
            Elements::Patches(patches) => patches.rows() * patches.columns() / inner,
        };
        let (rows, columns) = if is_inner_last { (outer, inner) } else { (inner, outer) };
        Self { elements, rows, columns, is_inner_last }
    }

    pub(super) fn inner(&self) -> usize {
        if self.is_inner_last { self.columns } else { self.rows }
    }

    pub(super) fn outer(&self) -> usize {
        if self.is_inner_last { self.rows } else { self.columns }
    }

    /// Fills `out` with a part of a row.
    #[inline(always)]
    pub(super) fn copy_row(&self, row: usize, columns: &Range<usize>, out: &mut [f32]) {
        let place = row * self.columns + columns.start..row * self.columns + columns.end;
        match self.elements {
            Elements::F32(values) => out.copy_from_slice(&values[place]),
            Elements::Bf16(bits) => out.iter_mut().zip(&bits[place]).for_each(|(value, &bits)| *value = widen(bits)),
            Elements::Patches(patches) => patches.copy_row(row, columns, out),
        }
    }

    /// A part of a row. `scratch` has room for it, and receives it unless it is already stored as contiguous f32.
    #[inline(always)]
    pub(super) fn row<'s>(&'s self, row: usize, columns: &Range<usize>, scratch: &'s mut [f32]) -> &'s [f32] {
        if let Elements::F32(values) = self.elements {
            return &values[row * self.columns..][columns.clone()];
        }
        self.copy_row(row, columns, &mut scratch[..columns.len()]);
        &scratch[..columns.len()]
    }

    /// Adds the cache lines of a part of the matrix to `lines`.
    #[inline(always)]
    pub(super) fn list_lines(&self, outer: &Range<usize>, inner: &Range<usize>, lines: &mut Vec<*const u8>) {
        let (rows, columns) = if self.is_inner_last { (outer, inner) } else { (inner, outer) };
        match self.elements {
            Elements::F32(values) => list_lines(values.as_ptr(), self.columns, rows, columns, lines),
            Elements::Bf16(bits) => list_lines(bits.as_ptr(), self.columns, rows, columns, lines),
            // Neighbouring windows overlap, and the hardware prefetcher handles the rest.
            Elements::Patches(_) => {}
        }
    }
}

/// Adds the cache lines of a part of a row-major matrix, whose rows are `width` long, to `lines`.
#[inline(always)]
pub(super) fn list_lines<T>(
    matrix: *const T,
    width: usize,
    rows: &Range<usize>,
    columns: &Range<usize>,
    lines: &mut Vec<*const u8>,
) {
    for row in rows.clone() {
        let start = matrix.wrapping_add(row * width + columns.start).cast::<u8>();
        let count = (start.addr() % CACHE_LINE + columns.len() * size_of::<T>()).div_ceil(CACHE_LINE);
        lines.extend((0..count).map(|line| start.wrapping_add(line * CACHE_LINE)));
    }
}
