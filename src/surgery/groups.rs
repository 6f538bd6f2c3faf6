//! Grouped-query attention: attention heads that share KV heads in equal groups.

use super::plan::{AxisPlan, merged};
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};

/// The attention heads (the axis `name`) and the KV heads (the axis `shared`), of which there is one for each group.
pub(super) struct Groups<'a> {
    name: &'a str,
    shared: &'a str,
    /// The number of groups.
    pub count: usize,
    /// The number of attention heads in one group.
    pub each: usize,
    /// The number of groups cannot change.
    is_fixed: bool,
    /// Some tensor stores queries, keys and values group by group, so every group must change in the same way.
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
            "cannot resize `{name}`: its {heads} heads cannot be shared evenly among the {count} key-value heads of \
             `{shared}`"
        );
        let is_fixed = model.map.axis(shared).is_some_and(|rule| rule.fixed.is_some());
        let is_interleaved = model.tensors.iter().any(|tensor| tensor.factors().any(|factor| factor.is_in_group(name)));
        Ok(Some(Self { name, shared, count, each: heads / count, is_fixed, is_interleaved }))
    }

    /// Splits `plan` into a plan for the attention heads and, if they change, one for the KV heads, so that each kept
    /// head still uses its KV head.
    ///
    /// Three ways are tried in order: add or drop whole groups, make the same change within every group, or keep an
    /// equal number of heads from some of the groups.
    pub fn split(&self, plan: &AxisPlan) -> Result<(AxisPlan, Option<AxisPlan>)> {
        let Self { name, shared, count, each, .. } = *self;
        let is_whole_groups = |heads: usize| heads.is_multiple_of(each);
        let within_group = self.within_group(plan);
        if !(self.is_fixed && within_group.is_some())
            && is_whole_groups(plan.added)
            && plan.kept.iter().all(|run| is_whole_groups(run.start) && is_whole_groups(run.end))
            && (each == 1 || !plan.resampled)
        {
            let kept = merged(plan.kept.iter().map(|run| run.start / each..run.end / each));
            return Ok((plan.clone(), Some(AxisPlan { old: count, kept, added: plan.added / each, ..plan.clone() })));
        }
        if let Some(within_group) = within_group {
            return Ok((AxisPlan { parts: count, changes_within_groups: true, ..within_group }, None));
        }
        if let Some(groups) = self.thinned(plan) {
            return Ok((plan.clone(), Some(groups).filter(AxisPlan::changes)));
        }
        bail!(
            InvalidArgument,
            "the {} heads of `{name}` share `{shared}` in {count} groups of {each}, and the config can only express \
             groups of equal size; add or keep whole groups, add the same number to each group, or keep {}",
            plan.old,
            if self.is_interleaved {
                "the same positions in each group"
            } else {
                "the same number from each group, listed group by group"
            }
        )
    }

    /// The plan for a single group, if `plan` amounts to the same change in every group.
    fn within_group(&self, plan: &AxisPlan) -> Option<AxisPlan> {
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

    /// The plan for the KV heads, if `plan` keeps the same number of heads from every group that it does not drop.
    fn thinned(&self, plan: &AxisPlan) -> Option<AxisPlan> {
        let of_heads: Vec<usize> = plan.sources().map(|head| head / self.each).collect();
        let runs: Vec<&[usize]> = of_heads.chunk_by(usize::eq).collect();
        let fits = plan.added == 0 && !plan.resampled && !self.is_interleaved;
        (fits && runs.iter().all(|run| run.len() == runs[0].len()))
            .then(|| AxisPlan::keeping_each(self.count, runs.iter().map(|run| run[0])))
    }

    /// The plan for `new` KV heads with the same attention heads. Fewer are made by mean-pooling neighbours, and more
    /// by repeating each one.
    pub fn regrouped(&self, new: usize) -> Result<AxisPlan> {
        let Self { name, shared, count, each, .. } = *self;
        ensure!(
            !self.is_interleaved || new == count,
            InvalidArgument,
            "`{shared}` follows `{name}` in this model, because queries, keys and values are stored together, group \
             by group; resize `{name}` instead"
        );
        let heads = count * each;
        let fits =
            |size: &usize| count.is_multiple_of(*size) || (size.is_multiple_of(count) && heads.is_multiple_of(*size));
        ensure!(
            fits(&new),
            InvalidArgument,
            "cannot resize `{shared}` from {count} to {new}: key-value heads must be pooled or repeated evenly, and \
             shared evenly among the {heads} heads of `{name}`; the possible sizes are {}",
            crate::error::list((1..=heads.min(1 << 16)).filter(fits))
        );
        Ok(match new < count {
            true => AxisPlan { pooled: count / new, ..AxisPlan::keeping_each(count, (0..count).step_by(count / new)) },
            false => AxisPlan::keeping_each(count, (0..new).map(|group| group / (new / count))),
        })
    }
}
