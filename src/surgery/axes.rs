//! Turns a request into a plan for each axis: which entries the axis keeps, and how many it gains.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::edits::Edits;
use super::effect;
use super::followers::{self, NamedPlan, PlanList};
use super::groups::Groups;
use super::plan::{AxisPlan, Plans, Templates};
use super::pruning;
use super::report::{AxisChange, ResizeReport};
use super::request::{Change, FillRule, Resize};
use super::width::Widening;
use crate::axis_map::model::{Model, Naming};
use crate::axis_map::{AxisRule, Filling, Role};
use crate::error::{Result, bail, ensure, err};
use crate::store::header::{MAX_TENSORS, TensorHeader};
use crate::store::text::quoted;

/// The largest size of an axis. It is far beyond any disk, yet small enough that sums of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 48;

/// Plans the axes that `request` names, and the axes that must change with them.
///
/// `module_tensors` are the tensors of sentence-transformers modules, which are copied and so must not have the axis.
pub(super) fn plan(
    model: &Model,
    request: &Resize,
    module_tensors: &[TensorHeader],
    edits: &Edits,
    report: &mut ResizeReport,
) -> Result<Plans> {
    let has_edits = request.top_k.is_some() || !edits.rows.is_empty() || !edits.files.is_empty();
    ensure!(has_edits || !request.changes.is_empty(), InvalidArgument, "nothing to do: name an axis to resize");
    let mut plans = PlanList::new();
    for (name, _) in &request.changes {
        if followers::find(&plans, name).is_none() {
            plans.push(NamedPlan { name: name.clone(), plan: requested(model, name, request)? });
        }
    }
    let vocab = model.map.main_axis(Role::Vocab);
    if !edits.rows.is_empty() && followers::find(&plans, vocab).is_none() {
        let size = model.required_size(vocab)?;
        plans.push(NamedPlan { name: vocab.into(), plan: AxisPlan::to(size, size) });
    }
    followers::add_heads(model, &mut plans)?;
    followers::add_followers(model, &mut plans)?;
    choose_by_layer(model, request, module_tensors, &mut plans, report)?;
    followers::add_groups(model, &mut plans)?;
    for NamedPlan { name, plan } in &mut plans {
        if request.fill.is_none() && matches!(model.naming, Naming::Map { .. }) && followers::widens(model, name, plan)
        {
            plan.widening = Widening::of(model, name, plan.old, plan.new_len()).map(Arc::new);
            report.notes.extend(plan.widening.iter().flat_map(|widening| widening.notes(model)));
        }
    }
    followers::add_aliases(model, &mut plans)?;

    let mut changing = Plans::default();
    for NamedPlan { name, plan } in plans {
        let (rule, (old, new)) = (model.map.axis(&name), plan.sizes());
        let changed = plan.changes();
        if let Some(reason) = rule.and_then(|rule| rule.fixed.as_ref()).filter(|_| changed) {
            bail!(
                InvalidArgument,
                "this resize would also have to change {}, which cannot be resized: {reason}",
                quoted(&name)
            );
        }
        let is_rewritten = changed || (!edits.rows.is_empty() && is_vocabulary(model, &name));
        if is_rewritten {
            model.check_key(&name)?;
            model.check_resizable(&name, old, module_tensors)?;
        }
        if rule.is_none_or(|rule| rule.same_as.is_none()) {
            let ids_are_updated = edits.tokens.follows_ids && is_vocabulary(model, &name);
            let needs_warning = changed && !ids_are_updated;
            if let Some(impact) = needs_warning.then(|| effect::impact(model, &name, &plan, request)).flatten() {
                report.warn(impact);
            }
            if let Some(impact) =
                plan.widening.as_ref().and_then(|widening| widening.impact_on_prediction_layers(model))
            {
                report.warn(impact);
            }
            report.axes.push(AxisChange {
                name: name.clone(),
                old: old - plan.reserved,
                new: new - plan.reserved,
                changed,
            });
        }
        if is_rewritten {
            let cycles = request.fill.map(Filling::from).or_else(|| rule?.fill) == Some(Filling::Copy);
            let main_role = model.map.role(&name).filter(|&role| model.map.main_axis(role) == name);
            changing.insert(
                &name,
                AxisPlan { templates: if cycles { Templates::Cycle } else { Templates::LastKept }, main_role, ..plan },
            );
        }
    }
    Ok(changing)
}

