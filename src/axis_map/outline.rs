//! A summary of which axes a map can resize, for `axtree models`.

use std::fmt;

use super::axis_rule::{AxisRule, Role};
use super::library;
use super::map::AxisMap;
use super::rules::Rules;
use super::setting_rule::SettingKind;
use super::tensor_rule::Norm;
use crate::error::{Result, list};
use crate::folder::config::ModelConfig;
use crate::store::text::{Plain, quoted};

/// The effect of growing one axis by itself, with the map's default fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Growth {
    /// The outputs for the old inputs are unchanged.
    KeepsOutputs,
    /// The outputs change, and a warning says so.
    ChangesOutputs,
    /// The config can only describe the new size if another axis changes too.
    NeedsAnotherAxis,
    /// The axis cannot be resized.
    Refused,
    /// The outputs are unchanged at whole multiples of the old size. Other sizes change them, with a warning.
    KeepsOutputsAtMultiples,
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::KeepsOutputs => "keeps the outputs",
            Self::KeepsOutputsAtMultiples => "keeps the outputs at whole multiples",
            Self::ChangesOutputs => "changes the outputs",
            Self::NeedsAnotherAxis => "needs another axis",
            Self::Refused => "is refused",
        })
    }
}

/// An axis that a request can name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisOutline {
    /// The name of the axis.
    pub name: String,
    /// The axis's role, such as `layer`, if it has one.
    pub role: Option<String>,
    /// The effect of growing the axis.
    pub growth: Growth,
    /// The reason for that effect, if there is one to give.
    pub reason: Option<String>,
}

/// A summary of an [`AxisMap`] for a model with a default config. It prints as the text that the command shows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outline {
    /// The axes, except those that only change together with others.
    pub axes: Vec<AxisOutline>,
    norms: Vec<String>,
    /// The tensors that write to the residual stream.
    writers: Vec<String>,
}

impl AxisMap {
    /// The sorted model types that [`builtin`](Self::builtin) has a map for. See the example of [`AxisMap`].
    ///
    /// This fails only if `AXTREE_MAPS` points to a folder that cannot be read.
    pub fn model_types() -> Result<Vec<String>> {
        library::model_types()
    }

    /// The axes that the map can resize, and the effect of growing each.
    #[doc(hidden)]
    pub fn outline(&self) -> Result<Outline> {
        let rules = self.rules(&ModelConfig::default())?.unwrap_or_default();
        let mut axes: Vec<_> = rules.axes.iter().filter_map(|(name, rule)| axis_outline(&rules, name, rule)).collect();
        axes.sort_by_key(|axis| axis.name.contains('.'));
        Ok(Outline {
            axes,
            norms: rules.norms.iter().map(ToString::to_string).collect(),
            writers: rules.tensors().filter(|rule| rule.writes.is_some()).map(|rule| rule.name.clone()).collect(),
        })
    }
}

/// Whether any tensor of the map has `axis`.
fn is_stored(rules: &Rules, axis: &str) -> bool {
    rules.tensors().flat_map(|rule| rule.with_cases()).any(|rule| rule.has(axis))
}

/// Whether an axis's size is always computed from other sizes, so that the config cannot set it directly.
fn is_derived(rules: &Rules, name: &str, rule: &AxisRule) -> bool {
    let is_written = rules.settings.iter().any(|setting| match &setting.kind {
        SettingKind::Set { axis, .. } => axis == name,
        SettingKind::Equals(formula) => formula.names().into_iter().any(|term| formula.namespace.axis(term) == name),
        _ => false,
    });
    rule.config.is_empty() && rule.default.is_some() && !is_written
}

/// The reason why only whole multiples of a width keep the outputs, or `None` if any size does.
fn why_repeats<'a>(rules: &'a Rules, width: &'a AxisRule) -> Option<&'a str> {
    let is_on_width = |norm: &&Norm| {
        let weight = rules.rule(&format!("{}.weight", norm.name));
        norm.axes.is_none() && weight.is_some_and(|weight| weight.qualifier == width.namespace.qualifier)
    };
    width.repeats.as_deref().or_else(|| rules.norms.iter().filter(is_on_width).find_map(Norm::why_repeats))
}

/// Summarizes one axis, or returns `None` if it is not one that users resize directly.
fn axis_outline(rules: &Rules, name: &str, rule: &AxisRule) -> Option<AxisOutline> {
    let follows = rule.same_as.is_some() || rules.axes.iter().any(|(_, other)| other.groups.as_deref() == Some(name));
    let is_incidental = rule.role.is_none() && rule.config.is_empty() && rule.fixed.is_some();
    let is_listed = rule.config_only || is_stored(rules, name) || (rule.fixed.is_some() && rule.role.is_some());
    if follows || is_incidental || !is_listed || (is_derived(rules, name, rule) && rule.fixed.is_none()) {
        return None;
    }
    let tied = rules.axes.iter().find_map(|(other, other_rule)| {
        let default =
            other_rule.default.as_ref().filter(|_| is_derived(rules, other, other_rule) && is_stored(rules, other))?;
        let is_term = default.names().into_iter().any(|term| default.namespace.axis(term) == name);
        // Growing a width adds heads automatically, so the width does not need another axis.
        let follows = rules.fills_width(other).is_some_and(|(width, _)| width == name);
        (is_term && !follows).then(|| format!("the config always computes {} as {default}", quoted(other)))
    });
    let (growth, reason) = match (&rule.fixed, tied, &rule.warning) {
        (Some(reason), ..) => (Growth::Refused, Some(reason.clone())),
        (_, Some(reason), _) => (Growth::NeedsAnotherAxis, Some(reason)),
        (.., None) if rule.is_proved_to_widen() => match why_repeats(rules, rule) {
            Some(reason) => (Growth::KeepsOutputsAtMultiples, Some(reason.into())),
            None => (Growth::KeepsOutputs, None),
        },
        (.., None) if rule.role == Some(Role::Embed) && !rule.keeps_outputs && !rules.norms.is_empty() => {
            (Growth::ChangesOutputs, Some("widening has not been proved to keep them for this model type".into()))
        }
        (.., None) if rule.keeps_outputs => (Growth::KeepsOutputs, None),
        (.., warning) => (Growth::ChangesOutputs, warning.clone()),
    };
    Some(AxisOutline { name: name.into(), role: rule.role.map(|role| role.to_string()), growth, reason })
}

impl fmt::Display for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.axes.iter().map(|axis| axis.name.chars().count()).max().unwrap_or(0);
        f.write_str("growing an axis:")?;
        for AxisOutline { name, growth, reason, .. } in &self.axes {
            write!(f, "\n  {name:width$}  {growth}")?;
            reason.iter().try_for_each(|reason| write!(f, ": {}", Plain(reason)))?;
        }
        if !self.norms.is_empty() {
            write!(f, "\nnorms:\n  {}", self.norms.join("\n  "))?;
        }
        if !self.writers.is_empty() {
            write!(f, "\nthe residual stream is written by {}", Plain(&list(&self.writers)))?;
        }
        Ok(())
    }
}
