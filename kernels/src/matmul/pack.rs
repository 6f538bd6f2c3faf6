//! Packing: copying parts of the factors into panels, in the order in which the micro-kernel reads them.
//!
//! A panel is padded to whole tiles with its previous contents. Results computed from the padding are never stored.

use std::ops::Range;

use super::{Factor, MOST_COLUMNS, MOST_ROWS, STRETCH, TILE_ROWS};
use crate::simd::Simd;

/// The distance between rows of the left copy. A power of two would map all rows to the same cache sets.
pub const ROW_STRIDE: usize = STRETCH + 16;
/// The room for one tile's rows.
pub const LEFT_PANEL: usize = TILE_ROWS * ROW_STRIDE;
/// The longest part of a row that is copied at once.
const LONGEST_PART: usize = 256;
const _: () = assert!(STRETCH <= 256 && MOST_COLUMNS <= 256 && MOST_ROWS <= 256);

/// Makes a panel for every `TILE_ROWS` rows. Its layout is `[row, inner]` if the factor's is, and otherwise `[inner, row]`.
#[inline(always)]
pub fn left(factor: &Factor, rows: &Range<usize>, inner: &Range<usize>, panels: &mut [f32]) {
    if factor.is_inner_last {
        for (row, copy) in rows.clone().zip(panels.chunks_exact_mut(ROW_STRIDE)) {
            factor.copy_row(row, inner, &mut copy[..inner.len()]);
        }
        return;
    }
    let mut scratch = [0.0; LONGEST_PART];
    for (place, index) in inner.clone().enumerate() {
        spread::<TILE_ROWS>(factor.row(index, rows, &mut scratch), &mut panels[place * TILE_ROWS..], LEFT_PANEL);
    }
}

/// The room for one tile's columns.
pub const fn right_panel(width: usize) -> usize {
    (STRETCH + 1) * width
}

/// Makes a panel of `[inner, column]` for every `WIDTH` columns.
#[inline(always)]
pub fn right<S: Simd, const WIDTH: usize>(
    simd: S,
    factor: &Factor,
    columns: &Range<usize>,
    inner: &Range<usize>,
    panels: &mut [f32],
) {
    let mut scratch = [[0.0; LONGEST_PART]; 8];
    if !factor.is_inner_last {
        for (place, index) in inner.clone().enumerate() {
            let row = factor.row(index, columns, &mut scratch[0]);
            spread::<WIDTH>(row, &mut panels[place * WIDTH..], right_panel(WIDTH));
        }
        return;
    }
    for first in (0..columns.len()).step_by(8) {
        let mut sources: [&[f32]; 8] = [&[]; 8];
        for (offset, (source, scratch)) in sources.iter_mut().zip(&mut scratch).enumerate() {
            *source = factor.row((columns.start + first + offset).min(columns.end - 1), inner, scratch);
        }
        let panel = &mut panels[first / WIDTH * right_panel(WIDTH) + first % WIDTH..];
        let whole = inner.len() / 8 * 8;
        for place in (0..whole).step_by(8) {
            let mut square = [[0.0; 8]; 8];
            for (row, source) in square.iter_mut().zip(sources) {
                row.copy_from_slice(&source[place..place + 8]);
            }
            let target = &mut panel[place * WIDTH..][..7 * WIDTH + 8];
            for (offset, row) in simd.transpose(square).iter().enumerate() {
                target[offset * WIDTH..][..8].copy_from_slice(row);
            }
        }
        for place in whole..inner.len() {
            for (offset, source) in sources.iter().enumerate() {
                panel[place * WIDTH + offset] = source[place];
            }
        }
    }
}

/// Puts each `WIDTH` of `values` at the start of the next panel.
#[inline(always)]
fn spread<const WIDTH: usize>(values: &[f32], panels: &mut [f32], stride: usize) {
    let (parts, rest) = values.as_chunks::<WIDTH>();
    for (index, part) in parts.iter().enumerate() {
        panels[index * stride..][..WIDTH].copy_from_slice(part);
    }
    for (offset, &value) in rest.iter().enumerate() {
        panels[parts.len() * stride + offset] = value;
    }
}
