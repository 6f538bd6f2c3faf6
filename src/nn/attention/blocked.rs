//! The portable form of fused attention: one tile of scores at a time, skipping those that no query sees.

use super::plain::{LOWEST, shared_first};
use super::visibility::{Limits, visible};
use crate::Tree;
use crate::axis::{Axis, Name, NameList};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Attend, Binary};
use crate::trace::{NamedArray, constant, iota};
use crate::transform::{LoopOptions, cond, scan_with};
use crate::tree::tree_map;

/// A tile has this many queries, and as many keys; or fewer queries and more keys.
const TILE_SIDE: usize = 512;

/// The operands. Each loop slices those that have its axis.
#[derive(Clone, Tree)]
struct Tile {
    query: NamedArray,
    key: NamedArray,
    value: NamedArray,
    key_positions: NamedArray,
    limits: [Option<NamedArray>; 3],
    /// In the backward pass: the log-sums, the cotangent, and the mean slope of each softmax.
    saved: Vec<NamedArray>,
}

/// An axis, padded and cut into blocks.
#[derive(Clone, Copy)]
struct BlockedAxis {
    whole: Axis,
    count: Axis,
    block: Axis,
}

impl BlockedAxis {
    fn new(whole: Axis, most: usize, name: &str) -> Self {
        let count = whole.size.div_ceil(most);
        Self { whole, count: Name::new(name).sized(count), block: whole.name.sized(whole.size.div_ceil(count)) }
    }

    fn padding(&self) -> usize {
        self.count.size * self.block.size - self.whole.size
    }

    fn cut(&self, x: &NamedArray) -> Result<NamedArray> {
        if self.count.size == 1 || !x.ty().has(self.whole.name) {
            return Ok(x.clone());
        }
        let padded = if self.padding() > 0 { x.pad(self.whole.name(), 0, self.padding(), 0)? } else { x.clone() };
        padded.reshaped(&[self.whole.name], &[self.count, self.block])
    }

    fn join(&self, x: &NamedArray) -> Result<NamedArray> {
        if self.count.size == 1 {
            return Ok(x.clone());
        }
        let padded = self.whole.name.sized(self.count.size * self.block.size);
        x.reshaped(&[self.count.name, self.block.name], &[padded])?.sliced(self.whole, 0)
    }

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

struct Pass<'a> {
    attend: &'a Attend,
    queries: BlockedAxis,
    keys: BlockedAxis,
    /// That of the operands, and that of the sums.
    dtype: DType,
    wide: DType,
}

