//! The operands of attention, and what both passes do with a block of queries.

use std::ops::Range;

use crate::gemm::{Left, multiply};
use crate::simd::Simd;

/// The number of features must be a multiple of this.
pub const FEATURE_STEP: usize = crate::gemm::COLUMN_STEP;
/// The queries in a block, and the keys in a tile. Two tiles of scores fit into the first-level cache.
pub(super) const ROWS: usize = 64;
pub(super) const KEYS: usize = 48;

/// One number for each query of a block.
pub(super) type Lanes = [f32; ROWS];

/// Independent heads, in each of which `rows` queries look at `keys` keys. All arrays are row-major.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub rows: usize,
    pub keys: usize,
    pub features: usize,
    pub scale: f32,
    /// `[heads, rows, features]`.
    pub query: &'a [f32],
    /// `[heads, keys, features]`.
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// `[heads, rows]`: a query sees only the keys from its `first` up to its `end`.
    pub first: &'a [i32],
    pub end: &'a [i32],
    /// `[masks, keys]`: a query sees only the keys at which its mask is not zero. Empty if there is no mask.
    pub masks: &'a [u8],
    /// `[heads, rows]`: the index of each query's mask.
    pub mask_of_row: &'a [i32],
}

/// Up to [`ROWS`] queries of one head.
pub(super) struct Block<'a> {
    attention: &'a Attention<'a>,
    head: usize,
    /// Indices into the rows of all heads.
    pub rows: Range<usize>,
    /// For each query, the keys that it may see. Lanes past the last query see none.
    first: [i32; ROWS],
    end: [i32; ROWS],
    /// The queries, transposed, and scaled so that the softmax can use powers of two.
    queries: Vec<Lanes>,
}

/// `[rows, features]` as `[features, ROWS]`, times `scale`.
#[inline(always)]
pub(super) fn across_lanes(matrix: &[f32], features: usize, scale: f32) -> Vec<Lanes> {
    let mut transposed = vec![[0.0; ROWS]; features];
    for (lane, row) in matrix.chunks_exact(features).enumerate() {
        transposed.iter_mut().zip(row).for_each(|(lanes, element)| lanes[lane] = element * scale);
    }
    transposed
}

/// The opposite of [`across_lanes`], with a scale for each row.
#[inline(always)]
pub(super) fn write_rows(transposed: &[Lanes], scales: &Lanes, matrix: &mut [f32]) {
    for (lane, row) in matrix.chunks_exact_mut(transposed.len()).enumerate() {
        row.iter_mut().zip(transposed).for_each(|(element, lanes)| *element = lanes[lane] * scales[lane]);
    }
}

impl<'a> Block<'a> {
    /// The block that begins at the query `start` of `head`.
    #[inline(always)]
    pub fn new(attention: &'a Attention<'a>, head: usize, start: usize) -> Self {
        let rows = head * attention.rows + start..head * attention.rows + attention.rows.min(start + ROWS);
        let (mut first, mut end) = ([0; ROWS], [0; ROWS]);
        for (lane, row) in rows.clone().enumerate() {
            first[lane] = attention.first[row].max(0);
            end[lane] = attention.end[row].min(attention.keys as i32);
        }
        let features = attention.features;
        let queries = &attention.query[rows.start * features..rows.end * features];
        let queries = across_lanes(queries, features, attention.scale * std::f32::consts::LOG2_E);
        Self { attention, head, rows, first, end, queries }
    }

    /// This block's part of an array like the queries.
    #[inline(always)]
    pub fn own<'s>(&self, array: &'s [f32]) -> &'s [f32] {
        &array[self.rows.start * self.attention.features..self.rows.end * self.attention.features]
    }

    /// A tile of the keys, or of the values.
    #[inline(always)]
    pub fn tile_of<'s>(&self, array: &'s [f32], keys: &Range<usize>) -> Left<'s> {
        let (features, before) = (self.attention.features, self.head * self.attention.keys);
        Left::rows_of(&array[(before + keys.start) * features..(before + keys.end) * features], features)
    }

    #[inline(always)]
    fn mask(&self, row: usize, keys: &Range<usize>) -> &[u8] {
        &self.attention.masks[self.attention.mask_of_row[row] as usize * self.attention.keys..][keys.clone()]
    }

    /// The tiles of keys that some query sees.
    #[inline(always)]
    pub fn tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let seen = self.first.iter().zip(&self.end).filter(|(first, end)| first < end);
        let first = seen.clone().map(|(&first, _)| first as usize).min().unwrap_or(0);
        let end = seen.map(|(_, &end)| end as usize).max().unwrap_or(0);
        let is_unmasked = |keys: &Range<usize>| {
            let any = |mask: &[u8]| mask.iter().fold(0, |any, flag| any | flag) != 0;
            self.attention.masks.is_empty() || self.rows.clone().any(|row| any(self.mask(row, keys)))
        };
        (first..end).step_by(KEYS).map(move |start| start..end.min(start + KEYS)).filter(is_unmasked)
    }

    /// Writes the scores of `keys`, one row for each, with minus infinity where a query does not see it.
    #[inline(always)]
    pub fn scores<S: Simd>(&self, simd: S, keys: &Range<usize>, scores: &mut [Lanes]) {
        let tile = self.tile_of(self.attention.key, keys);
        multiply::<S, false>(simd, scores.as_flattened_mut(), tile, self.queries.as_flattened(), ROWS);
        let (start, end) = (keys.start as i32, keys.end as i32);
        if (0..ROWS).fold(false, |is_cut, lane| is_cut | (self.first[lane] > start) | (self.end[lane] < end)) {
            for (key, lanes) in (start..end).zip(scores.iter_mut()) {
                for (lane, score) in lanes.iter_mut().enumerate() {
                    let is_seen = (self.first[lane] <= key) & (key < self.end[lane]);
                    *score = if is_seen { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        for (lane, row) in self.rows.clone().enumerate().filter(|_| !self.attention.masks.is_empty()) {
            let mask = self.mask(row, keys);
            if mask.iter().fold(1, |all, flag| all & flag) == 0 {
                for (lanes, &flag) in scores.iter_mut().zip(mask) {
                    lanes[lane] = if flag != 0 { lanes[lane] } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}
