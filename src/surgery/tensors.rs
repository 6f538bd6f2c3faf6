//! Turns the plans for the axes into the work that produces each output tensor.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::axes::is_vocabulary;
use super::dimensions::{FactorChange, changes, new_size};
use super::edits::MeanRows;
use super::plan::{AxisPlan, Plans, Templates};
use super::report::ResizeReport;
use super::request::Resize;
use super::step::{DimensionResize, NewRows, RowContent};
use super::width::Extension;
use crate::axis::Axis;
use crate::axis_map::model::{Encoding, Model, Naming, Tensor};
use crate::axis_map::pattern::all_layers;
use crate::axis_map::{Filling, FixedTensor, Tie};
use crate::dtype::{DType, Number};
use crate::error::{Result, bail, ensure, err};
use crate::store::header::{MAX_TENSORS, StoredTensor, TensorHeader, array_type};
use crate::store::span::Span;
use crate::store::text::quoted;

/// One tensor of the output.
pub(super) struct OutputTensor {
    pub entry: TensorHeader,
    /// The shard that holds the source tensor.
    pub shard: usize,
    /// The offset of the source tensor's data in that shard. The output keeps this order.
    pub position: u64,
    pub work: Work,
}

/// How to produce the bytes of an output tensor.
pub(super) enum Work {
    Copy(Span),
    /// The inputs are concatenated, and go through each step in turn.
    Steps(Vec<Span>, Vec<DimensionResize>),
    /// Every element has this bit pattern.
    Constant(DType, u64),
    /// A buffer that is not learned, such as a causal mask, is recomputed at its new shape.
    Rebuild(DType, FixedTensor),
}

/// The position of an output tensor in one stack, with that stack's plan if it changes.
#[derive(Clone, Copy)]
struct LayerSource<'a> {
    axis: &'static str,
    plan: Option<&'a AxisPlan>,
    position: usize,
}

/// Plans the output tensors of one request.
struct Planner<'a> {
    model: &'a Model,
    plans: &'a Plans,
    request: &'a Resize,
    rows: &'a [MeanRows],
    successors: HashMap<&'a str, Successors>,
}

/// Where the layers of a resized stack go.
struct Successors {
    /// For each old layer, the new positions that are copied from it or use it as their template.
    of_layer: Vec<Vec<usize>>,
    /// The same for `stays_last` tensors. A new layer takes these from the layer before it, whatever its template is.
    staying_last: Vec<Vec<usize>>,
}

/// Plans every tensor of the output, in the source's order, and reports which are changed, added or removed.
pub(super) fn outputs(
    model: &Model,
    plans: &Plans,
    request: &Resize,
    rows: &[MeanRows],
    report: &mut ResizeReport,
) -> Result<Vec<OutputTensor>> {
    let planner = Planner { model, plans, request, rows, successors: successors(model, plans)? };
    let named: HashMap<&str, &Tensor> = model.tensors.iter().map(|tensor| (tensor.name(), tensor)).collect();
    let mut outputs = Vec::new();
    for (shard, file) in model.weights.shards.iter().enumerate() {
        for StoredTensor { entry, data } in &file.header.tensors {
            let mut push = |entry, work| {
                ensure!(
                    outputs.len() < MAX_TENSORS,
                    InvalidArgument,
                    "the output would have more tensors than the limit, {MAX_TENSORS}"
                );
                outputs.push(OutputTensor { entry, shard, position: data.start(), work });
                Ok(())
            };
            match named.get(entry.name.as_str()) {
                Some(tensor) => {
                    planner.emit_outputs(tensor, push).map_err(|error| error.context(quoted(&entry.name)))?
                }
                None => push(entry.clone(), Work::Copy(data.clone()))?,
            }
        }
    }
    let mut names = HashSet::new();
    for OutputTensor { entry, work, .. } in &outputs {
        ensure!(
            names.insert(&entry.name),
            Checkpoint,
            "a new layer needs the tensor name {}, but the checkpoint has a tensor of that name already",
            quoted(&entry.name)
        );
        match (model.weights.get(&entry.name), work) {
            (None, _) => report.added.push(entry.name.clone()),
            (Some(old), Work::Copy(data)) if (data.path(), data.start()) == (old.data.path(), old.data.start()) => {}
            _ => report.changed.push(entry.name.clone()),
        }
    }
    report
        .removed
        .extend(model.weights.tensors().map(|old| &old.entry.name).filter(|name| !names.contains(name)).cloned());
    Ok(outputs)
}