/// The results of the primitive for `attend`.
pub(super) fn pass(attend: &Attend, args: &[NamedArray]) -> Result<Vec<NamedArray>> {
    let operands = attend.operands(args);
    let (query, key, value) = (operands.query.clone(), operands.key.clone(), operands.value.clone());
    let queries = BlockedAxis::new(query.axis(attend.queries.as_str())?, TILE_SIDE, "#query_blocks");
    let keys =
        BlockedAxis::new(key.axis(attend.keys.as_str())?, TILE_SIDE * TILE_SIDE / queries.block.size, "#key_blocks");
    let pass = Pass { attend, queries, keys, dtype: query.dtype(), wide: query.dtype().accumulator() };

    let [first, mut end, mask] = [operands.first, operands.end, operands.mask].map(Option::<&NamedArray>::cloned);
    if keys.padding() > 0 && end.is_none() {
        end = Some(constant(DType::I32, keys.whole.size)?);
    }
    let limits =
        Limits { queries: Some(queries.whole), is_causal: attend.is_causal, window: attend.window, first, end, mask }
            .as_arrays()?;
    let saved = match operands.saved {
        [out, log_sums, cotangent] => {
            let mean_slope = (out.convert(pass.wide)? * cotangent.convert(pass.wide))?.sum(attend.features.as_str())?;
            vec![log_sums.clone(), cotangent.clone(), mean_slope]
        }
        _ => Vec::new(),
    };
    // The keys that pad the last block stand past every end.
    let key_positions = iota(keys.whole, DType::I32)?.with(Binary::Sub, keys.whole.size)?;
    let mut tiles =
        tree_map(&Tile { query, key, value, key_positions, limits, saved }, |x| keys.cut(&queries.cut(x)?))?;
    tiles.key_positions = tiles.key_positions.with(Binary::Add, keys.whole.size)?;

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

impl Pass<'_> {
    fn zeros_like(&self, x: &NamedArray) -> Result<NamedArray> {
        NamedArray::cleared(&x.ty().with_dtype(self.wide)?)
    }

    /// `state` after `update`, which gets the tile's scaled scores and a function that replaces the hidden ones.
    fn unless_hidden<S: Tree + Clone>(
        &self,
        tile: &Tile,
        state: &S,
        update: impl FnOnce(NamedArray, &dyn Fn(NamedArray, f64) -> Result<NamedArray>) -> Result<S>,
    ) -> Result<S> {
        let visible = visible(&tile.limits, &tile.key_positions)?;
        let hide = |x: NamedArray, by: f64| match &visible {
            Some(visible) => visible.expanded(x.axes())?.select(&x, &x.constant(by)?),
            None => Ok(x),
        };
        let run = || {
            let products = shared_first(&tile.query, &tile.key, &[self.attend.features], self.wide)?;
            update(products.with(Binary::Mul, f64::from_bits(self.attend.scale))?, &hide)
        };
        match &visible {
            Some(visible) if self.queries.count.size * self.keys.count.size > 1 => {
                cond(&visible.any(..)?, run, || Ok(state.clone()))
            }
            _ => run(),
        }
    }

    /// The softmax is rescaled as each tile raises the greatest score.
    fn forward(&self, tiles: &Tile) -> Result<[NamedArray; 2]> {
        let keys = self.attend.keys;
        let attend_block = |(): &(), rows: &Tile| {
            let weighted = self.zeros_like(&rows.query)?;
            let sum = NamedArray::cleared(&weighted.ty().unstacked(self.attend.features)?)?;
            let init = [sum.with(Binary::Add, LOWEST)?, sum, weighted];
            let step = |state: &[NamedArray; 3], tile: &Tile| {
                let [old_peak, sum, weighted] = state;
                let next = self.unless_hidden(tile, state, |scores, hide| {
                    let scores = hide(scores, LOWEST)?;
                    let peak = old_peak.maximum(scores.max(keys.as_str()))?.detached()?;
                    let (weights, decay) = (hide((scores - &peak)?.exp()?, 0.0)?, (old_peak - &peak)?.exp()?);
                    let values = shared_first(&weights.convert(self.dtype)?, &tile.value, &[keys], self.wide)?;
                    Ok([peak, ((sum * &decay)? + weights.sum(keys.as_str()))?, ((weighted * decay)? + values)?])
                })?;
                Ok((next, ()))
            };
            let ([peak, sum, weighted], ()) = self.keys.scan(&init, rows, step)?;
            let sees_none = sum.eq(0)?;
            let sum = sees_none.where_(1, sum)?;
            Ok(((), [(weighted / &sum)?.convert(self.dtype)?, sees_none.where_(0, peak + sum.log()?)?]))
        };
        Ok(self.queries.scan(&(), tiles, attend_block)?.1)
    }

    /// Each tile of weights is computed again, from the log-sums.
    fn backward(&self, tiles: &Tile) -> Result<[NamedArray; 3]> {
        let Attend { keys, features, scale, .. } = *self.attend;
        let of_key_block = |of_query: &NamedArray, columns: &Tile| {
            let step = |[of_key, of_value]: &[NamedArray; 2], (tile, of_query): &(Tile, NamedArray)| {
                let (log_sums, cotangent, mean_slope) = (&tile.saved[0], &tile.saved[1], &tile.saved[2]);
                let rows: NameList = tile.query.ty().names().filter(|&name| !tile.key.ty().has(name)).collect();
                let state = [of_query.clone(), of_key.clone(), of_value.clone()];
                let [of_query, of_key, of_value] = self.unless_hidden(tile, &state, |scores, hide| {
                    let weights = hide((scores - log_sums)?, f64::NEG_INFINITY)?.exp()?;
                    let slopes = (shared_first(cotangent, &tile.value, &[features], self.wide)? - mean_slope)?;
                    let slopes = (&weights * slopes)?.with(Binary::Mul, f64::from_bits(scale))?.convert(self.dtype)?;
                    Ok([
                        (of_query + shared_first(&slopes, &tile.key, &[keys], self.wide))?,
                        (of_key + shared_first(&slopes, &tile.query, &rows, self.wide))?,
                        (of_value + shared_first(&weights.convert(self.dtype)?, cotangent, &rows, self.wide))?,
                    ])
                })?;
                Ok(([of_key, of_value], of_query))
            };
            let zeros = [self.zeros_like(&columns.key)?, self.zeros_like(&columns.value)?];
            let (of_keys, of_query) = self.queries.scan(&zeros, &(columns.clone(), of_query.clone()), step)?;
            Ok((of_query, of_keys))
        };
        let (of_query, [of_key, of_value]) = self.keys.scan(&self.zeros_like(&tiles.query)?, tiles, of_key_block)?;
        Ok([of_query, of_key, of_value])
    }
}
