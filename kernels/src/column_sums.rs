//! The sum of each column of a matrix, or of the elementwise product of two.
//!
//! The order of each sum depends only on the sizes.

use std::ops::Range;

use crate::crew::share;
use crate::simd::{InstructionSet, Simd, Vectorized};

/// One task sums this many rows, in a strip of at most this many columns.
const BAND: usize = 128;
const WIDEST_STRIP: usize = 2048;

/// `matrix` and `factors` are row-major, with a column for each of `sums`, which must not be empty.
pub fn column_sums(matrix: &[f32], factors: Option<&[f32]>, sums: &mut [f32]) {
    let (columns, rows) = (sums.len(), matrix.len() / sums.len());
    let mut partial_sums = vec![0.0; rows.div_ceil(BAND) * columns];
    let mut tasks = Vec::new();
    for (band, sums) in partial_sums.chunks_mut(columns).enumerate() {
        for (strip, sums) in sums.chunks_mut(WIDEST_STRIP).enumerate() {
            let rows = band * BAND..rows.min((band + 1) * BAND);
            tasks.push(Strip { matrix, factors, columns, rows, first: strip * WIDEST_STRIP, sums });
        }
    }
    // Narrow strips are taken several at a time, so that each thread reads long runs of memory.
    let together = WIDEST_STRIP.div_ceil(4 * columns);
    share(tasks.chunks_mut(together), |strips| strips.iter_mut().for_each(|strip| InstructionSet::best().run(strip)));
    // There may be very many bands, so they are added in f64.
    let mut totals = vec![0.0; columns];
    for band in partial_sums.chunks(columns) {
        totals.iter_mut().zip(band).for_each(|(total, &sum)| *total += f64::from(sum));
    }
    sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = total as f32);
}

struct Strip<'a> {
    matrix: &'a [f32],
    factors: Option<&'a [f32]>,
    columns: usize,
    rows: Range<usize>,
    first: usize,
    sums: &'a mut [f32],
}

impl Vectorized for &mut Strip<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for row in self.rows.clone() {
            let start = row * self.columns + self.first;
            let terms = self.sums.iter_mut().zip(&self.matrix[start..]);
            match self.factors {
                Some(factors) => terms.zip(&factors[start..]).for_each(|((sum, term), factor)| *sum += term * factor),
                None => terms.for_each(|(sum, term)| *sum += term),
            }
        }
    }
}
