//! How much each entry of an axis can add to its block's output, by the size of its weights.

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

/// The learned tensors that have `axis`, block by block.
pub(super) fn tensors_by_block<'a>(model: &'a Model, axis: &str) -> BTreeMap<StackPosition, Vec<&'a Tensor>> {
    let mut blocks: BTreeMap<StackPosition, Vec<&Tensor>> = BTreeMap::new();
    let has_axis = |tensor: &Tensor| tensor.axes().chain(tensor.stacks.iter().copied()).any(|own| own.name() == axis);
    for tensor in model.tensors.iter().filter(|tensor| has_axis(tensor) && tensor.rule.buffer.is_none()) {
        blocks.entry(block_of(tensor, axis)).or_default().push(tensor);
    }
    blocks
}

/// How the weights on one side of an entry become one number.
#[derive(Clone, Copy, PartialEq)]
enum Measure {
    /// For the units of an MLP. A model's most important units can have a few large weights and a low sum of squares.
    LargestSquare,
    SumOfSquares,
}

impl Measure {
    fn add(self, total: &mut f64, part: f64) {
        match self {
            Self::SumOfSquares => *total += part,
            Self::LargestSquare if part > *total || part.is_nan() => *total = part,
            Self::LargestSquare => {}
        }
    }
}

/// For each of the `size` entries of `axis` in these tensors: the norm of the weights that go into it, times that of
/// those that come out of it.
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
            "{} has values that are not finite, so the entries of {} cannot be ranked",
            quoted(tensor.name()),
            quoted(axis)
        );
    }
    // The keys and values that a head shares go into it too.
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
        if !factors.iter().flat_map(SizedFactor::axes).any(|own| own.name() == axis) {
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

/// The entry of `axis` that an `index` of a fused dimension belongs to, if any. `group` is the one found so far.
fn entry_at(
    factors: &[SizedFactor],
    index: usize,
    axis: &str,
    groups: Option<&str>,
    mut group: usize,
) -> Option<usize> {
    for (place, factor) in factors.iter().enumerate() {
        let mut own = index / SizedFactor::product(&factors[place + 1..]) % factor.size();
        match factor {
            SizedFactor::Axis(found) if found.name() == axis => return Some(own),
            SizedFactor::Axis(found) if Some(found.name()) == groups => group = own,
            SizedFactor::InGroup { axis: found, size } if found.name() == axis => return Some(group * size + own),
            SizedFactor::Sum(terms) => {
                for term in terms {
                    let size = SizedFactor::product(term);
                    if own < size {
                        if let Some(entry) = entry_at(term, own, axis, groups, group) {
                            return Some(entry);
                        }
                        break;
                    }
                    own -= size;
                }
            }
            _ => {}
        }
    }
    None
}

/// The measure of each row of a tensor that is seen as `[outer, rows, inner]`, read a tile at a time.
fn by_row(tensor: &Tensor, dtype: DType, measure: Measure, [outer, rows, inner]: [usize; 3]) -> Result<Vec<f64>> {
    let mut totals = vec![0.0; rows];
    if rows * inner == 0 {
        return Ok(totals);
    }
    // A tile has several slices only if it has all rows, and several rows only if they are whole.
    let most = [TILE / (rows * inner), TILE / inner, TILE].map(|count| count.max(1));
    for slice in (0..outer).step_by(most[0]) {
        for row in (0..rows).step_by(most[1]) {
            for column in (0..inner).step_by(most[2]) {
                let axes = [
                    ("outer", most[0].min(outer - slice)),
                    ("row", most[1].min(rows - row)),
                    ("inner", most[2].min(inner - column)),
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
                totals[row..]
                    .iter_mut()
                    .zip(parts.to_vec::<f32>()?)
                    .for_each(|(total, part)| measure.add(total, part.into()));
            }
        }
    }
    Ok(totals)
}
