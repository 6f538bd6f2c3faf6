//! Scores MLP units, attention heads and experts by the magnitude of their weights, for pruning.

use std::collections::BTreeMap;

use super::plan::{StackPosition, block_of};
use super::step::TILE;
use crate::axis::{Axis, Type};
use crate::axis_map::model::{Model, Tensor};
use crate::axis_map::{Filling, Role, SizedFactor};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::runtime::Storage;
use crate::store::header::array_type;
use crate::store::text::quoted;
use crate::trace::{NamedArray, fused};

/// The learned tensors that have `axis`, grouped by the layer or expert that they are in.
pub(super) fn tensors_by_block<'a>(model: &'a Model, axis: &str) -> BTreeMap<StackPosition, Vec<&'a Tensor>> {
    let mut blocks: BTreeMap<StackPosition, Vec<&Tensor>> = BTreeMap::new();
    let has_axis =
        |tensor: &Tensor| tensor.axes().chain(tensor.stacks.iter().copied()).any(|candidate| candidate.name() == axis);
    for tensor in model.tensors.iter().filter(|tensor| has_axis(tensor) && tensor.rule.buffer.is_none()) {
        blocks.entry(block_of(tensor, axis)).or_default().push(tensor);
    }
    blocks
}

/// How an entry's input weights, or its output weights, are reduced to one number.
#[derive(Clone, Copy, PartialEq)]
enum Measure {
    /// Used for MLP units, because the most important units can have a few large weights but a low sum of squares.
    LargestSquare,
    SumOfSquares,
}

impl Measure {
    /// Combines the measure of one more part into `total`. NaN propagates.
    fn add(self, total: &mut f64, part: f64) {
        match self {
            Self::SumOfSquares => *total += part,
            Self::LargestSquare if part > *total || part.is_nan() => *total = part,
            Self::LargestSquare => {}
        }
    }
}

/// The score of each of the `size` entries of `axis`: the norm of its input weights times the norm of its output
/// weights.
pub(super) fn scores(model: &Model, tensors: &[&Tensor], axis: &str, size: usize) -> Result<Vec<f64>> {
    let role = model.map.role(axis);
    let measure = if role == Some(Role::Mlp) { Measure::LargestSquare } else { Measure::SumOfSquares };
    let (mut going_in, mut coming_out): (Option<Vec<f64>>, _) = (None, None);
    for tensor in tensors.iter().filter(|tensor| !tensor.rule.name.ends_with("bias")) {
        let Some(dtype) = array_type(tensor.stored.entry.dtype).filter(|dtype| dtype.is_float()) else { continue };
        let is_output = match role {
            Some(Role::Expert) => tensor.rule.writes.is_some(),
            _ => tensor.rule.fills.get(axis) == Some(&Filling::Constant(0.0)),
        };
        let side = if is_output { &mut coming_out } else { &mut going_in };
        let totals = side.get_or_insert_with(|| vec![0.0; size]);
        add_tensor(model, tensor, dtype, axis, measure, totals)?;
        ensure!(
            totals.iter().all(|total| total.is_finite()),
            Checkpoint,
            "{} contains values that are not finite (NaN or infinity), so the entries of {} cannot be ranked by \
             magnitude",
            quoted(tensor.name()),
            quoted(axis)
        );
    }
    // The key and value weights of a head's group count as input weights of that head.
    let shared = model.map.axis(axis).and_then(|rule| model.sizes.get_key_value(rule.groups.as_ref()?));
    if let (Some((shared, &count)), Some(first), Some(totals)) = (shared, tensors.first(), &mut going_in)
        && let Some(of_groups) = tensors_by_block(model, shared).get(&block_of(first, axis))
    {
        let of_groups = scores(model, of_groups, shared, count)?;
        totals.iter_mut().enumerate().for_each(|(head, total)| *total += of_groups[head * count / size].powi(2));
    }
    let sides = [going_in, coming_out];
    Ok((0..size).map(|entry| sides.iter().flatten().map(|totals| totals[entry].sqrt()).product()).collect())
}

