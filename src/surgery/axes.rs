//! From a request to the entries that each axis keeps and gains.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{AxisChange, Change, Edits, FillRule, Resize, ResizeReport};
use crate::axis_map::model::{Model, Naming};
use crate::error::{Result, bail, ensure, err};
use crate::store::header::Entry;
use crate::store::text::quoted;

/// Far beyond any disk, and small enough that sums of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 48;

/// The axes that change, by name.
pub(super) type Plans = BTreeMap<String, Plan>;

/// What one axis becomes: some of its old entries, and new ones after them.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// The axis is this many equal parts, each of which changes as the other fields say.
    pub parts: usize,
    pub old: usize,
    /// The entries at the start that are not for use. They are among the kept ones.
    pub reserved: usize,
    pub kept: Arc<[Range<usize>]>,
    pub added: usize,
    /// The usable entries are interpolated to their new number, and so none is kept as it is.
    pub resampled: bool,
}

impl Plan {
    fn to(old: usize, new: usize) -> Self {
        let kept = merged(std::iter::once(0..old.min(new)));
        Self { parts: 1, old, reserved: 0, kept, added: new.saturating_sub(old), resampled: false }
    }

    fn keeping(old: usize, kept: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self { kept: merged(kept), ..Self::to(old, old) }
    }

    pub fn kept_len(&self) -> usize {
        self.kept.iter().map(Range::len).sum()
    }

    /// The new size of one part.
    pub fn new_len(&self) -> usize {
        self.kept_len() + self.added
    }

    /// The stored size before and after.
    pub fn sizes(&self) -> (usize, usize) {
        (self.parts * self.old, self.parts * self.new_len())
    }

    /// How many entries from the start stay in their places.
    pub fn intact(&self) -> usize {
        self.kept.first().filter(|first| first.start == 0).map_or(0, |first| first.end)
    }

    pub fn only_grows(&self) -> bool {
        self.intact() == self.old && self.kept.len() <= 1
    }

    /// The old index of each kept entry.
    pub fn sources(&self) -> impl Iterator<Item = usize> + '_ {
        self.kept.iter().flat_map(Range::clone)
    }

    /// The old entry that the entry at each new position is, or is nearest to, or is modelled on.
    pub fn models(&self, cycle: bool) -> Vec<usize> {
        if self.resampled {
            let last = (self.new_len() - 1).max(1);
            return (0..self.new_len()).map(|at| (at * (self.old - 1) + last / 2) / last).collect();
        }
        let mut models: Vec<usize> = self.sources().collect();
        let kept = models.len();
        for new in 0..self.added {
            models.push(models.get(if cycle { new } else { kept.saturating_sub(1) }).copied().unwrap_or(0));
        }
        models
    }
}

fn merged(runs: impl IntoIterator<Item = Range<usize>>) -> Arc<[Range<usize>]> {
    let mut merged: Vec<Range<usize>> = Vec::new();
    for run in runs.into_iter().filter(|run| !run.is_empty()) {
        match merged.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => merged.push(run),
        }
    }
    merged.into()
}

/// The plans for the axes that `request` changes, and for those that follow them.
pub(super) fn plan(
    model: &Model,
    request: &Resize,
    others: &[Entry],
    edits: &Edits,
    report: &mut ResizeReport,
) -> Result<Plans> {
    let has_edits = !edits.rows.is_empty() || !edits.files.is_empty();
    ensure!(has_edits || !request.changes.is_empty(), InvalidArgument, "name an axis to resize");
    let mut plans: Vec<(String, Plan)> = Vec::new();
    for (name, _) in &request.changes {
        if plans.iter().all(|plan| plan.0 != *name) {
            plans.push((name.clone(), requested(model, name, request)?));
        }
    }
    for (name, rule) in &model.map.axes {
        let find = |name: &String| plans.iter().position(|plan| plan.0 == *name);
        if let (Some(at), Some(groups)) = (find(name), &rule.groups) {
            ensure!(find(groups).is_none(), InvalidArgument, "`{groups}` follows `{name}`; resize that alone");
            let (own, shared) = in_groups(&plans[at].1, model.required_size(groups)?, name, groups)?;
            plans[at].1 = own;
            plans.extend(shared.map(|plan| (groups.clone(), plan)));
        } else if let Some(leader) = rule.same_as.iter().chain(&rule.follows).find_map(find)
            && find(name).is_none()
            && model.size(name)? == Some(plans[leader].1.sizes().0)
        {
            plans.push((name.clone(), plans[leader].1.clone()));
        }
    }

    let mut changing = Plans::new();
    for (name, plan) in plans {
        let ((old, new), changed) = (plan.sizes(), !plan.only_grows() || plan.added > 0);
        if changed {
            model.check_resizable(&name, old, others)?;
        }
        if model.map.axis(&name).is_none_or(|rule| rule.same_as.is_none()) {
            report.warnings.extend(changed.then(|| effect(model, &name, &plan, request.fill)).flatten());
            report.axes.push(AxisChange {
                name: name.clone(),
                old: old - plan.reserved,
                new: new - plan.reserved,
                changed,
            });
        }
        changing.extend(changed.then_some((name, plan)));
    }
    if !edits.rows.is_empty() && !changing.contains_key("vocab") {
        let size = model.required_size("vocab")?;
        model.check_resizable("vocab", size, others)?;
        changing.insert("vocab".into(), Plan::to(size, size));
    }
    Ok(changing)
}