fn successors<'a>(model: &Model, plans: &'a Plans) -> Result<HashMap<&'a str, Successors>> {
    let mut successors = HashMap::new();
    for (name, plan) in plans.iter() {
        if model.is_stack(name) {
            ensure!(
                plan.parts == 1,
                InvalidArgument,
                "{} numbers separate modules in the tensor names, so it cannot be resized within groups",
                quoted(name)
            );
            let by_layer = |origins: &[usize]| {
                let mut of_layer = vec![Vec::new(); plan.old];
                origins.iter().enumerate().for_each(|(position, &old)| of_layer[old].push(position));
                of_layer
            };
            let mut origins = plan.origins(name)?;
            let of_layer = by_layer(&origins);
            if plan.templates != Templates::Cycle && !plan.resampled {
                (1..origins.len())
                    .filter(|&position| plan.is_new(position))
                    .for_each(|position| origins[position] = origins[position - 1]);
            }
            let staying_last = by_layer(&origins);
            successors.insert(name, Successors { of_layer, staying_last });
        } else if let Naming::Saved(description) = &model.naming {
            let has_leaves = description.axes.keys().any(|path| path.contains(&format!("{{{name}}}")));
            ensure!(
                !has_leaves,
                Axis,
                "cannot resize {}: the saved stack is empty, so the shapes of its layers are not known",
                quoted(name)
            );
        }
    }
    Ok(successors)
}

