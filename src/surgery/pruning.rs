//! Pruning in which each layer keeps different entries: those that the request lists, or those with the largest
//! weights.

use std::collections::BTreeMap;
use std::ops::Range;

use super::groups::Groups;
use super::magnitude::{scores, tensors_by_block};
use super::plan::{AxisPlan, StackPosition};
use crate::axis_map::Role;
use crate::axis_map::model::{Model, Tensor};
use crate::error::{Result, bail, ensure, err};
use crate::store::text::{quoted, some};

/// Whether `axis` is internal to each layer, so that layers can keep different entries of it.
pub(super) fn is_prunable(model: &Model, axis: &str) -> bool {
    matches!(model.map.role(axis), Some(Role::Mlp | Role::Head | Role::Expert))
}

/// The quoted name of a tensor or config field that forces all layers to keep the same entries of `axis`, if any.
fn shared_by_layers(model: &Model, axis: &str, blocks: &BTreeMap<StackPosition, Vec<&Tensor>>) -> Option<String> {
    let in_use = |key: &String, file: &Option<String>| file.is_some() || model.settings.stated(key).is_some();
    let mut settings = model.map.settings.iter().filter(|setting| in_use(&setting.key, &setting.file));
    let setting =
        settings.find(|setting| setting.kind.names_entries() && setting.axes().iter().any(|name| name == axis));
    // A tensor outside the layers, such as T5's relative attention bias, is shared by all of them. But a pooling head
    // with its own MLP has fills for the axis, and counts as one more block.
    let outside = blocks
        .get(&StackPosition::new())
        .filter(|tensors| !tensors.iter().any(|tensor| tensor.rule.fills.contains_key(axis)));
    let tensor = outside.filter(|_| blocks.len() > 1).and_then(|tensors| tensors.first());
    tensor.map(|tensor| quoted(tensor.name())).or(setting.map(|setting| quoted(&setting.key)))
}

/// The plans for `axes`, which change together, from the list of entries that each layer keeps. If there are several
/// stacks, the layer numbers of each stack continue from those of the stack before.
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
    let number = |&(stack, layer): &(&str, usize)| -> Result<usize> {
        let mut start = 0;
        for earlier in stacks.iter().take_while(|earlier| **earlier != stack) {
            start += model.required_size(earlier)? + model.trailing(earlier);
        }
        Ok(start + layer)
    };
    let (mut plans, mut used) = (Vec::new(), Vec::new());
    for (axis, blocks) in axes.iter().zip(&blocks) {
        let outside = blocks.get(&StackPosition::new()).map(|tensors| quoted(tensors[0].name()));
        if let Some(shared) = shared_by_layers(model, axis, blocks).or(outside) {
            bail!(
                InvalidArgument,
                "the kept entries of {name} cannot differ by layer, because all layers share {shared}; give one list \
                 for all layers"
            );
        }
        let mut by_block = BTreeMap::new();
        for block in blocks.keys() {
            let layer = number(&block[0])?;
            let runs = lists.get(&layer).ok_or_else(|| {
                err!(
                    InvalidArgument,
                    "layer {layer} has {name}, but no list of entries to keep; give a list for every layer that has \
                     this axis"
                )
            })?;
            used.push(layer);
            by_block.insert(block.clone(), AxisPlan::keeping(old, runs.iter().cloned()));
        }
        plans.push(AxisPlan::by_block(by_block).ok_or_else(|| {
            err!(InvalidArgument, "no layer has {}, so its entries cannot differ by layer; give one list", quoted(axis))
        })?);
    }
    let unused = some(lists.keys().filter(|layer| !used.contains(layer)).map(usize::to_string));
    ensure!(
        unused.is_empty(),
        InvalidArgument,
        "lists were given for layers that do not exist or do not have {name}: {unused}"
    );
    Ok(plans)
}

/// How pruning must respect groups. Every kept group keeps the same number of entries.
#[derive(Clone, Copy)]
struct GroupQuota {
    /// The number of equal groups before pruning.
    count: usize,
    /// The number of groups that remain.
    kept: usize,
    /// Whether every group must keep the same positions.
    same_places: bool,
}

/// The groups to respect when `axis` shrinks from `old` to `new` entries.
fn quota(model: &Model, axis: &str, old: usize, new: usize) -> Result<GroupQuota> {
    if let Some(groups) = Groups::of(model, axis)? {
        // Drop whole groups if possible, as keeping the first heads would. The shapes then never depend on the weights.
        let kept = match groups.split(&AxisPlan::to(old, new)) {
            Ok((_, Some(shared))) if new.is_multiple_of(groups.each) => shared.new_len(),
            _ if new.is_multiple_of(groups.count) => groups.count,
            split => split?.1.map_or(groups.count, |shared| shared.new_len()),
        };
        return Ok(GroupQuota { count: groups.count, kept, same_places: groups.is_interleaved });
    }
    // If the router works with groups of experts, each expert must stay in its group.
    let mut grouping = model.map.invariants.iter().filter(|invariant| invariant.per.as_deref() == Some(axis));
    let count = grouping.next().map_or(1, |invariant| {
        let kinds: Vec<_> = (0..old).map(|entry| model.formula_inputs().value_at(&invariant.value, entry)).collect();
        kinds.chunk_by(PartialEq::eq).count()
    });
    let count = if old.is_multiple_of(count) && new.is_multiple_of(count) { count } else { 1 };
    Ok(GroupQuota { count, kept: count, same_places: false })
}

/// The indices of the `count` largest scores, in ascending order. Ties go to the lower index.
fn largest(scores: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<usize> = (0..scores.len()).collect();
    places.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    places.truncate(count);
    places.sort_unstable();
    places
}

/// The `new` entries to keep: the best ones within each group, from the groups with the best totals.
fn chosen(scores: &[f64], new: usize, quota: GroupQuota) -> Vec<usize> {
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

/// The plan that keeps the `new` entries of `axis` with the largest weights in each block. Also returns a note if all
/// layers must keep the same entries. Without `reads_weights`, all entries get the same score.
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
            // Normalize the scores, so that every layer counts equally however large its weights are.
            let scores = measure(tensors)?;
            let sum = scores.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            totals.iter_mut().zip(scores).for_each(|(total, score)| *total += score / sum);
        }
        let note = format!("all layers keep the same entries of {}, because they share {shared}", quoted(axis));
        return Ok((plan(&totals), Some(note)));
    }
    let by_block =
        blocks.iter().map(|(block, tensors)| Ok((block.clone(), plan(&measure(tensors)?)))).collect::<Result<_>>()?;
    Ok((AxisPlan::by_block(by_block).unwrap_or_else(|| AxisPlan::to(old, new)), None))
}
