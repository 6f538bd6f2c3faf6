//! The portable form of fused attention, in plain XLA operations. Like FlashAttention, it computes one tile of scores
//! at a time, and skips the tiles that are fully masked.

use super::plain::{MASKED_SCORE, batched_product};
use super::visibility::{KeyLimits, visible};
use crate::Tree;
use crate::axis::{Axis, Name, NameList};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Attend, Binary};
use crate::trace::{NamedArray, constant, iota};
use crate::transform::{LoopOptions, cond, scan_with};
use crate::tree::tree_map;

/// A tile has at most this many queries, and at most the square of this many scores. With fewer queries, a tile
/// therefore has more keys.
const TILE_SIDE: usize = 512;

/// The operands of attention, or a block of them. Each loop slices the arrays that have its axis.
#[derive(Clone, Tree)]
struct Tile {
    query: NamedArray,
    key: NamedArray,
    value: NamedArray,
    key_positions: NamedArray,
    /// `[first, end, mask]`, from [`KeyLimits::as_arrays`].
    limits: [Option<NamedArray>; 3],
    /// Empty in the forward pass. In the backward pass it holds, for each query: the log-sum-exp of its scores, the
    /// cotangent of its output, and the weighted mean of the cotangents of its attention weights.
    residuals: Vec<NamedArray>,
}

/// An axis that is padded and split into blocks of equal size.
#[derive(Clone, Copy)]
struct BlockedAxis {
    /// The axis before padding.
    full: Axis,
    /// One entry for each block.
    count: Axis,
    /// The entries of one block, under the name of the full axis.
    block: Axis,
}

impl BlockedAxis {
    fn new(full: Axis, max_block_size: usize, name: &str) -> Self {
        let count = full.size.div_ceil(max_block_size);
        Self { full, count: Name::new(name).sized(count), block: full.name.sized(full.size.div_ceil(count)) }
    }

    fn padding(&self) -> usize {
        self.count.size * self.block.size - self.full.size
    }

    /// Pads this axis of `x` with zeros and splits it into blocks. An array without the axis is returned unchanged.
    fn split(&self, x: &NamedArray) -> Result<NamedArray> {
        if self.count.size == 1 || !x.ty().has(self.full.name) {
            return Ok(x.clone());
        }
        let padded = if self.padding() > 0 { x.pad(self.full.name(), 0, self.padding(), 0)? } else { x.clone() };
        padded.reshaped(&[self.full.name], &[self.count, self.block])
    }

    /// The inverse of [`split`](Self::split).
    fn join(&self, x: &NamedArray) -> Result<NamedArray> {
        if self.count.size == 1 {
            return Ok(x.clone());
        }
        let padded = self.full.name.sized(self.count.size * self.block.size);
        x.reshaped(&[self.count.name, self.block.name], &[padded])?.sliced(self.full, 0)
    }

    /// Scans over the blocks. A single block needs no loop.
    fn scan<C: Tree, X: Tree, Y: Tree>(
        &self,
        init: &C,
        inputs: &X,
        step: impl FnOnce(&C, &X) -> Result<(C, Y)>,
    ) -> Result<(C, Y)> {
        if self.count.size == 1 {
            step(init, inputs)
        } else {
            scan_with(self.count, &LoopOptions::new(), init, inputs, step)
        }
    }
}

/// The settings that all tiles of one forward or backward pass share.
struct TiledPass<'a> {
    attend: &'a Attend,
    queries: BlockedAxis,
    keys: BlockedAxis,
    /// The dtype of the operands.
    dtype: DType,
    /// The dtype that sums are accumulated in.
    wide: DType,
}

/// Computes the results of the attention primitive `attend`, forward or backward, from its operands `args`.
pub(super) fn tiled_attention(attend: &Attend, args: &[NamedArray]) -> Result<Vec<NamedArray>> {
    let operands = attend.operands(args);
    let (query, key, value) = (operands.query.clone(), operands.key.clone(), operands.value.clone());
    let queries = BlockedAxis::new(query.axis(attend.queries.as_str())?, TILE_SIDE, "#query_blocks");
    let keys =
        BlockedAxis::new(key.axis(attend.keys.as_str())?, TILE_SIDE * TILE_SIDE / queries.block.size, "#key_blocks");
    let pass = TiledPass { attend, queries, keys, dtype: query.dtype(), wide: query.dtype().accumulator() };

    let [first, mut end, mask] = [operands.first, operands.end, operands.mask].map(Option::<&NamedArray>::cloned);
    if keys.padding() > 0 && end.is_none() {
        end = Some(constant(DType::I32, keys.full.size)?);
    }
    let limits =
        KeyLimits { queries: Some(queries.full), is_causal: attend.is_causal, window: attend.window, first, end, mask }
            .as_arrays()?;
    let residuals = match operands.saved {
        [out, log_sums, cotangent] => {
            let mean_weight_cotangent =
                (out.convert(pass.wide)? * cotangent.convert(pass.wide))?.sum(attend.features.as_str())?;
            vec![log_sums.clone(), cotangent.clone(), mean_weight_cotangent]
        }
        _ => Vec::new(),
    };
    // `split` pads with zeros. Shifting the positions down before it and up after it gives each padded key the position
    // `keys.full.size`, which `end` always masks.
    let key_positions = iota(keys.full, DType::I32)?.with(Binary::Sub, keys.full.size)?;
    let mut tiles =
        tree_map(&Tile { query, key, value, key_positions, limits, residuals }, |x| keys.split(&queries.split(x)?))?;
    tiles.key_positions = tiles.key_positions.with(Binary::Add, keys.full.size)?;

    if attend.is_backward {
        let [query, key, value] = pass.backward(&tiles)?;
        let joined = [queries.join(&query)?, keys.join(&key)?, keys.join(&value)?];
        return joined
            .iter()
            .zip(args)
            .map(|(cotangent, x)| cotangent.convert(pass.dtype)?.expanded(x.axes()))
            .collect();
    }
    let [out, log_sums] = pass.forward(&tiles)?;
    Ok(vec![queries.join(&out)?.expanded(args[0].axes())?, queries.join(&log_sums)?])
}

