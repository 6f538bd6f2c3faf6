//! Resamples a square grid of position embeddings, as `torch.nn.functional.interpolate` does in bicubic mode.

use crate::axis::Axis;
use crate::error::Result;
use crate::ir::Precision;
use crate::store::blocks::{computed, float_type, read_array, rows_per_block};
use crate::store::header::{StoredTensor, TensorHeader};
use crate::store::span::Span;
use crate::trace::{NamedArray, fused, with_precision};

/// The free parameter of cubic convolution, as PyTorch sets it.
const SLOPE: f64 = -0.75;

/// The cubic convolution kernel at `distance`, which is from 0 to 2.
fn cubic(distance: f64) -> f64 {
    match distance <= 1.0 {
        true => ((SLOPE + 2.0) * distance - (SLOPE + 3.0)) * distance * distance + 1.0,
        false => SLOPE * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}

/// The `[new, old]` interpolation matrix for one side of the grid. This is `align_corners=False`: samples are at the
/// centres of equal cells, and the outermost values are repeated beyond the edges.
fn weights(old: usize, new: usize) -> Vec<f64> {
    let mut weights = vec![0.0; new * old];
    for (position, row) in weights.chunks_exact_mut(old).enumerate() {
        let centre = (position as f64 + 0.5) * old as f64 / new as f64 - 0.5;
        for neighbour in [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset) {
            row[(neighbour.max(0.0) as usize).min(old - 1)] += cubic((neighbour - centre).abs());
        }
    }
    weights
}

/// Resamples `table` from an `old` by `old` grid to a `new` by `new` grid. Its first `class_rows` rows are unchanged.
pub(super) fn resampled(table: &StoredTensor, class_rows: usize, old: usize, new: usize) -> Result<StoredTensor> {
    let (dtype, mut entry) = (float_type(&table.entry)?, table.entry.clone());
    let rank = entry.shape.len();
    let width = entry.shape[rank - 1];
    entry.shape[rank - 2] = class_rows + new * new;
    let (source, weights) = (table.clone(), weights(old, new));
    let grid = TensorHeader { shape: vec![new, new, width], ..entry.clone() };
    let grid = computed(&table.data, grid, [new * width, rows_per_block(new.max(old) * width)], move |rows| {
        let [old_y, old_x, embed] = [("old_y", old), ("old_x", old), ("embed", width)].map(Axis::from);
        let values = read_array(&source, class_rows * width, [old_y, old_x, embed])?;
        let down =
            NamedArray::from_slice(&weights[rows.start * old..rows.end * old], [Axis::new("y", rows.len()), old_y])?;
        let across = NamedArray::from_slice(&weights, [Axis::new("x", new), old_x])?;
        let resample = || {
            let [values, down, across] = [&values, &down, &across].map(|array| array.cast(dtype.accumulator()));
            down?.dot(&values?, "old_y")?.dot(&across?, "old_x")?.cast(dtype)?.rearrange(["y", "x", "embed"])
        };
        fused(|| with_precision(Precision::Full, resample))?.read()
    })?;
    let class = table.data.part(0, (class_rows * width * dtype.size()) as u64);
    Ok(StoredTensor { data: Span::joined(&entry.name, class, grid.data), entry })
}