fn requested(model: &Model, name: &str, request: &Resize) -> Result<Plan> {
    let (rule, axis) = (model.map.axis(name), quoted(name));
    if let Some(reason) = rule.and_then(|rule| rule.fixed.as_ref()) {
        bail!(InvalidArgument, "{axis} cannot be resized: {reason}");
    }
    let grouped = model.map.axes.iter().find(|other| other.1.groups.as_deref() == Some(name)).map(|other| &other.0);
    if let Some(leader) = rule.and_then(|rule| rule.same_as.as_ref()).or(grouped) {
        bail!(InvalidArgument, "{axis} follows `{leader}`; resize that");
    }
    let (old, reserved) = (model.required_size(name)?, model.reserved(name));
    let (usable, too_large) =
        (old - reserved, || err!(InvalidArgument, "{axis} would be too large; the limit is {MAX_SIZE}"));
    ensure!(old <= MAX_SIZE, Checkpoint, "{axis} has {old} entries, and the limit is {MAX_SIZE}");
    let changes = request.changes.iter().filter(|change| change.0 == name).map(|change| &change.1);
    let (multiples, sizes): (Vec<_>, Vec<_>) = changes.partition(|change| matches!(change, Change::MultipleOf(_)));
    ensure!(multiples.len() <= 1 && sizes.len() <= 1, InvalidArgument, "{axis} is given more than one size");

    let mut kept = None;
    let mut size = match sizes.first() {
        Some(Change::To(size)) => *size,
        Some(Change::Grow(more)) => usable.saturating_add(*more),
        Some(Change::Shrink(fewer)) => usable.saturating_sub(*fewer),
        Some(Change::Keep(runs)) => {
            check_kept(model, name, runs, usable)?;
            let shifted = runs.iter().map(|run| run.start + reserved..run.end + reserved);
            kept = Some(Plan::keeping(old, std::iter::once(0..reserved).chain(shifted)));
            runs.iter().fold(0, |size: usize, run| size.saturating_add(run.len()))
        }
        Some(Change::MultipleOf(_)) | None => usable,
    };
    ensure!(size > 0, InvalidArgument, "{axis} has {usable} entries, and at least one must be left");
    if let Some(Change::MultipleOf(unit)) = multiples.first() {
        ensure!(*unit > 0, InvalidArgument, "{axis} cannot be a multiple of 0");
        size = size.checked_next_multiple_of(*unit).ok_or_else(too_large)?;
    }
    let size = size.checked_add(reserved).filter(|&size| size <= MAX_SIZE).ok_or_else(too_large)?;
    let resampled = request.fill == Some(FillRule::Interpolate) && kept.is_none() && size != old;
    let plan = kept.map_or_else(|| Plan::to(old, size), |kept| Plan { added: size - kept.kept_len(), ..kept });
    if request.fill == Some(FillRule::Interpolate) {
        ensure!(
            resampled || plan.added == 0,
            InvalidArgument,
            "{axis} cannot both keep chosen entries and be interpolated"
        );
        let is_table = ["vocab", "label"].contains(&name);
        ensure!(!(resampled && is_table), InvalidArgument, "interpolating {axis} would give every id another meaning");
    }
    ensure!(
        usable > 0 || request.fill == Some(FillRule::Zeros),
        Axis,
        "{axis} is empty, so it can only be filled with zeros"
    );
    Ok(Plan { reserved, resampled, ..plan })
}

