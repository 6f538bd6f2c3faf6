//! A bf16 matrix times a few f32 vectors, summed in f32. The matrix is read from memory once.
//!
//! The order of each sum depends on the sizes and the instruction set, and not on the threads.

use crate::crew::share;
use crate::simd::{InstructionSet, Simd, Vectorized, prefetch, widen};

/// The weights in one task: a few microseconds of reading.
const TASK_SIZE: usize = 1 << 15;
/// The prefetch distance, in weights. The hardware prefetcher stops at every page boundary.
const PREFETCH_DISTANCE: usize = 1024;
/// Rows up to this long load faster if they are prefetched one after another, and longer ones if they are interleaved.
const LONGEST_SHORT_ROW: usize = 1024;
/// The weights in one cache line.
const LINE: usize = 32;

/// The operands of a product.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    /// The bits of bf16 numbers.
    pub matrix: &'a [u16],
    /// `[vectors, inner]`.
    pub vectors: &'a [f32],
    /// The size of the axis that is summed over. No size may be zero.
    pub inner: usize,
}

impl Product<'_> {
    /// For a matrix of `[outputs, inner]`, fills `out` as `[outputs, vectors]`.
    pub fn along_rows(self, out: &mut [f32]) {
        self.along_rows_with(InstructionSet::best(), out);
    }

    /// For a matrix of `[inner, outputs]`, fills `out` as `[vectors, outputs]`.
    pub fn along_columns(self, out: &mut [f32]) {
        self.along_columns_with(InstructionSet::best(), out);
    }

    /// The numbers of vectors and of outputs.
    fn sizes(self, out: &[f32]) -> (usize, usize) {
        let (count, outputs) = (self.vectors.len() / self.inner, self.matrix.len() / self.inner);
        assert_eq!(out.len(), count * outputs, "the result has another size");
        (count, outputs)
    }

    fn along_rows_with(self, instructions: InstructionSet, out: &mut [f32]) {
        let ((count, _), rows) = (self.sizes(out), TASK_SIZE.div_ceil(self.inner));
        let tasks = self.matrix.chunks(rows * self.inner).zip(out.chunks_mut(rows * count));
        share(tasks, |(matrix, out)| instructions.run(Rows { product: Product { matrix, ..self }, out }));
    }

    /// Narrow strips of columns would be slow to read, so the rows are shared out too, in bands.
    fn along_columns_with(self, instructions: InstructionSet, out: &mut [f32]) {
        const WIDEST_STRIP: usize = 2048;
        const FEWEST_ROWS: usize = 64;
        const ENOUGH_TASKS: usize = 32;
        let (count, outputs) = self.sizes(out);
        let strips = outputs.div_ceil(WIDEST_STRIP);
        let (width, height) = (outputs.div_ceil(strips), self.inner.div_ceil(ENOUGH_TASKS.div_ceil(strips)));
        let height = height.max(FEWEST_ROWS).max(TASK_SIZE / width).next_multiple_of(4);
        let columns = |task: usize| task % strips * width..outputs.min((task % strips + 1) * width);
        let rows = |task: usize| task / strips * height..self.inner.min((task / strips + 1) * height);

        let mut partial_sums = vec![0.0; self.inner.div_ceil(height) * strips * count * width];
        share(partial_sums.chunks_mut(count * width).enumerate(), |(task, sums)| {
            instructions.run(Tile { product: self, rows: rows(task), columns: columns(task), sums });
        });
        out.fill(0.0);
        for (task, sums) in partial_sums.chunks(count * width).enumerate() {
            for (out, sums) in out.chunks_mut(outputs).zip(sums.chunks(width)) {
                out[columns(task)].iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
            }
        }
    }
}

/// Loads one vector from the start of `values`.
#[inline(always)]
fn load<S: Simd>(values: &[f32]) -> S::Vector {
    assert!(size_of::<S::Vector>() <= size_of_val(values));
    // SAFETY: there are enough values, and a vector is nothing but f32 lanes.
    unsafe { values.as_ptr().cast::<S::Vector>().read_unaligned() }
}

/// Some rows of a matrix of `[outputs, inner]`.
struct Rows<'a> {
    product: Product<'a>,
    out: &'a mut [f32],
}

impl Vectorized for Rows<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Product { matrix, vectors, inner } = self.product;
        for (row, out) in matrix.chunks_exact(inner).zip(self.out.chunks_exact_mut(vectors.len() / inner)) {
            // Three vectors' sums fill most of 16 registers.
            for (vectors, out) in vectors.chunks(3 * inner).zip(out.chunks_mut(3)) {
                match out.len() {
                    1 => dot_products::<S, 1>(simd, row, vectors, out),
                    2 => dot_products::<S, 2>(simd, row, vectors, out),
                    _ => dot_products::<S, 3>(simd, row, vectors, out),
                }
            }
        }
    }
}

