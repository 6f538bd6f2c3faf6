//! The configuration that the builders collect. It does not depend on the parameters, which only `init` sees.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::clip::check_max_norm;
use super::rule::{AnyRule, SettingList, check_decay};
use super::schedule::Schedule;
use crate::axis::Name;
use crate::error::{Result, ensure};
use crate::trace::NamedArray;
use crate::tree::Path;

type LeafPredicate = dyn Fn(&Path, &NamedArray) -> bool + Send + Sync;

/// A predicate that selects leaves. The default selects all of them.
#[derive(Clone, Default)]
pub(super) struct LeafFilter(Option<Arc<LeafPredicate>>);

impl LeafFilter {
    pub fn new(predicate: impl Fn(&Path, &NamedArray) -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(predicate)))
    }

    pub fn accepts(&self, path: &Path, leaf: &NamedArray) -> bool {
        self.0.as_ref().is_none_or(|accepts| accepts(path, leaf))
    }
}

impl fmt::Debug for LeafFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "some leaves" } else { "all leaves" })
    }
}

/// The settings that every rule has.
#[derive(Clone, Debug, Default)]
pub(super) struct CommonConfig {
    pub learning_rate: f64,
    /// The leaves that weight decay applies to.
    pub decay_filter: LeafFilter,
    pub tuning: StepTuning,
}

impl CommonConfig {
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, ..Self::default() }
    }
}

/// The part of [`CommonConfig`] that an optimizer keeps as static data. The learning rate becomes a leaf instead, and
/// the filter is evaluated once, in `init`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct StepTuning {
    pub weight_decay: f64,
    pub clip_norm: Option<f64>,
    pub schedule: Option<Schedule>,
}

/// A range of layers in the stacks along `axis`. A range with no end ends at `usize::MAX`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LayerRange {
    pub axis: Name,
    pub range: Range<usize>,
}

/// One parameter group: a rule, its settings, and the leaves and layers that it applies to.
#[derive(Clone, Debug)]
pub(super) struct GroupConfig {
    /// `None` for the main group, which gets every parameter that no other group selects.
    pub name: Option<String>,
    pub rule: AnyRule,
    pub common: CommonConfig,
    pub filter: LeafFilter,
    pub layers: Option<LayerRange>,
}

impl GroupConfig {
    pub fn check(&self) -> Result<()> {
        let StepTuning { weight_decay, clip_norm, schedule } = &self.common.tuning;
        self.rule.check()?;
        clip_norm.map(check_max_norm).transpose()?;
        schedule.as_ref().map(Schedule::check).transpose()?;
        check_rate("the learning rate", self.common.learning_rate)?;
        check_rate("the weight decay", *weight_decay).map(drop)
    }
}

/// The settings of a `Recipe` that apply to all groups together.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RecipeConfig {
    pub clip_norm: Option<f64>,
    /// The number of gradients for each step.
    pub accumulate: Option<usize>,
    /// The decay of the moving average of the weights.
    pub average: Option<f64>,
    pub skips_non_finite: bool,
    pub loss_scale: Option<LossScaling>,
}

/// The settings of dynamic loss scaling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LossScaling {
    pub initial: f64,
    pub growth_interval: usize,
}

impl RecipeConfig {
    pub fn check(&self) -> Result<()> {
        let check_count = |what: &str, count: usize| {
            let max_count = i32::MAX as usize;
            ensure!(
                (1..=max_count).contains(&count),
                InvalidArgument,
                "{what} must be from 1 to {max_count}, not {count}"
            );
            Ok(())
        };
        self.clip_norm.map(check_max_norm).transpose()?;
        self.accumulate.map(|count| check_count("the number of gradients to accumulate", count)).transpose()?;
        self.average.map(|decay| check_decay("the decay of the average", decay)).transpose()?;
        if let Some(LossScaling { initial, growth_interval }) = self.loss_scale {
            let is_usable = (initial as f32).is_finite() && initial >= 1.0;
            ensure!(
                is_usable,
                InvalidArgument,
                "the initial loss scale must be at least 1 and finite in f32, not {initial}"
            );
            check_count(
                "the growth interval (the number of finite gradients after which the loss scale grows)",
                growth_interval,
            )?;
        }
        Ok(())
    }

    /// The number of gradients for each step, or `None` if there is no accumulation.
    pub fn accumulation_count(&self) -> Option<usize> {
        self.accumulate.filter(|&count| count > 1)
    }

    /// The settings as text. Checkpoints store these names and values, so they must not change.
    pub fn describe(&self) -> SettingList {
        vec![
            ("overall clip_norm", or_none(self.clip_norm)),
            ("accumulate", self.accumulate.unwrap_or(1).to_string()),
            ("average", or_none(self.average)),
            ("growth_interval", or_none(self.loss_scale.map(|scaling| scaling.growth_interval))),
        ]
    }
}

/// Formats an optional setting for a [`SettingList`].
pub(super) fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

/// Checks that a learning rate or a weight decay is not negative and is finite in f32, and returns it.
pub(super) fn check_rate(name: &str, rate: f64) -> Result<f64> {
    ensure!(
        (rate as f32).is_finite() && rate >= 0.0,
        InvalidArgument,
        "{name} must be at least 0 and finite in f32, not {rate}"
    );
    Ok(rate)
}