fn check_kept(model: &Model, name: &str, runs: &[Range<usize>], usable: usize) -> Result<()> {
    let axis = quoted(name);
    if let Some(run) = runs.iter().find(|run| run.end > usable || run.is_empty()) {
        ensure!(!run.is_empty(), InvalidArgument, "the range {run:?} of {axis} is empty");
        bail!(InvalidArgument, "{axis} has {usable} entries, counted from 0, so there is no {}", run.end - 1);
    }
    let mut sorted = runs.to_vec();
    sorted.sort_by_key(|run| run.start);
    let is_stack = model.tensors.iter().any(|tensor| tensor.stacks.iter().any(|stack| stack.name() == name));
    if let Some(pair) = sorted.windows(2).find(|pair| pair[1].start < pair[0].end && !is_stack) {
        bail!(InvalidArgument, "entry {} of {axis} is kept twice; only layers may be repeated", pair[1].start);
    }
    Ok(())
}

/// The plans for heads and for the `groups` that share keys and values, such that each kept head
/// stays with its own: whole groups come and go, or else all groups change alike.
fn in_groups(plan: &Plan, groups: usize, name: &str, shared: &str) -> Result<(Plan, Option<Plan>)> {
    ensure!(
        groups > 0 && plan.old.is_multiple_of(groups),
        Checkpoint,
        "{} of `{name}` are no {groups} equal groups",
        plan.old
    );
    let (each, new) = (plan.old / groups, plan.new_len());
    let whole = |count: usize| count.is_multiple_of(each);
    if whole(plan.added)
        && plan.kept.iter().all(|run| whole(run.start) && whole(run.end))
        && (each == 1 || !plan.resampled)
    {
        let kept = merged(plan.kept.iter().map(|run| run.start / each..run.end / each));
        return Ok((plan.clone(), Some(Plan { old: groups, kept, added: plan.added / each, ..plan.clone() })));
    }
    if new.is_multiple_of(groups) {
        let sources: Vec<usize> = plan.sources().collect();
        let first = &sources[..(new / groups).min(sources.len())];
        let repeated = (0..groups).flat_map(|group| first.iter().map(move |head| head + group * each));
        if plan.added == 0 && !plan.resampled && repeated.eq(sources.iter().copied()) {
            return Ok((Plan { parts: groups, ..Plan::keeping(each, first.iter().map(|&head| head..head + 1)) }, None));
        }
        if plan.only_grows() || plan.resampled {
            return Ok((Plan { parts: groups, resampled: plan.resampled, ..Plan::to(each, new / groups) }, None));
        }
    }
    bail!(
        InvalidArgument,
        "the {} entries of `{name}` share `{shared}` in {groups} groups of {each}, and the config can only express equal \
         groups: add or keep whole groups, add equally to each, or keep the same places in each",
        plan.old
    )
}

/// How the change of an axis may alter what the model computes, if it may.
fn effect(model: &Model, name: &str, plan: &Plan, fill: Option<FillRule>) -> Option<String> {
    let rule = model.map.axis(name);
    if rule.is_some_and(|rule| rule.config_only) {
        return None;
    }
    // Their entries are looked up or reported one by one, and do not act on each other.
    let is_table = ["vocab", "position", "label"].contains(&name);
    let axis = quoted(name);
    Some(match fill {
        _ if plan.resampled => format!("interpolating {axis} changes the model's outputs"),
        _ if is_table && plan.intact() < plan.kept_len() => format!("the kept entries of {axis} are renumbered, which changes the model's outputs"),
        _ if !is_table && !plan.only_grows() => format!("dropping or moving entries of {axis} changes the model's outputs"),
        _ if plan.added == 0 => return None,
        Some(fill) if name == "vocab" && fill != FillRule::Mean => {
            "this fill changes the model's outputs: new tokens can take most of the probability, which with the mean they \
             do not"
                .into()
        }
        Some(fill) if name == "label" && fill != FillRule::Mean => {
            "this fill changes the model's outputs: a new label can be the likeliest, which with the mean it cannot".into()
        }
        _ if is_table => return None,
        Some(FillRule::Zeros) if name == "mlp" => format!("zeros on both sides of {axis} never get a gradient, so the new part cannot be trained"),
        Some(_) => format!("this fill of {axis} changes the model's outputs"),
        None if rule.is_some_and(|rule| rule.keeps_outputs) => return None,
        None if matches!(model.naming, Naming::Saved(_)) => format!(
            "growing {axis} with the mean changes the model's outputs; an axis map can say which tensors to fill with zeros"
        ),
        None => format!("growing {axis} changes the model's outputs"),
    })
}