#[inline(always)]
fn dot_products<S: Simd, const COUNT: usize>(simd: S, row: &[u16], vectors: &[f32], out: &mut [f32]) {
    let (lines, rest) = row.as_chunks::<LINE>();
    let vectors: [_; COUNT] =
        std::array::from_fn(|index| vectors[index * row.len()..][..row.len()].as_chunks::<LINE>());
    let mut sums = [[simd.splat(0.0); 4]; COUNT];
    for (position, line) in lines.iter().enumerate() {
        prefetch(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        for part in 0..LINE / S::LANES {
            let weights = simd.widen(&line[part * S::LANES..]);
            for index in 0..COUNT {
                let entries = load::<S>(&vectors[index].0[position][part * S::LANES..]);
                sums[index][part % 4] = simd.mul_add(weights, entries, sums[index][part % 4]);
            }
        }
    }
    let one = simd.splat(1.0);
    for index in 0..COUNT {
        let [a, b, c, d] = sums[index];
        let total = simd.mul_add(simd.mul_add(a, one, b), one, simd.mul_add(c, one, d));
        let mut lanes = [0.0; 16];
        assert!(size_of::<S::Vector>() <= size_of_val(&lanes));
        // SAFETY: there is room for the vector, which is nothing but f32 lanes.
        unsafe { lanes.as_mut_ptr().cast::<S::Vector>().write_unaligned(total) };
        let four: [f32; 4] = std::array::from_fn(|lane| {
            (lane + 4..S::LANES).step_by(4).fold(lanes[lane], |sum, other| sum + lanes[other])
        });
        out[index] = (four[0] + four[2]) + (four[1] + four[3]);
        for (&weight, &entry) in rest.iter().zip(vectors[index].1) {
            out[index] = simd.scalar_mul_add(widen(weight), entry, out[index]);
        }
    }
}

/// A part of a matrix of `[inner, outputs]`, whose terms are added to `sums`, which has a row for each vector.
struct Tile<'a> {
    product: Product<'a>,
    rows: std::ops::Range<usize>,
    columns: std::ops::Range<usize>,
    sums: &'a mut [f32],
}

impl Tile<'_> {
    #[inline(always)]
    fn add_rows<S: Simd, const COUNT: usize>(&mut self, simd: S, first: usize) {
        let Product { matrix, vectors, inner } = self.product;
        let (outputs, width) = (matrix.len() / inner, self.sums.len() / (vectors.len() / inner));
        let next_rows = matrix.as_ptr().wrapping_add((first + COUNT) * outputs);
        let rows: [_; COUNT] =
            std::array::from_fn(|row| matrix[(first + row) * outputs..][self.columns.clone()].as_chunks::<LINE>());
        for (vector, sums) in vectors.chunks_exact(inner).zip(self.sums.chunks_exact_mut(width)) {
            let entries: [f32; COUNT] = std::array::from_fn(|row| vector[first + row]);
            let (lines, rest) = sums[..self.columns.len()].as_chunks_mut::<LINE>();
            for (position, line) in lines.iter_mut().enumerate() {
                let mut sums = *line;
                for row in 0..COUNT {
                    let weights = &rows[row].0[position];
                    prefetch(match outputs <= LONGEST_SHORT_ROW {
                        true => next_rows.wrapping_add((position * COUNT + row) * LINE),
                        false => weights.as_ptr().wrapping_add(COUNT * outputs),
                    });
                    for lane in 0..LINE {
                        sums[lane] = simd.scalar_mul_add(widen(weights[lane]), entries[row], sums[lane]);
                    }
                }
                *line = sums;
            }
            for row in 0..COUNT {
                for (sum, &weight) in rest.iter_mut().zip(rows[row].1) {
                    *sum = simd.scalar_mul_add(widen(weight), entries[row], *sum);
                }
            }
        }
    }
}

impl Vectorized for Tile<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let rest = self.rows.end - self.rows.len() % 4;
        for first in (self.rows.start..rest).step_by(4) {
            self.add_rows::<S, 4>(simd, first);
        }
        for row in rest..self.rows.end {
            self.add_rows::<S, 1>(simd, row);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, which bf16 holds, and whose sums are exact in any order.
    fn numbers(count: usize, seed: usize) -> Vec<f32> {
        (0..count).map(|index| ((index + seed) * 7919 % 1009 % 15) as f32 - 7.0).collect()
    }

    #[test]
    fn both_orders_give_the_plain_sums_with_every_instruction_set() {
        for (count, inner, outputs) in
            [(1, 1, 1), (1, 576, 200), (2, 31, 4099), (3, 333, 517), (7, 65, 33), (1, 40_001, 3)]
        {
            let (weights, vectors) = (numbers(inner * outputs, 0), numbers(count * inner, 5));
            let matrix: Vec<u16> = weights.iter().map(|weight| (weight.to_bits() >> 16) as u16).collect();
            let product = Product { matrix: &matrix, vectors: &vectors, inner };
            let sum = |vector: usize, first: usize, step: usize| -> f32 {
                (0..inner).map(|index| vectors[vector * inner + index] * weights[first + index * step]).sum()
            };
            let of_rows: Vec<f32> = (0..count * outputs).map(|at| sum(at % count, at / count * inner, 1)).collect();
            let of_columns: Vec<f32> =
                (0..count * outputs).map(|at| sum(at / outputs, at % outputs, outputs)).collect();
            for instructions in InstructionSet::available() {
                let mut out = vec![f32::NAN; count * outputs];
                product.along_rows_with(instructions, &mut out);
                assert_eq!(out, of_rows, "{instructions:?}, {count} × {inner} × {outputs}");
                product.along_columns_with(instructions, &mut out);
                assert_eq!(out, of_columns, "{instructions:?}, {count} × {inner} × {outputs}");
            }
        }
    }
}