impl Planner<'_> {
    /// Calls `push` for each output tensor that is made from `tensor`: none if its layer is dropped, and several if the
    /// layer is repeated or is a template.
    fn emit_outputs(&self, tensor: &Tensor, mut push: impl FnMut(TensorHeader, Work) -> Result<()>) -> Result<()> {
        let plans = self.plans.of_tensor(tensor);
        let differs_by_block = |axis: &str| self.plans.get(axis).is_some_and(|plan| plan.by_block.is_some());
        let choices = tensor.stacks.iter().zip(&tensor.layers).map(|(stack, &layer)| {
            match self.successors.get(stack.name()).zip(plans.get(stack.name())) {
                None => vec![layer],
                Some((_, plan)) if layer >= plan.old => vec![layer - plan.old + plan.new_len()],
                Some((_, plan)) if differs_by_block(stack.name()) => {
                    plan.sources().enumerate().filter(|&(_, old)| old == layer).map(|(position, _)| position).collect()
                }
                Some((successors, _)) if tensor.rule.stays_last => successors.staying_last[layer].clone(),
                Some((successors, _)) => successors.of_layer[layer].clone(),
            }
        });
        let choices: Vec<Vec<usize>> = choices.collect();
        let counts: Vec<usize> = choices.iter().map(|choice| choice.len()).collect();
        let count = counts.iter().try_fold(1usize, |count, &choices| count.checked_mul(choices));
        ensure!(count.is_some(), InvalidArgument, "the output would have more tensors than the limit, {MAX_TENSORS}");
        let shape = self.new_shape(tensor);
        for picks in all_layers(&counts) {
            let layers: Vec<usize> = picks.iter().zip(&choices).map(|(&pick, choice)| choice[pick]).collect();
            let entry =
                TensorHeader { name: tensor.name_in(&layers), dtype: tensor.stored.entry.dtype, shape: shape.clone() };
            ensure!(entry.bytes().is_some(), InvalidArgument, "the new shape, {shape:?}, is too large for any disk");
            let work = self.work(tensor, &plans, &layers, &entry)?;
            push(entry, work)?;
        }
        Ok(())
    }

    fn new_shape(&self, tensor: &Tensor) -> Vec<usize> {
        match &tensor.values {
            Encoding::Dense(dims) => dims.iter().map(|factors| new_size(factors, self.plans)).collect(),
            Encoding::Quantized => tensor.stored.entry.shape.clone(),
        }
    }

    /// How the new entries of `tensor` along `axis` are initialized.
    fn filling(&self, tensor: &Tensor, axis: &str) -> Filling {
        let (mut is_key, mut is_moment) = (false, false);
        if let Naming::Saved(description) = &self.model.naming {
            (is_key, is_moment) =
                (description.keys.contains(&tensor.rule.name), description.zeros.contains(&tensor.rule.name));
        }
        let rule = tensor.rule.tied_rule().and_then(|tied| self.model.map.rule(tied)).unwrap_or(&tensor.rule);
        let leader = self.model.map.axis(axis).and_then(|axis_rule| axis_rule.same_as.as_deref()).unwrap_or(axis);
        let is_float = array_type(tensor.stored.entry.dtype).is_some_and(DType::is_float);
        match self.request.fill.map(Filling::from) {
            _ if is_moment => Filling::Constant(0.0),
            _ if tensor.rule.buffer.is_some() => Filling::Last,
            Some(fill) => fill,
            None => rule.fills.get(axis).copied().or_else(|| self.model.map.axis(leader)?.fill).unwrap_or(match () {
                // Copied random keys give identical noise, but no better key can be made from the old ones here.
                () if is_key => Filling::Copy,
                () if is_float => Filling::Mean,
                () => Filling::Constant(0.0),
            }),
        }
    }

    /// Plans the output tensor `entry`, which is made from `tensor` and is at the positions `layers` of its stacks.
    fn work(&self, tensor: &Tensor, plans: &Plans, layers: &[usize], entry: &TensorHeader) -> Result<Work> {
        let place = |(stack, &position): (&Axis, &usize)| LayerSource {
            axis: stack.name(),
            // A trailing layer is only renumbered.
            plan: plans.get(stack.name()).filter(|plan| position < plan.new_len()),
            position,
        };
        let places: Vec<LayerSource> = tensor.stacks.iter().zip(layers).map(place).collect();
        let changes = changes(tensor.factors().cloned().collect(), plans);
        let fills: Vec<Option<Filling>> = places.iter().map(|place| self.layer_filling(tensor, place)).collect();
        if changes.is_empty() && fills.iter().all(Option::is_none) {
            return Ok(Work::Copy(tensor.stored.data.clone()));
        }
        let dtype = array_type(entry.dtype)
            .ok_or_else(|| err!(DType, "tensors of dtype {} can be copied, but not resized", entry.dtype))?;
        match tensor.rule.buffer {
            Some(FixedTensor::Constant) => bail!(
                Checkpoint,
                "cannot resize this buffer: the axis map marks it as `constant`, and does not say how to recompute it"
            ),
            Some(buffer) => return Ok(Work::Rebuild(dtype, buffer)),
            None => {}
        }
        if let Some(value) =
            fills.iter().find_map(|fill| if let Some(Filling::Constant(value)) = fill { Some(*value) } else { None })
        {
            return Ok(Work::Constant(dtype, Number::Float(value).bits(dtype)?));
        }

        // Tied tensors get the same stream name here, and therefore the same noise.
        let source = match &tensor.rule.tied {
            Some(Tie::Rule(name)) => name.clone(),
            Some(Tie::Shape(shape)) => format!("{shape:?}"),
            None => tensor.rule.name.clone(),
        };
        let stream = format!("{}/{source}/{layers:?}", self.request.seed);
        let (mut inputs, mut steps) = (vec![tensor.stored.data.clone()], Vec::new());
        if fills.iter().any(Option::is_some) {
            let step;
            (inputs, step) = self.across_layers(tensor, &places, &fills, dtype, &stream)?;
            steps.push(step);
        }
        let is_last = places
            .iter()
            .zip(&tensor.stacks)
            .all(|(place, stack)| place.position + 1 == place.plan.map_or(stack.size, AxisPlan::new_len));
        let widenings =
            plans.iter().filter(|(axis, _)| self.model.map.axis(axis).is_some_and(|rule| rule.same_as.is_none()));
        for gain in widenings.filter_map(|(_, plan)| plan.widening.as_ref()?.gain(self.model, tensor, is_last)) {
            ensure!(
                dtype.is_float(),
                DType,
                "cannot rescale {dtype} values, since they are not floats; fill with zeros or copies instead"
            );
            steps.push(DimensionResize::scaling(dtype, tensor.stored.entry.shape.iter().product(), gain));
        }
        for FactorChange { axis, plan, terms, margins, outer, inner } in changes {
            let stream = terms.iter().fold(format!("{stream}/{axis}"), |stream, term| format!("{stream}/{term}"));
            let (kept, mut blocks) =
                match plan.widening.as_ref().map(|widening| widening.extension(self.model, tensor, axis, is_last)) {
                    Some(Extension::Cancelling) => (plan.kept.clone(), cancelling(&plan, dtype, &stream)?),
                    Some(Extension::Fill(fill)) => blocks(&plan, fill, dtype, &stream)?,
                    None => blocks(&plan, self.filling(tensor, axis), dtype, &stream)?,
                };
            for MeanRows { rows, of } in self.rows.iter().filter(|_| is_vocabulary(self.model, axis)) {
                let fits = rows.end <= plan.new_len() && of.iter().all(|run| run.end <= plan.old);
                ensure!(
                    fits && of.iter().any(|run| !run.is_empty()),
                    InvalidArgument,
                    "cannot fill rows {rows:?} with the mean of rows {of:?}: a range is empty or out of bounds"
                );
                blocks.push(NewRows { rows: rows.clone(), content: moments(of.as_slice().into(), None, dtype)? });
            }
            steps.push(DimensionResize {
                dtype,
                margins,
                outer,
                old: plan.old,
                new: plan.new_len(),
                inner,
                kept,
                blocks,
            });
        }
        Ok(Work::Steps(inputs, steps))
    }

    /// How the tensor is filled in the layer at `place`, or `None` if it is copied from the old layer or the template.
    fn layer_filling(&self, tensor: &Tensor, place: &LayerSource) -> Option<Filling> {
        let plan = place.plan?;
        let is_new = match tensor.rule.stays_last && self.request.fill.is_none() {
            true => place.position + 1 < plan.new_len() && plan.is_new(place.position + 1),
            false => plan.is_new(place.position) || plan.resampled,
        };
        Some(self.filling(tensor, place.axis)).filter(|fill| is_new && !matches!(fill, Filling::Copy | Filling::Last))
    }

    /// For a fill such as the mean over layers: returns this tensor's data in every old layer, and the step that
    /// combines them.
    fn across_layers(
        &self,
        tensor: &Tensor,
        places: &[LayerSource],
        fills: &[Option<Filling>],
        dtype: DType,
        stream: &str,
    ) -> Result<(Vec<Span>, DimensionResize)> {
        let counts: Vec<usize> =
            tensor.stacks.iter().zip(fills).map(|(stack, fill)| fill.map_or(1, |_| stack.size)).collect();
        let mut inputs = Vec::new();
        for picks in all_layers(&counts) {
            let layer_in = |stack: usize| fills[stack].map_or(tensor.layers[stack], |_| picks[stack]);
            let name = tensor.name_in(&(0..picks.len()).map(layer_in).collect::<Vec<_>>());
            let expected = &tensor.stored.entry;
            let matches =
                |other: &&StoredTensor| other.entry.dtype == expected.dtype && other.entry.shape == expected.shape;
            let Some(sibling) = self.model.weights.get(&name).filter(matches) else {
                bail!(
                    Checkpoint,
                    "this fill needs the tensor to have the same shape and dtype in every layer, but {} is missing or \
                     differs; choose another fill",
                    quoted(name)
                );
            };
            inputs.push(sibling.data.clone());
        }
        let old = inputs.len();
        let mut filled = places.iter().zip(fills).filter(|(_, fill)| fill.is_some());
        let content = match filled.next() {
            Some((LayerSource { plan: Some(plan), position, .. }, Some(Filling::Interpolate))) => {
                ensure!(
                    filled.next().is_none(),
                    InvalidArgument,
                    "cannot interpolate two nested stacks at once; resize one axis at a time"
                );
                resampled(0..old, *position, plan.new_len(), dtype)?
            }
            _ => moments(
                std::iter::once(0..old).collect(),
                fills.contains(&Some(Filling::Normal)).then(|| stream.into()),
                dtype,
            )?,
        };
        let (inner, blocks) = (tensor.stored.entry.shape.iter().product(), vec![NewRows { rows: 0..1, content }]);
        Ok((
            inputs,
            DimensionResize { dtype, margins: Vec::new(), outer: 1, old, new: 1, inner, kept: [].into(), blocks },
        ))
    }
}

