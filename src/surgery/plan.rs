//! What each axis becomes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::width::Widening;
use crate::axis_map::Role;
use crate::axis_map::model::Tensor;
use crate::error::{Result, ensure};
use crate::store::header::MAX_TENSORS;
use crate::store::text::quoted;

/// The axes that change.
#[derive(Clone, Debug, Default)]
pub(super) struct Plans(BTreeMap<String, AxisPlan>);

impl Plans {
    pub fn get(&self, axis: &str) -> Option<&AxisPlan> {
        self.0.get(axis)
    }

    pub fn changes(&self, axis: &str) -> bool {
        self.0.contains_key(axis)
    }

    /// The plan for the language model's axis with this role.
    pub fn main(&self, role: Role) -> Option<&AxisPlan> {
        self.0.values().find(|plan| plan.main_role == Some(role))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &AxisPlan)> {
        self.0.iter().map(|(axis, plan)| (axis.as_str(), plan))
    }

    pub fn insert(&mut self, axis: &str, plan: AxisPlan) {
        self.0.insert(axis.into(), plan);
    }

    /// The plans as they are in the block that `tensor` is in.
    pub fn of_tensor(&self, tensor: &Tensor) -> Cow<'_, Self> {
        if self.0.values().all(|plan| plan.by_block.is_none()) {
            return Cow::Borrowed(self);
        }
        let in_block =
            |(axis, plan): (&String, &AxisPlan)| (axis.clone(), plan.of_block(&block_of(tensor, axis)).clone());
        Cow::Owned(Self(self.0.iter().map(in_block).collect()))
    }
}

/// A layer, or an expert in one: each stack with the old number in it, from the outside in.
pub(super) type StackPosition = Vec<(&'static str, usize)>;

/// The block in which `tensor` has `axis`.
pub(super) fn block_of(tensor: &Tensor, axis: &str) -> StackPosition {
    let stacks = tensor.stacks.iter().map(|stack| stack.name()).zip(tensor.layers.iter().copied());
    stacks.take_while(|(stack, _)| *stack != axis).collect()
}

/// The old entries that new ones are modelled on.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Modelled {
    OnLast,
    /// The kept ones over again, from the first.
    InTurn,
    /// One for each new entry.
    On(Arc<[usize]>),
}

/// What one axis becomes: some of its old entries, and new ones after them.
#[derive(Clone, Debug)]
pub(super) struct AxisPlan {
    /// The axis is this many equal parts, each of which changes as the other fields say.
    pub parts: usize,
    /// The parts are the groups that share the entries of another axis, which stays as it is.
    pub changes_groups_alike: bool,
    pub old: usize,
    /// The entries at the start that are not for use. They are among the kept ones.
    pub reserved: usize,
    pub kept: Arc<[Range<usize>]>,
    /// The places among the kept entries, in order, where a new one stands that is only modelled on the old one.
    pub inserted: Arc<[usize]>,
    /// Each kept entry becomes the mean of this many old ones, from itself on.
    pub pooled: usize,
    pub added: usize,
    pub modelled: Modelled,
    /// The usable entries are interpolated to their new number, and so none is kept as it is.
    pub resampled: bool,
    /// Its role, if it is the language model's axis with that role.
    pub main_role: Option<Role>,
    /// The plan for each block, if they keep different entries. The other fields are then those of the first.
    pub by_block: Option<Arc<BTreeMap<StackPosition, AxisPlan>>>,
    /// How the tensors change, if this is a width that grows so that the outputs stay.
    pub widening: Option<Arc<Widening>>,
}

impl AxisPlan {
    pub fn to(old: usize, new: usize) -> Self {
        Self {
            parts: 1,
            changes_groups_alike: false,
            old,
            reserved: 0,
            kept: merged(std::iter::once(0..old.min(new))),
            added: new.saturating_sub(old),
            modelled: Modelled::OnLast,
            resampled: false,
            main_role: None,
            inserted: [].into(),
            pooled: 1,
            by_block: None,
            widening: None,
        }
    }

    pub fn keeping(old: usize, kept: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self { kept: merged(kept), ..Self::to(old, old) }
    }

    pub fn keeping_each(old: usize, kept: impl IntoIterator<Item = usize>) -> Self {
        Self::keeping(old, kept.into_iter().map(|entry| entry..entry + 1))
    }

    /// One plan that stands for those of some blocks, which must have equal sizes.
    pub fn by_block(plans: BTreeMap<StackPosition, Self>) -> Option<Self> {
        let first = plans.values().next()?.clone();
        let differ = plans.values().any(|plan| (plan.parts, &plan.kept) != (first.parts, &first.kept));
        Some(Self { by_block: differ.then(|| plans.into()), ..first })
    }

    pub fn of_block(&self, block: &StackPosition) -> &Self {
        self.by_block.as_ref().and_then(|plans| plans.get(block)).unwrap_or(self)
    }

    /// This plan and those of its blocks.
    pub fn with_blocks(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.by_block.iter().flat_map(|plans| plans.values()))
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
        self.intact() == self.old && self.kept.len() <= 1 && self.by_block.is_none()
    }

    pub fn changes(&self) -> bool {
        !self.only_grows() || self.added > 0
    }

    /// As [`only_grows`](Self::only_grows), where new entries may also stand between the old ones.
    pub fn keeps_all_in_order(&self) -> bool {
        self.only_grows() || (!self.inserted.is_empty() && self.old_entries().eq(0..self.old))
    }

    /// As [`sources`](Self::sources), without the inserted entries.
    pub fn old_entries(&self) -> impl Iterator<Item = usize> + '_ {
        self.sources()
            .enumerate()
            .filter(|(position, _)| self.inserted.binary_search(position).is_err())
            .map(|(_, old)| old)
    }

    /// The old index of each kept entry.
    pub fn sources(&self) -> impl Iterator<Item = usize> + '_ {
        self.kept.iter().flat_map(Range::clone)
    }

    /// Whether the entry at a position of the result is no old one.
    pub fn is_new(&self, position: usize) -> bool {
        position % self.new_len() >= self.kept_len() || self.inserted.binary_search(&position).is_ok()
    }

    /// For each position of the result, the old entry that it is, or is nearest to, or is modelled on.
    pub fn origins(&self, axis: &str) -> Result<Vec<usize>> {
        let most = self.sizes().0.max(self.sizes().1);
        ensure!(
            most <= MAX_TENSORS,
            InvalidArgument,
            "{most} entries of {} would be more tensors than the limit, {MAX_TENSORS}, or a list as long in the config",
            quoted(axis)
        );
        let mut origins: Vec<usize> = self.sources().collect();
        let (kept, last) = (origins.len(), self.new_len().saturating_sub(1).max(1));
        for new in 0..self.added {
            let model = match &self.modelled {
                Modelled::OnLast => origins.get(kept.saturating_sub(1)),
                Modelled::InTurn => origins.get(new),
                Modelled::On(models) => models.get(new),
            };
            origins.push(model.copied().unwrap_or(0));
        }
        if self.resampled {
            origins = (0..self.new_len()).map(|at| (at * self.old.saturating_sub(1) + last / 2) / last).collect();
        }
        Ok((0..self.parts).flat_map(|part| origins.iter().map(move |origin| part * self.old + origin)).collect())
    }
}

pub(super) fn merged(runs: impl IntoIterator<Item = Range<usize>>) -> Arc<[Range<usize>]> {
    let mut merged: Vec<Range<usize>> = Vec::new();
    for run in runs.into_iter().filter(|run| !run.is_empty()) {
        match merged.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => merged.push(run),
        }
    }
    merged.into()
}
