//! Products of matrices that are small enough to stay in the cache, so nothing is repacked.

use crate::simd::Simd;

/// The number of columns is a multiple of this.
pub const COLUMN_STEP: usize = 16;

/// The left factor, whose elements are read one at a time, so it can be row-major or column-major.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    data: &'a [f32],
    rows: usize,
    inner: usize,
    row_stride: usize,
    inner_stride: usize,
}

impl<'a> Left<'a> {
    /// A row-major matrix whose rows are `width` long.
    #[inline(always)]
    pub fn rows_of(data: &'a [f32], width: usize) -> Self {
        Self { data, rows: data.len() / width, inner: width, row_stride: width, inner_stride: 1 }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.inner,
            inner: self.rows,
            row_stride: self.inner_stride,
            inner_stride: self.row_stride,
        }
    }
}

/// `out = left · right`, or with `ADD`, `out += left · right`. Both are row-major, with `columns` columns.
#[inline(always)]
pub fn multiply<S: Simd, const ADD: bool>(simd: S, out: &mut [f32], left: Left, right: &[f32], columns: usize) {
    assert!(
        columns.is_multiple_of(COLUMN_STEP) && out.len() == left.rows * columns && right.len() == left.inner * columns
    );
    let product = Product { simd, out: out.as_mut_ptr(), left, right: right.as_ptr(), columns };
    let mut column = 0;
    while column < columns {
        let vectors = (columns - column) / S::LANES;
        // SAFETY: the sizes were checked above, and each strip ends within the columns.
        column += unsafe {
            match vectors {
                4.. if S::HAS_MANY_REGISTERS => product.strip::<4, ADD>(column),
                2.. => product.strip::<2, ADD>(column),
                _ => product.strip::<1, ADD>(column),
            }
        };
    }
}

struct Product<'a, S> {
    simd: S,
    out: *mut f32,
    left: Left<'a>,
    right: *const f32,
    columns: usize,
}

impl<S: Simd> Product<'_, S> {
    /// Computes `VECTORS` vectors of columns in all rows, and gives the number of those columns.
    ///
    /// # Safety
    /// Those columns must be inside the result.
    #[inline(always)]
    unsafe fn strip<const VECTORS: usize, const ADD: bool>(&self, column: usize) -> usize {
        let mut row = 0;
        while row < self.left.rows {
            // SAFETY: each tile ends within the rows. Six rows fill the registers; eight are better as two fours.
            row += unsafe {
                match self.left.rows - row {
                    4 | 5 | 8 => self.tile::<4, VECTORS, ADD>(row, column),
                    6.. => self.tile::<6, VECTORS, ADD>(row, column),
                    _ => self.tile::<1, VECTORS, ADD>(row, column),
                }
            };
        }
        VECTORS * S::LANES
    }

    /// Computes a tile that is held in registers, and gives the number of its rows.
    ///
    /// # Safety
    /// The tile must be inside the result.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices address three matrices at once")]
    unsafe fn tile<const ROWS: usize, const VECTORS: usize, const ADD: bool>(
        &self,
        row: usize,
        column: usize,
    ) -> usize {
        let (simd, Left { data, inner, row_stride, inner_stride, .. }) = (self.simd, self.left);
        // SAFETY: the tile is within the result, so its rows are within `left` and its columns within `right`.
        unsafe {
            let out =
                |r: usize, v: usize| self.out.add((row + r) * self.columns + column + v * S::LANES).cast::<S::Vector>();
            let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
            for r in (0..ROWS).filter(|_| ADD) {
                for v in 0..VECTORS {
                    sums[r][v] = out(r, v).read_unaligned();
                }
            }
            for k in 0..inner {
                let right = self.right.add(k * self.columns + column).cast::<[S::Vector; VECTORS]>().read_unaligned();
                for r in 0..ROWS {
                    let left = simd.splat(*data.get_unchecked((row + r) * row_stride + k * inner_stride));
                    for v in 0..VECTORS {
                        sums[r][v] = simd.mul_add(left, right[v], sums[r][v]);
                    }
                }
            }
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    out(r, v).write_unaligned(sums[r][v]);
                }
            }
        }
        ROWS
    }
}