/// The most copies of a repeated residual stream. Each copy needs its own block of rows in every tensor.
const MAX_COPIES: usize = 1024;

type SharedRanges = Arc<[Range<usize>]>;

/// Returns the ranges of old entries that a tensor keeps along one axis, and the blocks that fill its other entries.
fn blocks(plan: &AxisPlan, fill: Filling, dtype: DType, stream: &str) -> Result<(SharedRanges, Vec<NewRows>)> {
    let (usable, new) = (plan.reserved..plan.old, plan.new_len());
    if fill == Filling::Interpolate && plan.resampled {
        let content = resampled(usable, 0, new - plan.reserved, dtype)?;
        return Ok((std::iter::once(0..plan.reserved).collect(), vec![NewRows { rows: plan.reserved..new, content }]));
    }
    if plan.pooled > 1 {
        let pool = |(row, first): (usize, usize)| {
            Ok(NewRows {
                rows: row..row + 1,
                content: moments(std::iter::once(first..first + plan.pooled).collect(), None, dtype)?,
            })
        };
        return Ok(([].into(), plan.sources().enumerate().map(pool).collect::<Result<_>>()?));
    }
    // If layers are a dimension of the tensor, an inserted layer is a copy of its template, unless its fill is a
    // constant.
    let mut blocks = Vec::new();
    if let (Filling::Constant(value), [_, ..]) = (fill, &*plan.inserted) {
        let bits = Number::Float(value).bits(dtype)?;
        blocks.extend(
            plan.inserted.iter().map(|&row| NewRows { rows: row..row + 1, content: RowContent::Constant(bits) }),
        );
    }
    let without_reserved = |(index, run): (usize, &Range<usize>)| match index {
        0 => run.start.max(plan.reserved)..run.end,
        _ => run.clone(),
    };
    let kept_usable = || plan.kept.iter().enumerate().map(without_reserved);
    let content = match fill {
        _ if plan.added == 0 => return Ok((plan.kept.clone(), blocks)),
        Filling::Constant(value) => RowContent::Constant(Number::Float(value).bits(dtype)?),
        Filling::Copy | Filling::Interpolate => RowContent::Repeat(kept_usable().collect()),
        Filling::Last => RowContent::Repeat(plan.kept.last().map(|run| run.end - 1..run.end).into_iter().collect()),
        Filling::Sinusoid(layout) => {
            ensure!(
                dtype.is_float(),
                DType,
                "cannot store a sinusoidal embedding as {dtype}, since that is not a float; fill with zeros or copies \
                 instead"
            );
            RowContent::Sinusoid(layout)
        }
        Filling::Mean => moments(kept_usable().collect(), None, dtype)?,
        Filling::Normal => moments(kept_usable().collect(), Some(stream.into()), dtype)?,
    };
    blocks.push(NewRows { rows: plan.kept_len()..new, content });
    Ok((plan.kept.clone(), blocks))
}

