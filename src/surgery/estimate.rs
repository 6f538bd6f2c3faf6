//! Estimates from the weights how much dropping, moving or pooling entries changes the outputs.
//!
//! The weights show how much a part can contribute, not how much the model relies on it, so the estimates are rough.
//! The thresholds between severities are calibrated on the perplexities in `docs/reshaping.md`.

use super::impact::{Certainty, Impact, Severity};
use super::magnitude::{scores, tensors_by_block};
use super::plan::AxisPlan;
use crate::axis_map::model::{Model, Tensor};
use crate::axis_map::{Filling, SizedFactor};
use crate::dtype::{DType, Number};
use crate::store::header::array_type;
use crate::store::text::{quoted, some};

/// A layer counts as idle if the norm of its output weights is below this fraction of the average layer's.
const IDLE: f64 = 0.02;
/// The largest fractions of all layers' output weights whose removal counts as small, and as large.
const LAYER_LIMITS: [f64; 2] = [0.15, 0.3];
/// The largest losses that count as negligible, small and large. A loss is a fraction of a block's scores or, for
/// pooling, of the sum of squared weights.
const ENTRY_LIMITS: [f64; 3] = [1e-4, 0.05, 0.25];
/// How many blocks are read, which keeps the estimate cheap compared with the resize.
const BLOCKS: usize = 4;
/// A tensor is sampled in this many evenly spaced runs.
const SAMPLE_RUNS: usize = 8;
/// The number of consecutive values in each run.
const RUN_LENGTH: usize = 1024;

fn float_type(tensor: &Tensor) -> Option<DType> {
    array_type(tensor.stored.entry.dtype).filter(|dtype| dtype.is_float() && !tensor.is_quantized())
}

/// Reads `count` values of a tensor from the flat index `start`. They are too few to be worth starting XLA for.
fn values(tensor: &Tensor, start: usize, count: usize) -> Option<Vec<f64>> {
    let dtype = float_type(tensor)?;
    let bytes = tensor.stored.data.part((start * dtype.size()) as u64, (count * dtype.size()) as u64).read().ok()?;
    Some(bytes.chunks(dtype.size()).map(|bytes| Number::read(bytes, dtype).to_f64()).collect())
}

/// Estimates `sum((tensor - centre)^2)` from a sample.
fn squares_around(tensor: &Tensor, centre: f64) -> Option<f64> {
    let len: usize = tensor.stored.entry.shape.iter().product();
    let starts = (0..len).step_by(len.div_ceil(SAMPLE_RUNS).max(RUN_LENGTH));
    let runs = starts.map(|start| values(tensor, start, RUN_LENGTH.min(len - start)));
    let sample = runs.collect::<Option<Vec<_>>>()?.concat();
    Some(sample.iter().map(|value| (value - centre).powi(2)).sum::<f64>() * len as f64 / sample.len().max(1) as f64)
}

/// For each layer, the distance of its weights from those of a layer that does nothing, relative to the average layer.
/// `silent_at` gives a tensor's value in such a layer, or `None` to ignore the tensor.
fn distances(model: &Model, axis: &str, count: usize, silent_at: impl Fn(&Tensor) -> Option<f64>) -> Option<Vec<f64>> {
    let mut squares: Vec<Option<f64>> = vec![None; count];
    for tensor in &model.tensors {
        let layer = tensor.stacks.iter().position(|stack| stack.name() == axis).map(|stack| tensor.layers[stack]);
        if let Some((layer, centre)) = layer.filter(|&layer| layer < count).zip(silent_at(tensor)) {
            *squares[layer].get_or_insert(0.0) += squares_around(tensor, centre)?;
        }
    }
    let distances: Vec<f64> = squares.into_iter().map(|squares| squares.map(f64::sqrt)).collect::<Option<_>>()?;
    let mean = distances.iter().sum::<f64>() / count as f64;
    (mean.is_finite() && mean > 0.0).then(|| distances.iter().map(|distance| distance / mean).collect())
}

