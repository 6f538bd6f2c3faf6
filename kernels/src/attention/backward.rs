//! The backward pass, which recomputes each tile of attention weights.

use rayon::prelude::*;

use super::block::{Attention, Block, KEYS, ROWS, across_lanes, write_rows};
use crate::gemm::{Left, multiply};
use crate::simd::{InstructionSet, Simd, Vectorized, exp2};
use crate::threads::on_all_cores;

/// The results of the forward pass, and the cotangent of `out`.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub out: &'a [f32],
    pub log_sums: &'a [f32],
    pub cotangent: &'a [f32],
}

/// Where the cotangents of the operands go.
pub struct Gradients<'a> {
    pub query: &'a mut [f32],
    pub key: &'a mut [f32],
    pub value: &'a mut [f32],
}

pub fn backward(attention: &Attention, saved: &Saved, gradients: Gradients) {
    backward_with(InstructionSet::best(), attention, saved, gradients);
}

pub(super) fn backward_with(set: InstructionSet, attention: &Attention, saved: &Saved, gradients: Gradients) {
    let Attention { rows, keys, features, .. } = *attention;
    let heads = gradients.query.len() / (rows * features);
    on_all_cores(|| {
        // All blocks of a head add to the gradients of its keys. With too few heads for the threads, the blocks
        // are divided into parts, each with a partial sum. Those are added in order, so the result is deterministic.
        let parts = (2 * rayon::current_num_threads()).div_ceil(heads).min(rows.div_ceil(ROWS));
        let of_keys =
            gradients.key.par_chunks_mut(keys * features).zip(gradients.value.par_chunks_mut(keys * features));
        let by_head = gradients.query.par_chunks_mut(rows * features).zip(of_keys).enumerate().with_max_len(1);
        by_head.for_each(|(head, (query, (key, value)))| {
            let mut spare = vec![0.0; (parts - 1) * 2 * key.len()];
            let mut tasks =
                vec![Task { attention, saved, head, blocks: Vec::new(), key: &mut *key, value: &mut *value }];
            for sums in spare.chunks_mut(2 * keys * features) {
                let (key, value) = sums.split_at_mut(keys * features);
                tasks.push(Task { attention, saved, head, blocks: Vec::new(), key, value });
            }
            for (block, query) in query.chunks_mut(ROWS * features).enumerate() {
                tasks[block % parts].blocks.push((block * ROWS, query));
            }
            tasks.into_par_iter().for_each(|task| set.run(task));
            for sums in spare.chunks(2 * keys * features) {
                key.iter_mut().chain(value.iter_mut()).zip(sums).for_each(|(total, term)| *total += term);
            }
        });
    });
}

/// Some blocks of one head.
struct Task<'a> {
    attention: &'a Attention<'a>,
    saved: &'a Saved<'a>,
    head: usize,
    /// The first query of each, and where the gradient of its queries goes.
    blocks: Vec<(usize, &'a mut [f32])>,
    key: &'a mut [f32],
    value: &'a mut [f32],
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (attention, saved, features) = (self.attention, self.saved, self.attention.features);
        let (mut weight_tile, mut slope_tile) = ([[0.0; ROWS]; KEYS], [[0.0; ROWS]; KEYS]);
        self.key.fill(0.0);
        self.value.fill(0.0);
        for (start, of_queries) in self.blocks {
            let block = Block::new(attention, self.head, start);
            let [queries, cotangent] = [attention.query, saved.cotangent].map(|array| {
                let mut whole_block = block.own(array).to_vec();
                whole_block.resize(ROWS * features, 0.0);
                whole_block
            });
            let cotangent_across = across_lanes(&cotangent, features, 1.0);
            // The softmax's gradient subtracts the weighted mean of the weights' cotangents, which is `cotangent · out`.
            let (mut log_sums, mut means) = ([0.0; ROWS], [0.0; ROWS]);
            for (lane, (out, cotangent)) in
                block.own(saved.out).chunks(features).zip(cotangent.chunks(features)).enumerate()
            {
                log_sums[lane] = saved.log_sums[block.rows.start + lane] * std::f32::consts::LOG2_E;
                means[lane] = out.iter().zip(cotangent).map(|(out, cotangent)| out * cotangent).sum();
            }
            let mut sums = vec![[0.0; ROWS]; features];
            for keys in block.tiles() {
                let (weights, slopes) = (&mut weight_tile[..keys.len()], &mut slope_tile[..keys.len()]);
                block.scores(simd, &keys, weights);
                let values = block.tile_of(attention.value, &keys);
                multiply::<S, false>(simd, slopes.as_flattened_mut(), values, cotangent_across.as_flattened(), ROWS);
                for (weights, slopes) in weights.iter_mut().zip(slopes.iter_mut()) {
                    for lane in 0..ROWS {
                        weights[lane] = exp2(simd, weights[lane] - log_sums[lane]);
                        slopes[lane] = weights[lane] * (slopes[lane] - means[lane]) * attention.scale;
                    }
                }
                let (weights, slopes) = (weights.as_flattened(), slopes.as_flattened());
                let tile = keys.start * features..keys.end * features;
                multiply::<S, true>(
                    simd,
                    &mut self.value[tile.clone()],
                    Left::rows_of(weights, ROWS),
                    &cotangent,
                    features,
                );
                multiply::<S, true>(simd, &mut self.key[tile], Left::rows_of(slopes, ROWS), &queries, features);
                multiply::<S, true>(
                    simd,
                    sums.as_flattened_mut(),
                    block.tile_of(attention.key, &keys).transposed(),
                    slopes,
                    ROWS,
                );
            }
            write_rows(&sums, &[1.0; ROWS], of_queries);
        }
    }
}