/// Adds the measure of `tensor` to the total of each entry of `axis`.
fn add_tensor(
    model: &Model,
    tensor: &Tensor,
    dtype: DType,
    axis: &str,
    measure: Measure,
    totals: &mut [f64],
) -> Result<()> {
    let shape = &tensor.stored.entry.shape;
    if let Some(stack) = tensor.stacks.iter().position(|stack| stack.name() == axis) {
        let whole = by_row(tensor, dtype, measure, [1, 1, shape.iter().product()])?[0];
        totals.get_mut(tensor.layers[stack]).into_iter().for_each(|total| measure.add(total, whole));
    }
    let groups = model.map.axis(axis).and_then(|rule| rule.groups.as_deref());
    for (dimension, factors) in tensor.dims().iter().enumerate() {
        if !factors.iter().flat_map(SizedFactor::axes).any(|named| named.name() == axis) {
            continue;
        }
        let [outer, inner] = [&shape[..dimension], &shape[dimension + 1..]].map(|sizes| sizes.iter().product());
        for (index, row) in by_row(tensor, dtype, measure, [outer, shape[dimension], inner])?.into_iter().enumerate() {
            if let Some(entry) = entry_at(factors, index, axis, groups, 0) {
                measure.add(&mut totals[entry], row);
            }
        }
    }
    Ok(())
}

/// The entry of `axis` that `index` of a fused dimension belongs to, if any. `groups` is the axis of the KV heads, and
/// `group` is the KV head found in enclosing factors.
fn entry_at(
    factors: &[SizedFactor],
    index: usize,
    axis: &str,
    groups: Option<&str>,
    mut group: usize,
) -> Option<usize> {
    for (place, factor) in factors.iter().enumerate() {
        let mut offset = index / SizedFactor::product(&factors[place + 1..]) % factor.size();
        match factor {
            SizedFactor::Axis(named) if named.name() == axis => return Some(offset),
            SizedFactor::Axis(named) if Some(named.name()) == groups => group = offset,
            SizedFactor::InGroup { axis: named, size } if named.name() == axis => return Some(group * size + offset),
            SizedFactor::Sum(terms) => {
                for term in terms {
                    let size = SizedFactor::product(term);
                    if offset < size {
                        if let Some(entry) = entry_at(term, offset, axis, groups, group) {
                            return Some(entry);
                        }
                        break;
                    }
                    offset -= size;
                }
            }
            _ => {}
        }
    }
    None
}

/// The measure of each row of a tensor viewed as `[outer, rows, inner]`. It is read one tile at a time.
fn by_row(tensor: &Tensor, dtype: DType, measure: Measure, [outer, rows, inner]: [usize; 3]) -> Result<Vec<f64>> {
    let mut totals = vec![0.0; rows];
    if rows * inner == 0 {
        return Ok(totals);
    }
    // A tile must be contiguous: it spans several slices only if it has all rows, and several rows only if they are
    // whole.
    let [tile_slices, tile_rows, tile_columns] = [TILE / (rows * inner), TILE / inner, TILE].map(|count| count.max(1));
    for slice in (0..outer).step_by(tile_slices) {
        for row in (0..rows).step_by(tile_rows) {
            for column in (0..inner).step_by(tile_columns) {
                let axes = [
                    ("outer", tile_slices.min(outer - slice)),
                    ("row", tile_rows.min(rows - row)),
                    ("inner", tile_columns.min(inner - column)),
                ];
                let ty = Type::new(axes.map(Axis::from), dtype)?;
                let offset = ((slice * rows + row) * inner + column) * dtype.size();
                let storage = Storage::filled(&ty, |out| tensor.stored.data.read_at(offset as u64, out))?;
                let tile = NamedArray::from_storage(ty, storage);
                let parts = fused(|| {
                    let squares = tile.cast(DType::F32)?.square()?;
                    match measure {
                        Measure::LargestSquare => squares.max(["outer", "inner"]),
                        Measure::SumOfSquares => squares.sum(["outer", "inner"]),
                    }
                })?;
                for (total, part) in totals[row..].iter_mut().zip(parts.to_vec::<f32>()?) {
                    measure.add(total, part.into());
                }
            }
        }
    }
    Ok(totals)
}