/// How much each layer adds to the residual stream, relative to the average layer, or `None` if the weights cannot
/// tell.
fn activity(model: &Model, axis: &str, count: usize) -> Option<Vec<f64>> {
    // A post-norm layer changes the residual stream even if its branches add nothing.
    let ends_in_norm = model.tensors.iter().any(|tensor| tensor.rule.stays_last && tensor.rule.has(axis));
    if ends_in_norm || !model.map.axis(axis)?.keeps_outputs {
        return None;
    }
    let silenced =
        |tensor: &Tensor| if let Filling::Constant(value) = tensor.rule.fills.get(axis)? { Some(*value) } else { None };
    let by_fills = distances(model, axis, count, silenced)?;
    // Some maps disable a new layer through a norm after its branches. All-zero output projections disable it too.
    let by_writers = distances(model, axis, count, |tensor| tensor.rule.writes.as_ref().map(|_| 0.0));
    let is_idle = |layer: usize| by_writers.as_ref().is_some_and(|distances| distances[layer] == 0.0);
    Some((0..count).map(|layer| if is_idle(layer) { 0.0 } else { by_fills[layer] }).collect())
}

fn percent(share: f64) -> String {
    format!("{:.*}%", if share < 0.1 { 1 } else { 0 }, 100.0 * share)
}

/// The impact of dropping, repeating or reordering layers. `headline` is the first part of the warning.
pub(super) fn of_layers(model: &Model, axis: &str, plan: &AxisPlan, headline: &str, reads_weights: bool) -> Impact {
    let measured = reads_weights.then(|| activity(model, axis, plan.old)).flatten();
    let certainty = if measured.is_some() { Certainty::Estimated } else { Certainty::Typical };
    let activity = measured.unwrap_or_else(|| vec![1.0; plan.old]);
    let live: Vec<usize> = (0..plan.old).filter(|&layer| activity[layer] >= IDLE).collect();
    let kept: Vec<usize> = plan.old_entries().filter(|&layer| activity[layer] >= IDLE).collect();
    if kept == live {
        let warning = format!(
            "{headline} very little: the affected layers are idle, meaning that their output weights are at or near \
             zero"
        );
        return Impact::new(Severity::Negligible, certainty, warning);
    }
    let mut is_kept = vec![false; plan.old];
    kept.iter().for_each(|&layer| is_kept[layer] = true);
    let dropped: Vec<usize> = live.iter().copied().filter(|&layer| !is_kept[layer]).collect();
    let share = dropped.iter().map(|&layer| activity[layer]).sum::<f64>() / plan.old as f64;
    let loss = format!(
        "the dropped layers ({}) make up {} of the stack{}, not counting idle layers",
        some(dropped.iter().map(usize::to_string)),
        percent(share),
        if certainty == Certainty::Estimated { ", measured by their output weights" } else { "" }
    );
    let dropped_at_end = live.iter().rev().take_while(|&&layer| !is_kept[layer]).count();
    let (severity, reason) = match () {
        () if kept.first() != live.first() => {
            (Severity::Ruinous, "the first layer, which all the others build on, is dropped or moved".into())
        }
        () if dropped_at_end > 1 => {
            (Severity::Ruinous, format!("{loss}, and they include the last layers, which feed the output head"))
        }
        () if share > LAYER_LIMITS[1] => (Severity::Ruinous, loss),
        () if kept.last() != live.last() => {
            (Severity::Large, "the last layer, which feeds the output head, is dropped or moved".into())
        }
        () if !kept.is_sorted_by(|a, b| a < b) => (Severity::Large, "active layers are repeated or reordered".into()),
        () if share > LAYER_LIMITS[0] => (Severity::Large, loss),
        () => (
            Severity::Small,
            format!("{loss}; the weights do not show which middle layers matter most, so evaluate the result"),
        ),
    };
    Impact::new(severity, certainty, format!("{headline}: {reason}"))
}

/// The severity of losing this fraction of a block's scores or squared weights.
fn graded(share: f64) -> Severity {
    let grades = [Severity::Negligible, Severity::Small, Severity::Large];
    ENTRY_LIMITS
        .into_iter()
        .zip(grades)
        .find(|(limit, _)| share <= *limit)
        .map_or(Severity::Ruinous, |(_, grade)| grade)
}

