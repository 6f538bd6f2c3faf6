//! One thread's share of a product: the loops over blocks, stretches and tiles, and the micro-kernel.

use std::cell::RefCell;
use std::ops::Range;

use super::pack::{self, LEFT_PANEL, ROW_STRIDE, right_panel};
use super::{Block, Blocks, Factor, MOST_COLUMNS, MOST_ROWS, STRETCH, TILE_ROWS};
use crate::simd::{Simd, Vectorized, prefetch};

const UNROLL: usize = 4;

/// A thread's packed copies of parts of the factors.
#[repr(C, align(64))]
struct Panels {
    right: [f32; right_panel(MOST_COLUMNS)],
    left: [f32; MOST_ROWS / TILE_ROWS * LEFT_PANEL],
}

thread_local! {
    static PANELS: RefCell<Option<Box<Panels>>> = const { RefCell::new(None) };
}

pub(super) struct Worker<'a> {
    pub left: &'a Factor<'a>,
    pub right: &'a Factor<'a>,
    pub blocks: &'a Blocks<'a>,
}

impl Vectorized for Worker<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // SAFETY: zeros are valid floats. The panels are too large to be made on a stack.
        let mut panels = PANELS.take().unwrap_or_else(|| unsafe { Box::new_zeroed().assume_init() });
        match (S::LANES, S::HAS_MANY_REGISTERS) {
            (16, _) => self.work::<S, 4, 64>(simd, &mut panels),
            (8, _) => self.work::<S, 2, 16>(simd, &mut panels),
            (_, true) => self.work::<S, 4, 16>(simd, &mut panels),
            (_, false) => self.work::<S, 2, 8>(simd, &mut panels),
        }
        PANELS.set(Some(panels));
    }
}

impl Worker<'_> {
    /// A tile is `VECTORS` vectors wide, which is `WIDTH` columns.
    #[inline(always)]
    fn work<S: Simd, const VECTORS: usize, const WIDTH: usize>(&self, simd: S, panels: &mut Panels) {
        assert_eq!(VECTORS * S::LANES, WIDTH);
        let length = self.left.inner();
        let stretch = length.div_ceil(length.div_ceil(STRETCH)).next_multiple_of(16);
        let from = |start: usize| start..length.min(start + stretch);
        let (mut next, mut copied, mut upcoming) =
            (self.blocks.take().map(|block| (block, from(0))), [None, None], Vec::new());
        while let Some((block, inner)) = next {
            let parts = |block: &Block, inner: &Range<usize>| {
                [block.rows.start, block.columns.start].map(|outer| Some((outer, inner.start)))
            };
            let needed = parts(&block, &inner);
            if needed[0] != copied[0] {
                pack::left(self.left, &block.rows, &inner, &mut panels.left);
            }
            if needed[1] != copied[1] {
                pack::right::<S, WIDTH>(simd, self.right, &block.columns, &inner, &mut panels.right);
            }
            copied = needed;
            next = match inner.end < length {
                true => Some((block.clone(), from(inner.end))),
                false => self.blocks.take().map(|block| (block, from(0))),
            };
            upcoming.clear();
            if let Some((block, inner)) = &next {
                for (side, (factor, outer)) in
                    [(self.left, &block.rows), (self.right, &block.columns)].into_iter().enumerate()
                {
                    if parts(block, inner)[side] != copied[side] {
                        factor.list_lines(outer, inner, &mut upcoming);
                    }
                }
            }
            match self.left.is_inner_last {
                true => self.stretch::<S, VECTORS, ROW_STRIDE, 1>(simd, panels, &block, &inner, &upcoming),
                false => self.stretch::<S, VECTORS, 1, TILE_ROWS>(simd, panels, &block, &inner, &upcoming),
            }
        }
    }

    /// Adds the terms of one stretch to a block. `ROW` and `INNER` are the strides within a left panel.
    #[inline(always)]
    fn stretch<S: Simd, const VECTORS: usize, const ROW: usize, const INNER: usize>(
        &self,
        simd: S,
        panels: &Panels,
        block: &Block,
        inner: &Range<usize>,
        upcoming: &[*const u8],
    ) {
        let width = VECTORS * S::LANES;
        let (down, across) = (block.rows.len().div_ceil(TILE_ROWS), block.columns.len().div_ceil(width));
        let mut shares = upcoming.chunks(upcoming.len().div_ceil(down * across).max(1));
        // With few rows, the right factor streams in from memory, and it is best to finish with each of its panels in one go.
        // With many, going along the rows writes the result in its own order.
        let is_by_columns = self.blocks.rows <= MOST_ROWS;
        let (outer_count, inner_count) = if is_by_columns { (across, down) } else { (down, across) };
        for first in 0..outer_count {
            for second in 0..inner_count {
                let (left, right) = if is_by_columns { (second, first) } else { (first, second) };
                let (row, column) = (block.rows.start + left * TILE_ROWS, block.columns.start + right * width);
                let tile = Tile {
                    left: &panels.left[left * LEFT_PANEL..][..LEFT_PANEL],
                    right: &panels.right[right * right_panel(width)..][..inner.len() * width],
                    out: self.blocks.out.wrapping_add(row * self.blocks.columns + column),
                    stride: self.blocks.columns,
                    rows: TILE_ROWS.min(block.rows.end - row),
                    columns: width.min(block.columns.end - column),
                    upcoming: shares.next().unwrap_or_default(),
                    is_first: inner.start == 0 && !self.blocks.accumulates,
                };
                // SAFETY: the tile is inside a block that this thread took, and `left` is a whole panel.
                unsafe {
                    match tile.rows {
                        ..=2 => tile.compute::<S, 2, VECTORS, ROW, INNER>(simd),
                        3 | 4 => tile.compute::<S, 4, VECTORS, ROW, INNER>(simd),
                        _ => tile.compute::<S, TILE_ROWS, VECTORS, ROW, INNER>(simd),
                    }
                }
            }
        }
    }
}

