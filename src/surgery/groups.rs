//! Heads that share keys and values in groups.

use super::plan::{AxisPlan, merged};
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};

/// The heads `name`, and the axis `shared` that has an entry for each group of them.
pub(super) struct Groups<'a> {
    name: &'a str,
    shared: &'a str,
    pub count: usize,
    /// The heads in one group.
    pub each: usize,
    /// The number of groups cannot change.
    is_fixed: bool,
    /// Some tensor is stored group by group, so all groups must change alike.
    pub is_interleaved: bool,
}

impl<'a> Groups<'a> {
    /// The groups of the axis `name`, if it has any.
    pub fn of(model: &'a Model, name: &'a str) -> Result<Option<Self>> {
        let Some(shared) = model.map.axis(name).and_then(|rule| rule.groups.as_deref()) else { return Ok(None) };
        let size = |axis: &str| model.sizes.get(axis).map_or_else(|| model.required_size(axis), |&size| Ok(size));
        let (heads, count) = (size(name)?, size(shared)?);
        ensure!(
            count > 0 && heads.is_multiple_of(count),
            Checkpoint,
            "cannot resize `{name}`: its {heads} entries cannot be shared evenly among the {count} of `{shared}`"
        );
        let is_fixed = model.map.axis(shared).is_some_and(|rule| rule.fixed.is_some());
        let is_interleaved = model.tensors.iter().any(|tensor| tensor.factors().any(|factor| factor.is_in_group(name)));
        Ok(Some(Self { name, shared, count, each: heads / count, is_fixed, is_interleaved }))
    }

    /// The plans for the heads and for the groups, such that each kept head stays with its own. Whole groups come and
    /// go, or else all groups change alike, or else equally many heads are kept of some groups.
    pub fn split(&self, plan: &AxisPlan) -> Result<(AxisPlan, Option<AxisPlan>)> {
        let Self { name, shared, count, each, .. } = *self;
        let whole = |heads: usize| heads.is_multiple_of(each);
        let alike = self.alike(plan);
        if !(self.is_fixed && alike.is_some())
            && whole(plan.added)
            && plan.kept.iter().all(|run| whole(run.start) && whole(run.end))
            && (each == 1 || !plan.resampled)
        {
            let kept = merged(plan.kept.iter().map(|run| run.start / each..run.end / each));
            return Ok((plan.clone(), Some(AxisPlan { old: count, kept, added: plan.added / each, ..plan.clone() })));
        }
        if let Some(alike) = alike {
            return Ok((AxisPlan { parts: count, changes_groups_alike: true, ..alike }, None));
        }
        if let Some(groups) = self.thinned(plan) {
            return Ok((plan.clone(), Some(groups).filter(AxisPlan::changes)));
        }
        bail!(
            InvalidArgument,
            "the {} entries of `{name}` share `{shared}` in {count} groups of {each}, and the config can only express \
             equal groups: add or keep whole groups, add equally to each, or keep {}",
            plan.old,
            if self.is_interleaved { "the same places in each" } else { "equally many of each, group by group" }
        )
    }

    /// The plan for one of the groups, if `plan` comes to the same in each.
    fn alike(&self, plan: &AxisPlan) -> Option<AxisPlan> {
        let (count, each, new) = (self.count, self.each, plan.new_len());
        if !new.is_multiple_of(count) {
            return None;
        }
        if plan.only_grows() || plan.resampled {
            return Some(AxisPlan { resampled: plan.resampled, ..AxisPlan::to(each, new / count) });
        }
        let first = || plan.sources().take(new / count);
        let repeated = (0..count).flat_map(|group| first().map(move |head| head + group * each));
        (plan.added == 0 && repeated.eq(plan.sources())).then(|| AxisPlan::keeping_each(each, first()))
    }

    /// The plan for the groups, if `plan` keeps equally many heads of each group that it keeps any of.
    fn thinned(&self, plan: &AxisPlan) -> Option<AxisPlan> {
        let of_heads: Vec<usize> = plan.sources().map(|head| head / self.each).collect();
        let runs: Vec<&[usize]> = of_heads.chunk_by(usize::eq).collect();
        let fits = plan.added == 0 && !plan.resampled && !self.is_interleaved;
        (fits && runs.iter().all(|run| run.len() == runs[0].len()))
            .then(|| AxisPlan::keeping_each(self.count, runs.iter().map(|run| run[0])))
    }

    /// The plan for `new` groups of the same heads: neighbours are pooled by their mean, or each is repeated.
    pub fn regrouped(&self, new: usize) -> Result<AxisPlan> {
        let Self { name, shared, count, each, .. } = *self;
        ensure!(
            !self.is_interleaved || new == count,
            InvalidArgument,
            "`{shared}` follows `{name}`, since they are stored together, group by group; resize that"
        );
        let heads = count * each;
        let fits =
            |size: &usize| count.is_multiple_of(*size) || (size.is_multiple_of(count) && heads.is_multiple_of(*size));
        ensure!(
            fits(&new),
            InvalidArgument,
            "`{shared}` cannot go from {count} to {new}: its entries are pooled or repeated equally, for {heads} of `{name}`, \
             so it can be {}",
            crate::error::list((1..=heads.min(1 << 16)).filter(fits))
        );
        Ok(match new < count {
            true => AxisPlan { pooled: count / new, ..AxisPlan::keeping_each(count, (0..count).step_by(count / new)) },
            false => AxisPlan::keeping_each(count, (0..new).map(|group| group / (new / count))),
        })
    }
}