/// Whether `axis` is indexed by the tokenizer's token ids.
pub(super) fn is_vocabulary(model: &Model, axis: &str) -> bool {
    let leader = model.map.axis(axis).and_then(|rule| rule.same_as.as_deref().or(rule.follows.as_deref()));
    leader.unwrap_or(axis) == model.map.main_axis(Role::Vocab)
}

/// Replaces the plans of the axes for which each layer keeps different entries, either listed or ranked by weight.
fn choose_by_layer(
    model: &Model,
    request: &Resize,
    module_tensors: &[TensorHeader],
    plans: &mut PlanList,
    report: &mut ResizeReport,
) -> Result<()> {
    let leader = |axis: &str| {
        let is_named = request.changes.iter().any(|(named, _)| named == axis);
        model.map.axis(axis).and_then(|rule| rule.follows.clone()).filter(|_| !is_named).unwrap_or_else(|| axis.into())
    };
    let mut is_ranked = false;
    for (name, change) in &request.changes {
        // The requested axis, and the axes that follow it.
        let linked: Vec<usize> = (0..plans.len()).filter(|&index| leader(&plans[index].name) == *name).collect();
        let (old, new) = plans[linked[0]].plan.sizes();
        match change {
            Change::KeepPerLayer(lists) => {
                let axes: Vec<&str> = linked.iter().map(|&index| plans[index].name.as_str()).collect();
                axes.iter().try_for_each(|axis| model.check_resizable(axis, old, module_tensors))?;
                let chosen = pruning::as_listed(model, &axes, old, lists)?;
                linked.into_iter().zip(chosen).for_each(|(index, plan)| plans[index].plan = plan);
            }
            Change::To(_) | Change::Shrink(_) if request.ranking.is_some() && new < old => {
                ensure!(
                    pruning::is_prunable(model, name) && !plans[linked[0]].plan.resampled,
                    InvalidArgument,
                    "{} cannot be pruned by weight magnitude: only MLP units, attention heads and experts can; shrink \
                     it in a separate run",
                    quoted(name)
                );
                for index in linked {
                    let NamedPlan { name: axis, plan } = &mut plans[index];
                    model.check_resizable(axis, old, module_tensors)?;
                    let note;
                    (*plan, note) = pruning::by_magnitude(model, axis, (old, new), !request.headers_only)?;
                    report.notes.extend(note);
                }
                is_ranked = true;
            }
            _ => {}
        }
    }
    ensure!(
        is_ranked || request.ranking.is_none(),
        InvalidArgument,
        "pruning by weight magnitude has nothing to choose, because no axis is given a smaller size; give `mlp`, \
         `head` or `expert` one"
    );
    Ok(())
}

