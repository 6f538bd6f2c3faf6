//! Keeping other entries in each layer: those that a request lists, or those with the largest weights.

use std::collections::BTreeMap;
use std::ops::Range;

use super::groups::Groups;
use super::magnitude::{scores, tensors_by_block};
use super::plan::{AxisPlan, StackPosition};
use crate::axis_map::Role;
use crate::axis_map::model::{Model, Tensor};
use crate::error::{Result, bail, ensure, err};
use crate::store::text::{quoted, some};

/// Whether each layer has entries of its own along an axis, which no other layer reads.
pub(super) fn is_private(model: &Model, axis: &str) -> bool {
    matches!(model.map.role(axis), Some(Role::Mlp | Role::Head | Role::Expert))
}

/// What ties the entries of `axis` in all layers together, if anything does.
fn shared_by_layers(model: &Model, axis: &str, blocks: &BTreeMap<StackPosition, Vec<&Tensor>>) -> Option<String> {
    let in_use = |key: &String, file: &Option<String>| file.is_some() || model.settings.stated(key).is_some();
    let mut settings = model.map.settings.iter().filter(|setting| in_use(&setting.key, &setting.file));
    let setting = settings.find(|setting| setting.kind.names_entries() && setting.axes().iter().any(|own| own == axis));
    // T5's relative bias is such a tensor. A pooling head with an MLP of its own is a block like any other.
    let outside = blocks
        .get(&StackPosition::new())
        .filter(|tensors| !tensors.iter().any(|tensor| tensor.rule.fills.contains_key(axis)));
    let tensor = outside.filter(|_| blocks.len() > 1).and_then(|tensors| tensors.first());
    tensor.map(|tensor| quoted(tensor.name())).or(setting.map(|setting| quoted(&setting.key)))
}

/// The plans for `axes`, which change together, from the entries that each layer keeps. Where they lie in several
/// stacks, each stack's layers are numbered on from those of the one before.
pub(super) fn as_listed(
    model: &Model,
    axes: &[&str],
    old: usize,
    lists: &BTreeMap<usize, Vec<Range<usize>>>,
) -> Result<Vec<AxisPlan>> {
    let name = quoted(axes[0]);
    let blocks: Vec<_> = axes.iter().map(|axis| tensors_by_block(model, axis)).collect();
    let mut stacks: Vec<&str> =
        blocks.iter().flat_map(BTreeMap::keys).filter_map(|block| Some(block.first()?.0)).collect();
    stacks.sort_by_key(|stack| (model.map.axes.iter().position(|(declared, _)| declared == stack), *stack));
    stacks.dedup();
    let number = |&(stack, layer): &(&str, usize)| {
        let earlier = stacks.iter().take_while(|earlier| **earlier != stack);
        earlier
            .map(|stack| Ok(model.required_size(stack)? + model.trailing(stack)))
            .sum::<Result<usize>>()
            .map(|start| start + layer)
    };
    let (mut plans, mut used) = (Vec::new(), Vec::new());
    for (axis, blocks) in axes.iter().zip(&blocks) {
        let outside = blocks.get(&StackPosition::new()).map(|tensors| quoted(tensors[0].name()));
        if let Some(shared) = shared_by_layers(model, axis, blocks).or(outside) {
            bail!(
                InvalidArgument,
                "the entries of {name} cannot differ by layer, since {shared} is for all layers; give one list"
            );
        }
        let mut by_block = BTreeMap::new();
        for block in blocks.keys() {
            let layer = number(&block[0])?;
            let runs = lists.get(&layer).ok_or_else(|| {
                err!(
                    InvalidArgument,
                    "layer {layer} has {name}, and no list of entries to keep; each such layer needs one"
                )
            })?;
            used.push(layer);
            by_block.insert(block.clone(), AxisPlan::keeping(old, runs.iter().cloned()));
        }
        plans.push(
            AxisPlan::by_block(by_block)
                .ok_or_else(|| err!(InvalidArgument, "no layer has {}, so it cannot differ by layer", quoted(axis)))?,
        );
    }
    let unused = some(lists.keys().filter(|layer| !used.contains(layer)).map(usize::to_string));
    ensure!(
        unused.is_empty(),
        InvalidArgument,
        "there are lists for these layers, which do not exist or have no {name}: {unused}"
    );
    Ok(plans)
}