impl TiledPass<'_> {
    fn zeros_like(&self, x: &NamedArray) -> Result<NamedArray> {
        NamedArray::cleared(&x.ty().with_dtype(self.wide)?)
    }

    /// Returns the state that `update` computes for `tile`, or `state` unchanged if the tile is fully masked. `update`
    /// gets the tile's scaled scores, and a function that sets the masked entries of an array to a value.
    fn unless_masked<S: Tree + Clone>(
        &self,
        tile: &Tile,
        state: &S,
        update: impl FnOnce(NamedArray, &dyn Fn(NamedArray, f64) -> Result<NamedArray>) -> Result<S>,
    ) -> Result<S> {
        let visible = visible(&tile.limits, &tile.key_positions)?;
        let fill_masked = |x: NamedArray, value: f64| match &visible {
            Some(visible) => visible.expanded(x.axes())?.select(&x, &x.constant(value)?),
            None => Ok(x),
        };
        let run = || {
            let products = batched_product(&tile.query, &tile.key, &[self.attend.features], self.wide)?;
            update(products.with(Binary::Mul, f64::from_bits(self.attend.scale))?, &fill_masked)
        };
        match &visible {
            Some(visible) if self.queries.count.size * self.keys.count.size > 1 => {
                cond(&visible.any(..)?, run, || Ok(state.clone()))
            }
            _ => run(),
        }
    }

    /// Returns the output and the log-sum-exp of each query's scores. This is the online softmax: the running sums are
    /// rescaled whenever a tile raises the maximum score.
    fn forward(&self, tiles: &Tile) -> Result<[NamedArray; 2]> {
        let keys = self.attend.keys;
        let attend_block = |(): &(), rows: &Tile| {
            let weighted = self.zeros_like(&rows.query)?;
            let sum = NamedArray::cleared(&weighted.ty().unstacked(self.attend.features)?)?;
            let init = [sum.with(Binary::Add, MASKED_SCORE)?, sum, weighted];
            let step = |state: &[NamedArray; 3], tile: &Tile| {
                let [old_max, sum, weighted] = state;
                let next = self.unless_masked(tile, state, |scores, fill_masked| {
                    let scores = fill_masked(scores, MASKED_SCORE)?;
                    let max = old_max.maximum(scores.max(keys.as_str()))?.detached()?;
                    let (weights, rescale) = (fill_masked((scores - &max)?.exp()?, 0.0)?, (old_max - &max)?.exp()?);
                    let values = batched_product(&weights.convert(self.dtype)?, &tile.value, &[keys], self.wide)?;
                    Ok([max, ((sum * &rescale)? + weights.sum(keys.as_str()))?, ((weighted * rescale)? + values)?])
                })?;
                Ok((next, ()))
            };
            let ([max, sum, weighted], ()) = self.keys.scan(&init, rows, step)?;
            let is_fully_masked = sum.eq(0)?;
            let sum = is_fully_masked.where_(1, sum)?;
            Ok(((), [(weighted / &sum)?.convert(self.dtype)?, is_fully_masked.where_(0, max + sum.log()?)?]))
        };
        Ok(self.queries.scan(&(), tiles, attend_block)?.1)
    }

    /// Returns the cotangents of the query, key and value. Each tile of attention weights is rematerialized from the
    /// log-sum-exps.
    fn backward(&self, tiles: &Tile) -> Result<[NamedArray; 3]> {
        let Attend { keys, features, scale, .. } = *self.attend;
        let backward_key_block = |d_query: &NamedArray, columns: &Tile| {
            let step = |[d_key, d_value]: &[NamedArray; 2], (tile, d_query): &(Tile, NamedArray)| {
                let (log_sums, cotangent, mean_weight_cotangent) =
                    (&tile.residuals[0], &tile.residuals[1], &tile.residuals[2]);
                let rows: NameList = tile.query.ty().names().filter(|&name| !tile.key.ty().has(name)).collect();
                let state = [d_query.clone(), d_key.clone(), d_value.clone()];
                let [d_query, d_key, d_value] = self.unless_masked(tile, &state, |scores, fill_masked| {
                    let weights = fill_masked((scores - log_sums)?, f64::NEG_INFINITY)?.exp()?;
                    let centered =
                        (batched_product(cotangent, &tile.value, &[features], self.wide)? - mean_weight_cotangent)?;
                    let d_scores =
                        (&weights * centered)?.with(Binary::Mul, f64::from_bits(scale))?.convert(self.dtype)?;
                    Ok([
                        (d_query + batched_product(&d_scores, &tile.key, &[keys], self.wide))?,
                        (d_key + batched_product(&d_scores, &tile.query, &rows, self.wide))?,
                        (d_value + batched_product(&weights.convert(self.dtype)?, cotangent, &rows, self.wide))?,
                    ])
                })?;
                Ok(([d_key, d_value], d_query))
            };
            let zeros = [self.zeros_like(&columns.key)?, self.zeros_like(&columns.value)?];
            let (d_key_and_value, d_query) = self.queries.scan(&zeros, &(columns.clone(), d_query.clone()), step)?;
            Ok((d_query, d_key_and_value))
        };
        let (d_query, [d_key, d_value]) = self.keys.scan(&self.zeros_like(&tiles.query)?, tiles, backward_key_block)?;
        Ok([d_query, d_key, d_value])
    }
}