/// Checks the changes that `request` lists for the axis `name`, and combines them into one plan.
fn requested(model: &Model, name: &str, request: &Resize) -> Result<AxisPlan> {
    let (rule, axis) = (model.map.axis(name), quoted(name));
    if let Some(reason) = rule.and_then(|rule| rule.fixed.as_ref()) {
        bail!(InvalidArgument, "{axis} cannot be resized: {reason}");
    }
    let groups_by_this = |(_, rule): &&(String, AxisRule)| rule.groups.as_deref() == Some(name);
    // If `name` counts KV heads, this is the axis of the attention heads that share them.
    let grouped = model.map.axes.iter().find(groups_by_this).map(|(heads, _)| heads);
    let changes = || request.changes.iter().filter(|(axis, _)| axis == name).map(|(_, change)| change);
    let is_a_size = changes().all(|change| matches!(change, Change::To(_) | Change::Grow(_) | Change::Shrink(_)));
    if let Some(leader) = rule.and_then(|rule| rule.same_as.as_ref()).or(grouped.filter(|_| !is_a_size)) {
        bail!(
            InvalidArgument,
            "{axis} follows `{leader}` and cannot be changed this way directly; resize `{leader}` instead"
        );
    }
    let (old, reserved) = (model.required_size(name)?, model.reserved(name));
    let usable = old - reserved;
    let too_large = || err!(InvalidArgument, "{axis} would be too large; the limit is {MAX_SIZE} entries");
    ensure!(old <= MAX_SIZE, Checkpoint, "{axis} has {old} entries, and the limit is {MAX_SIZE}");
    let multiples: Vec<_> = changes().filter(|change| matches!(change, Change::MultipleOf(_))).collect();
    let sizes: Vec<_> =
        changes().filter(|change| !matches!(change, Change::MultipleOf(_) | Change::Insert(_))).collect();
    let insertions = changes().filter_map(|change| if let Change::Insert(runs) = change { Some(runs) } else { None });
    let inserted = layers_to_insert_after(model, name, insertions.collect(), usable)?;
    ensure!(
        multiples.len() <= 1 && sizes.len() <= 1,
        InvalidArgument,
        "{axis} is given more than one size; give it only one"
    );

    let mut kept = None;
    let mut size = match sizes.first() {
        Some(Change::To(size)) => *size,
        Some(Change::Grow(more)) => usable.saturating_add(*more),
        Some(Change::Shrink(fewer)) => usable.saturating_sub(*fewer),
        Some(Change::Keep(runs)) => {
            check_kept(model, name, runs, usable)?;
            let shifted = runs.iter().map(|run| run.start + reserved..run.end + reserved);
            kept = Some(AxisPlan::keeping(old, std::iter::once(0..reserved).chain(shifted)));
            runs.iter().fold(0, |size: usize, run| size.saturating_add(run.len()))
        }
        Some(Change::KeepPerLayer(lists)) => {
            ensure!(
                multiples.is_empty(),
                InvalidArgument,
                "{axis} cannot have a list of entries for each layer and also be padded to a multiple; do these in \
                 two runs"
            );
            count_per_layer(model, name, lists, usable)?
        }
        Some(Change::MultipleOf(_) | Change::Insert(_)) | None => usable,
    };
    ensure!(
        size > 0,
        InvalidArgument,
        "{axis} has {usable} entries, and this resize would leave none; at least one must remain"
    );
    if let Some(Change::MultipleOf(unit)) = multiples.first() {
        ensure!(*unit > 0, InvalidArgument, "{axis} cannot be padded to a multiple of 0; give a positive number");
        size =
            size.saturating_add(inserted.len()).checked_next_multiple_of(*unit).ok_or_else(too_large)? - inserted.len();
    }
    let size = size.checked_add(reserved).filter(|&size| size <= MAX_SIZE).ok_or_else(too_large)?;
    if let Some(groups) = grouped.map(|heads| Groups::of(model, heads)).transpose()?.flatten() {
        return groups.regrouped(size);
    }
    let is_chosen = kept.is_some() || matches!(sizes.first(), Some(Change::KeepPerLayer(_)));
    let resampled = request.fill == Some(FillRule::Interpolate) && !is_chosen && size != old;
    let plan = kept.map_or_else(|| AxisPlan::to(old, size), |kept| AxisPlan { added: size - kept.kept_len(), ..kept });
    if request.fill == Some(FillRule::Interpolate) {
        ensure!(
            (resampled || plan.added == 0) && inserted.is_empty(),
            InvalidArgument,
            "{axis} cannot be interpolated while entries are also selected or inserted; give it only a new size, or \
             choose another fill"
        );
        let is_table = matches!(model.map.role(name), Some(Role::Vocab | Role::Label));
        ensure!(
            !(resampled && is_table),
            InvalidArgument,
            "{axis} cannot be interpolated, because that would give every id another meaning; choose another fill"
        );
    }
    ensure!(
        usable > 0 || request.fill == Some(FillRule::Zeros),
        Axis,
        "{axis} is empty, so there are no values to derive new entries from; it can only be filled with zeros"
    );
    with_insertions(AxisPlan { reserved, resampled, ..plan }, name, &inserted)
}

/// The old layers after which a new layer is inserted, sorted. A layer appears once for each insertion.
fn layers_to_insert_after(
    model: &Model,
    name: &str,
    lists: Vec<&Vec<Range<usize>>>,
    usable: usize,
) -> Result<Vec<usize>> {
    let (axis, mut layers) = (quoted(name), Vec::new());
    for runs in lists {
        let counts_layers = model.map.role(name).map_or_else(|| model.is_stack(name), |role| role == Role::Layer);
        ensure!(
            counts_layers,
            InvalidArgument,
            "only layers can be inserted, and {axis} is not an axis of layers; give it a larger size instead"
        );
        ensure!(
            !runs.is_empty(),
            InvalidArgument,
            "the list of insertions into {axis} is empty; name an entry to insert after"
        );
        check_bounds(name, runs, usable)?;
        layers.extend(runs.iter().cloned().flatten().take(MAX_TENSORS + 1));
        ensure!(
            layers.len() <= MAX_TENSORS,
            InvalidArgument,
            "inserting this many layers would give more tensors than the limit, {MAX_TENSORS}"
        );
    }
    layers.sort_unstable();
    Ok(layers)
}

