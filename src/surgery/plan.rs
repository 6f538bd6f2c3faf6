//! The plan for each axis: which old entries it keeps, and which new ones it gains.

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

/// The plans of the axes that change, by axis name.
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

    /// The plans that apply to `tensor`. They differ from `self` only if layers keep different entries.
    pub fn of_tensor(&self, tensor: &Tensor) -> Cow<'_, Self> {
        if self.0.values().all(|plan| plan.by_block.is_none()) {
            return Cow::Borrowed(self);
        }
        let in_block =
            |(axis, plan): (&String, &AxisPlan)| (axis.clone(), plan.of_block(&block_of(tensor, axis)).clone());
        Cow::Owned(Self(self.0.iter().map(in_block).collect()))
    }
}

/// Identifies a block: a layer, or an expert inside a layer. It lists each enclosing stack with the old index in that
/// stack, outermost first.
pub(super) type StackPosition = Vec<(&'static str, usize)>;

/// The block that contains this tensor's `axis`. If `axis` is itself a stack, that is the block around the stack.
pub(super) fn block_of(tensor: &Tensor, axis: &str) -> StackPosition {
    let stacks = tensor.stacks.iter().map(|stack| stack.name()).zip(tensor.layers.iter().copied());
    stacks.take_while(|(stack, _)| *stack != axis).collect()
}

/// Which old entry each appended entry uses as its template. A new layer, for example, starts as a copy of its
/// template.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Templates {
    /// The last kept entry.
    LastKept,
    /// The kept entries in turn, starting from the first.
    Cycle,
    /// The listed old entries, one for each appended entry.
    Listed(Arc<[usize]>),
}

/// The plan for one axis: the old entries that it keeps, in their new order, followed by `added` new ones.
#[derive(Clone, Debug)]
pub(super) struct AxisPlan {
    /// The axis consists of this many equal parts. The other fields describe the change of each part.
    pub parts: usize,
    /// The parts are groups of attention heads, and the number of KV heads does not change.
    pub changes_within_groups: bool,
    /// The old size of one part.
    pub old: usize,
    /// The number of leading entries that are not usable, such as RoBERTa's first two positions. They are always kept.
    pub reserved: usize,
    /// The old entries that are kept, as ranges, in their new order.
    pub kept: Arc<[Range<usize>]>,
    /// The sorted positions among the kept entries that hold an inserted entry. There, `kept` names only its template.
    pub inserted: Arc<[usize]>,
    /// Each kept entry becomes the mean of this many consecutive old entries, starting with itself.
    pub pooled: usize,
    /// The number of new entries after the kept ones.
    pub added: usize,
    pub templates: Templates,
    /// The usable entries are interpolated to the new size, instead of being copied.
    pub resampled: bool,
    /// The axis's role, if it is the language model's axis with that role and not, say, a vision tower's.
    pub main_role: Option<Role>,
    /// The plan for each block, if blocks keep different entries. The other fields then describe the first block.
    pub by_block: Option<Arc<BTreeMap<StackPosition, AxisPlan>>>,
    /// How to keep the outputs unchanged, if this axis is the width of a residual stream and grows.
    pub widening: Option<Arc<Widening>>,
}

impl AxisPlan {
    /// The plan that truncates or extends an axis from `old` to `new` entries.
    pub fn to(old: usize, new: usize) -> Self {
        Self {
            parts: 1,
            changes_within_groups: false,
            old,
            reserved: 0,
            kept: merged(std::iter::once(0..old.min(new))),
            added: new.saturating_sub(old),
            templates: Templates::LastKept,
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

    /// Combines the plans of several blocks into one. They must all give the same size.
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

    /// How many leading entries keep their old positions.
    pub fn unmoved_len(&self) -> usize {
        self.kept.first().filter(|first| first.start == 0).map_or(0, |first| first.end)
    }

    /// Whether every old entry keeps its position. The plan may also add nothing.
    pub fn only_grows(&self) -> bool {
        self.unmoved_len() == self.old && self.kept.len() <= 1 && self.by_block.is_none()
    }

    pub fn changes(&self) -> bool {
        !self.only_grows() || self.added > 0
    }

    /// As [`only_grows`](Self::only_grows), but new entries may also be inserted between the old ones.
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

    /// Whether the entry at `position` of the result is appended or inserted.
    pub fn is_new(&self, position: usize) -> bool {
        position % self.new_len() >= self.kept_len() || self.inserted.binary_search(&position).is_ok()
    }

    /// For each position of the result, the old entry that it comes from: the kept entry, the template of a new entry,
    /// or the nearest entry when interpolating.
    pub fn origins(&self, axis: &str) -> Result<Vec<usize>> {
        let most = self.sizes().0.max(self.sizes().1);
        ensure!(
            most <= MAX_TENSORS,
            InvalidArgument,
            "{most} entries of {} would need more tensors than the limit, {MAX_TENSORS}, or a list of that length in \
             the config",
            quoted(axis)
        );
        let mut origins: Vec<usize> = self.sources().collect();
        let (kept, last) = (origins.len(), self.new_len().saturating_sub(1).max(1));
        for new in 0..self.added {
            let template = match &self.templates {
                Templates::LastKept => origins.get(kept.saturating_sub(1)),
                Templates::Cycle => origins.get(new),
                Templates::Listed(models) => models.get(new),
            };
            origins.push(template.copied().unwrap_or(0));
        }
        if self.resampled {
            origins =
                (0..self.new_len()).map(|position| (position * self.old.saturating_sub(1) + last / 2) / last).collect();
        }
        Ok((0..self.parts).flat_map(|part| origins.iter().map(move |origin| part * self.old + origin)).collect())
    }
}

/// Joins adjacent ranges, and drops empty ones.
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