/// The weights that read the extra copies of a repeated residual stream.
///
/// They are pairs of noise blocks with opposite signs, which cancel exactly in any dtype. A block without a partner is
/// zero. No two copies get the same weights, so training can move them apart.
fn cancelling(plan: &AxisPlan, dtype: DType, stream: &str) -> Result<Vec<NewRows>> {
    ensure!(
        dtype.is_float(),
        DType,
        "cannot rescale {dtype} values, since they are not floats; fill with zeros or copies instead"
    );
    let further = plan.added / plan.old;
    ensure!(
        further <= MAX_COPIES,
        InvalidArgument,
        "the width is too large: the residual stream cannot be repeated more than {MAX_COPIES} times"
    );
    let block = |copy: usize| {
        let content = match copy < further / 2 * 2 {
            true => RowContent::Paired { stream: format!("{stream}/{}", copy / 2), is_negated: copy % 2 == 1 },
            false => RowContent::Constant(0),
        };
        NewRows { rows: (copy + 1) * plan.old..(copy + 2) * plan.old, content }
    };
    Ok((0..further).map(block).collect())
}

fn moments(of: SharedRanges, noise: Option<String>, dtype: DType) -> Result<RowContent> {
    ensure!(
        dtype.is_float(),
        DType,
        "cannot fill {dtype} values with their mean, since they are not floats; fill with zeros or copies instead"
    );
    Ok(RowContent::Moments { of, noise })
}

fn resampled(of: Range<usize>, first: usize, count: usize, dtype: DType) -> Result<RowContent> {
    ensure!(
        dtype.is_float(),
        DType,
        "cannot interpolate {dtype} values, since they are not floats; fill with zeros or copies instead"
    );
    Ok(RowContent::Resampled { of, first, count })
}
