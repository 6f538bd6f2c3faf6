//! The forward pass: an online softmax, which is rescaled whenever a tile raises the maximum score.

use rayon::prelude::*;

use super::block::{Attention, Block, KEYS, ROWS, write_rows};
use crate::gemm::multiply;
use crate::simd::{InstructionSet, Simd, Vectorized, exp2};
use crate::threads::on_all_cores;

/// Writes the attended values, `[heads, rows, features]`, and the logarithm of each softmax's denominator,
/// `[heads, rows]`. A query that sees no key gets zeros in both.
pub fn forward(attention: &Attention, out: &mut [f32], log_sums: &mut [f32]) {
    forward_with(InstructionSet::best(), attention, out, log_sums);
}

pub(super) fn forward_with(set: InstructionSet, attention: &Attention, out: &mut [f32], log_sums: &mut [f32]) {
    let Attention { rows, features, .. } = *attention;
    on_all_cores(|| {
        let heads = out.par_chunks_mut(rows * features).zip(log_sums.par_chunks_mut(rows));
        heads.enumerate().for_each(|(head, (out, log_sums))| {
            let blocks = out.par_chunks_mut(ROWS * features).zip(log_sums.par_chunks_mut(ROWS));
            blocks.enumerate().with_max_len(1).for_each(|(block, (out, log_sums))| {
                set.run(Task { attention, head, start: block * ROWS, out, log_sums });
            });
        });
    });
}

struct Task<'a> {
    attention: &'a Attention<'a>,
    head: usize,
    start: usize,
    out: &'a mut [f32],
    log_sums: &'a mut [f32],
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let block = Block::new(self.attention, self.head, self.start);
        // Finite, so that a lane that has seen no key yet has no infinity to subtract from another.
        let (mut peaks, mut sums) = ([f32::MIN; ROWS], [0.0f32; ROWS]);
        let (mut weighted, mut tile) = (vec![[0.0; ROWS]; self.attention.features], [[0.0; ROWS]; KEYS]);
        for keys in block.tiles() {
            let (scores, old_peaks) = (&mut tile[..keys.len()], peaks);
            block.scores(simd, &keys, scores);
            for lanes in scores.iter() {
                for lane in 0..ROWS {
                    peaks[lane] = if lanes[lane] > peaks[lane] { lanes[lane] } else { peaks[lane] };
                }
            }
            let mut decays = [0.0; ROWS];
            for lane in 0..ROWS {
                decays[lane] = exp2(simd, old_peaks[lane] - peaks[lane]);
                sums[lane] *= decays[lane];
            }
            for lanes in weighted.iter_mut() {
                for lane in 0..ROWS {
                    lanes[lane] *= decays[lane];
                }
            }
            for lanes in scores.iter_mut() {
                for lane in 0..ROWS {
                    lanes[lane] = exp2(simd, lanes[lane] - peaks[lane]);
                    sums[lane] += lanes[lane];
                }
            }
            let values = block.tile_of(self.attention.value, &keys).transposed();
            multiply::<S, true>(simd, weighted.as_flattened_mut(), values, scores.as_flattened(), ROWS);
        }
        write_rows(&weighted, &sums.map(|sum| if sum == 0.0 { 0.0 } else { sum.recip() }), self.out);
        for ((log_sum, peak), sum) in self.log_sums.iter_mut().zip(peaks).zip(sums) {
            *log_sum = if sum == 0.0 { 0.0 } else { (peak + sum.log2()) * std::f32::consts::LN_2 };
        }
    }
}