/// The entries come in `count` equal groups, of which `kept` stay, with equally many entries each.
#[derive(Clone, Copy)]
struct Quota {
    count: usize,
    kept: usize,
    same_places: bool,
}

fn quota(model: &Model, axis: &str, old: usize, new: usize) -> Result<Quota> {
    if let Some(groups) = Groups::of(model, axis)? {
        // Whole groups go if they can, as when the first heads are kept. The weights do not decide the shapes.
        let kept = match groups.split(&AxisPlan::to(old, new)) {
            Ok((_, Some(shared))) if new.is_multiple_of(groups.each) => shared.new_len(),
            _ if new.is_multiple_of(groups.count) => groups.count,
            split => split?.1.map_or(groups.count, |shared| shared.new_len()),
        };
        return Ok(Quota { count: groups.count, kept, same_places: groups.is_interleaved });
    }
    // Experts that are routed in groups must each stay in their own.
    let mut grouping = model.map.invariants.iter().filter(|invariant| invariant.per.as_deref() == Some(axis));
    let count = grouping.next().map_or(1, |invariant| {
        let kinds: Vec<_> = (0..old).map(|entry| model.facts().value_at(&invariant.value, entry)).collect();
        kinds.chunk_by(PartialEq::eq).count()
    });
    let count = if old.is_multiple_of(count) && new.is_multiple_of(count) { count } else { 1 };
    Ok(Quota { count, kept: count, same_places: false })
}

/// The places of the `count` largest scores, in their old order. Of equal ones, the first win.
fn largest(scores: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<usize> = (0..scores.len()).collect();
    places.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    places.truncate(count);
    places.sort_unstable();
    places
}

fn chosen(scores: &[f64], new: usize, quota: Quota) -> Vec<usize> {
    let each = scores.len() / quota.count;
    let by_place = quota
        .same_places
        .then(|| (0..each).map(|place| scores[place..].iter().step_by(each).sum()).collect::<Vec<f64>>());
    let in_group = |(group, scores): (usize, &[f64])| {
        largest(by_place.as_deref().unwrap_or(scores), new / quota.kept)
            .into_iter()
            .map(|place| group * each + place)
            .collect()
    };
    let candidates: Vec<Vec<usize>> = scores.chunks(each).enumerate().map(in_group).collect();
    let totals: Vec<f64> = candidates.iter().map(|entries| entries.iter().map(|&entry| scores[entry]).sum()).collect();
    largest(&totals, quota.kept).into_iter().flat_map(|group| candidates[group].clone()).collect()
}

/// The plan that keeps the `new` entries of `axis` with the largest weights in each block, and a note if all layers
/// must keep the same ones. Unless it `reads_weights`, all entries count as equal.
pub(super) fn by_magnitude(
    model: &Model,
    axis: &str,
    (old, new): (usize, usize),
    reads_weights: bool,
) -> Result<(AxisPlan, Option<String>)> {
    let (blocks, quota) = (tensors_by_block(model, axis), quota(model, axis, old, new)?);
    let measure =
        |tensors: &[&Tensor]| if reads_weights { scores(model, tensors, axis, old) } else { Ok(vec![1.0; old]) };
    let plan = |scores: &[f64]| AxisPlan::keeping_each(old, chosen(scores, new, quota));
    if let Some(shared) = shared_by_layers(model, axis, &blocks) {
        let mut totals = vec![0.0; old];
        for (_, tensors) in blocks.iter().filter(|(block, _)| !block.is_empty()) {
            // Each layer has an equal say, however large its weights are.
            let scores = measure(tensors)?;
            let sum = scores.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            totals.iter_mut().zip(scores).for_each(|(total, score)| *total += score / sum);
        }
        let note = format!("all layers keep the same entries of {}, since {shared} is for all of them", quoted(axis));
        return Ok((plan(&totals), Some(note)));
    }
    let by_block =
        blocks.iter().map(|(block, tensors)| Ok((block.clone(), plan(&measure(tensors)?)))).collect::<Result<_>>()?;
    Ok((AxisPlan::by_block(by_block).unwrap_or_else(|| AxisPlan::to(old, new)), None))
}