/// Adds to `plan` a new entry after each old entry in `after`, which is sorted. If the plan repeats an old entry, the
/// new one goes after its last copy.
fn with_insertions(plan: AxisPlan, name: &str, after: &[usize]) -> Result<AxisPlan> {
    if after.is_empty() {
        return Ok(plan);
    }
    let sources = AxisPlan { added: 0, ..plan.clone() }.origins(name)?;
    let last_places: BTreeMap<usize, usize> = sources.iter().enumerate().map(|(place, &old)| (old, place)).collect();
    if let Some(dropped) = after.iter().find(|old| !last_places.contains_key(old)) {
        bail!(
            InvalidArgument,
            "cannot insert after entry {dropped} of {}, which is dropped; insert after one that is kept",
            quoted(name)
        );
    }
    let (mut kept, mut inserted) = (Vec::new(), Vec::new());
    for (place, &old) in sources.iter().enumerate() {
        kept.push(old);
        let times_listed = after.partition_point(|&entry| entry <= old) - after.partition_point(|&entry| entry < old);
        let is_last_copy = last_places[&old] == place;
        for _ in 0..if is_last_copy { times_listed } else { 0 } {
            inserted.push(kept.len());
            kept.push(old);
        }
    }
    Ok(AxisPlan { kept: AxisPlan::keeping_each(plan.old, kept).kept, inserted: inserted.into(), ..plan })
}

/// Checks the list of each layer, and returns the number of entries that every layer keeps.
fn count_per_layer(
    model: &Model,
    name: &str,
    lists: &BTreeMap<usize, Vec<Range<usize>>>,
    usable: usize,
) -> Result<usize> {
    let axis = quoted(name);
    ensure!(
        pruning::is_prunable(model, name),
        InvalidArgument,
        "the kept entries of {axis} cannot differ by layer: only MLP units, attention heads and experts can; give one \
         list for all layers"
    );
    let mut first = None;
    for (layer, runs) in lists {
        check_kept(model, name, runs, usable).map_err(|error| error.context(format_args!("layer {layer}")))?;
        let count = runs.iter().fold(0, |count: usize, run| count.saturating_add(run.len()));
        let (first_layer, first_count) = *first.get_or_insert((layer, count));
        ensure!(
            count == first_count,
            InvalidArgument,
            "layer {first_layer} keeps {first_count} entries of {axis} and layer {layer} keeps {count}, but the \
             config has one size for all layers; keep the same number in each"
        );
    }
    Ok(first.map_or(0, |(_, count)| count))
}

/// Checks that each range is non-empty and within the `usable` entries of the axis.
fn check_bounds(name: &str, runs: &[Range<usize>], usable: usize) -> Result<()> {
    let axis = quoted(name);
    if let Some(run) = runs.iter().find(|run| run.end > usable || run.is_empty()) {
        ensure!(
            !run.is_empty(),
            InvalidArgument,
            "the range {run:?} of {axis} is empty; its end must come after its start"
        );
        bail!(InvalidArgument, "{axis} has {usable} entries, numbered from 0, so there is no entry {}", run.end - 1);
    }
    Ok(())
}

/// As [`check_bounds`], and also rejects an entry that is listed twice, unless it is a layer.
fn check_kept(model: &Model, name: &str, runs: &[Range<usize>], usable: usize) -> Result<()> {
    check_bounds(name, runs, usable)?;
    let axis = quoted(name);
    let mut sorted = runs.to_vec();
    sorted.sort_by_key(|run| run.start);
    let is_stack = model.is_stack(name);
    if let Some(pair) = sorted.windows(2).find(|pair| pair[1].start < pair[0].end && !is_stack) {
        bail!(InvalidArgument, "entry {} of {axis} is kept twice; only layers may be repeated", pair[1].start);
    }
    Ok(())
}