struct Tile<'a> {
    left: &'a [f32],
    right: &'a [f32],
    out: *mut f32,
    stride: usize,
    rows: usize,
    columns: usize,
    /// Whether `out` holds no sums yet.
    is_first: bool,
    /// Cache lines to prefetch while this tile is computed.
    upcoming: &'a [*const u8],
}

impl Tile<'_> {
    /// # Safety
    /// No other thread may use the tile's part of `out`. `left` must have `ROWS` rows, each as long as `right` is.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices address three matrices at once")]
    unsafe fn compute<S: Simd, const ROWS: usize, const VECTORS: usize, const ROW: usize, const INNER: usize>(
        &self,
        simd: S,
    ) {
        let width = VECTORS * S::LANES;
        for row in 0..ROWS {
            prefetch(self.out.wrapping_add(row * self.stride + width - 1));
        }
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        // SAFETY: the caller's promises. A vector is nothing but f32 lanes.
        unsafe {
            let (length, mut index) = (self.right.len() / width, 0);
            for &line in self.upcoming.iter().take(length / UNROLL) {
                prefetch(line);
                for offset in 0..UNROLL {
                    self.add_terms::<S, ROWS, VECTORS, ROW, INNER>(simd, index + offset, &mut sums);
                }
                index += UNROLL;
            }
            while index + UNROLL <= length {
                for offset in 0..UNROLL {
                    self.add_terms::<S, ROWS, VECTORS, ROW, INNER>(simd, index + offset, &mut sums);
                }
                index += UNROLL;
            }
            for index in index..length {
                self.add_terms::<S, ROWS, VECTORS, ROW, INNER>(simd, index, &mut sums);
            }
            if (self.rows, self.columns) != (ROWS, width) {
                return self.store_part(&{ sums });
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let (out, sum) =
                        (self.out.add(row * self.stride).cast::<S::Vector>().add(vector), sums[row][vector]);
                    out.write_unaligned(match self.is_first {
                        true => sum,
                        false => simd.add(sum, out.read_unaligned()),
                    });
                }
            }
        }
    }

    /// # Safety
    /// Both panels must have this inner index.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices address three matrices at once")]
    unsafe fn add_terms<S: Simd, const ROWS: usize, const VECTORS: usize, const ROW: usize, const INNER: usize>(
        &self,
        simd: S,
        index: usize,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
    ) {
        // SAFETY: the caller's promise. A vector is nothing but f32 lanes.
        unsafe {
            let right = self.right.as_ptr().cast::<[S::Vector; VECTORS]>().add(index).read_unaligned();
            for row in 0..ROWS {
                let left = simd.splat(*self.left.get_unchecked(row * ROW + index * INNER));
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.mul_add(left, right[vector], sums[row][vector]);
                }
            }
        }
    }

    /// Stores a tile at the edge of the result.
    ///
    /// # Safety
    /// As for `compute`, and `Row` must be nothing but f32 lanes, at least one for each column.
    #[inline(always)]
    unsafe fn store_part<Row>(&self, sums: &[Row]) {
        for (row, sums) in sums[..self.rows].iter().enumerate() {
            // SAFETY: the caller's promises.
            let (out, sums) = unsafe {
                (
                    std::slice::from_raw_parts_mut(self.out.add(row * self.stride), self.columns),
                    std::slice::from_raw_parts(std::ptr::from_ref(sums).cast::<f32>(), self.columns),
                )
            };
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = if self.is_first { *sum } else { *out + sum });
        }
    }
}