/// At most [`BLOCKS`] of the items, evenly spaced.
fn spread_sample<T>(items: impl ExactSizeIterator<Item = T>) -> impl Iterator<Item = T> {
    let step = items.len().div_ceil(BLOCKS).max(1);
    items.skip(step / 2).step_by(step)
}

/// The impact of dropping MLP units, attention heads or experts. `headline` is the first part of the warning.
pub(super) fn of_entries(model: &Model, axis: &str, plan: &AxisPlan, headline: &str, reads_weights: bool) -> Impact {
    let measure = || {
        let blocks: Vec<_> = tensors_by_block(model, axis).into_iter().filter(|(block, _)| !block.is_empty()).collect();
        let mut shares = Vec::new();
        for (block, tensors) in spread_sample(blocks.iter()) {
            let block_plan = plan.of_block(block);
            let scores = scores(model, tensors, axis, plan.sizes().0).ok()?;
            let origins = block_plan.origins(axis).ok()?.into_iter().enumerate();
            let kept: f64 =
                origins.filter(|(position, _)| !block_plan.is_new(*position)).map(|(_, entry)| scores[entry]).sum();
            let total: f64 = scores.iter().sum();
            shares.extend((total > 0.0).then(|| (1.0 - kept / total).max(0.0)));
        }
        (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
    };
    match reads_weights.then(measure).flatten() {
        Some(share) => {
            let warning = format!(
                "{headline}: the dropped entries hold {} of an average layer's weight magnitude",
                percent(share)
            );
            Impact::new(graded(share), Certainty::Estimated, warning)
        }
        None => {
            let share = 1.0 - plan.kept_len() as f64 / plan.old as f64;
            Impact::new(
                graded(share),
                Certainty::Typical,
                format!("{headline}: {} of them are dropped", percent(share)),
            )
        }
    }
}

/// Returns the sum of squares that pooling loses, and the total sum of squares, over the first values of each entry.
fn pooling_loss(tensor: &Tensor, axis: &str, plan: &AxisPlan) -> Option<(f64, f64)> {
    let factors: Vec<SizedFactor> = tensor.factors().cloned().collect();
    let (first, stride) = SizedFactor::locate(&factors, axis)?;
    let entries = (0..plan.old).map(|entry| values(tensor, first + entry * stride, stride.min(RUN_LENGTH)));
    let (mut lost, mut total) = (0.0, 0.0);
    for pool in entries.collect::<Option<Vec<_>>>()?.chunks(plan.pooled) {
        for column in 0..pool[0].len() {
            let mean = pool.iter().map(|entry| entry[column]).sum::<f64>() / pool.len() as f64;
            lost += pool.iter().map(|entry| (entry[column] - mean).powi(2)).sum::<f64>();
            total += pool.iter().map(|entry| entry[column].powi(2)).sum::<f64>();
        }
    }
    Some((lost, total))
}

/// The impact of mean-pooling KV heads.
pub(super) fn of_pooling(model: &Model, axis: &str, plan: &AxisPlan, reads_weights: bool) -> Impact {
    let headline =
        format!("mean-pooling every {} entries of {} into one changes the model's outputs", plan.pooled, quoted(axis));
    let blocks = tensors_by_block(model, axis);
    let matrices = blocks.values().flatten().filter(|tensor| reads_weights && tensor.dims().len() > 1);
    let losses = matrices.filter_map(|tensor| pooling_loss(tensor, axis, plan));
    let (lost, total) = losses.fold((0.0, 0.0), |sums, (lost, total)| (sums.0 + lost, sums.1 + total));
    match lost / total {
        share if share.is_finite() => Impact::new(
            graded(share),
            Certainty::Estimated,
            format!("{headline}: averaging loses {} of the sum of squared weights", percent(share)),
        ),
        _ => Impact::new(Severity::Ruinous, Certainty::Typical, headline),
    }
}
