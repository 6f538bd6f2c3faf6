//! Decides whether the change of an axis alters the model's outputs, and writes the warning.

use super::estimate;
use super::impact::Certainty::{Certain, Typical};
use super::impact::Impact;
use super::impact::Severity::{Large, Negligible, Ruinous, Small};
use super::plan::AxisPlan;
use super::pruning::is_prunable;
use super::request::{FillRule, Resize};
use crate::axis_map::Role;
use crate::axis_map::model::{Model, Naming};
use crate::store::text::quoted;

/// The warning for the plan of the axis `name`, or `None` if the outputs stay the same.
pub(super) fn impact(model: &Model, name: &str, plan: &AxisPlan, request: &Resize) -> Option<Impact> {
    let (rule, role, axis) = (model.map.axis(name), model.map.role(name), quoted(name));
    let drops_experts = role == Some(Role::Expert) && plan.kept_len() < plan.old && !plan.resampled;
    if let Some(reason) = rule.and_then(|rule| rule.warning.as_ref()).filter(|_| !drops_experts) {
        let warning = format!("resizing {axis} changes the model's outputs: {reason}");
        // A copied expert gets the same router score as its original, so it displaces the next-best expert.
        let adds_experts = role == Some(Role::Expert) && plan.added > 0 && request.top_k.is_none();
        return Some(if adds_experts { Impact::new(Large, Typical, warning) } else { Impact::unknown(warning) });
    }
    let is_table = role.is_some_and(Role::is_table);
    let keeps_outputs = rule.map_or(is_table, |rule| rule.keeps_outputs);
    if rule.is_some_and(|rule| rule.config_only) && !model.tensors.iter().any(|tensor| tensor.rule.has(name)) {
        return (!keeps_outputs).then(|| Impact::unknown(format!("resizing {axis} changes the model's outputs")));
    }
    if let Some(widening) = &plan.widening {
        return widening.impact(model);
    }
    if plan.resampled {
        let warning = format!("interpolating {axis} changes the model's outputs");
        return Some(Impact::new(if role == Some(Role::Position) { Small } else { Ruinous }, Typical, warning));
    }
    if is_table && plan.unmoved_len() < plan.kept_len() {
        let warning =
            format!("the kept entries of {axis} are renumbered, which changes the model's outputs for the old ids");
        return Some(Impact::unknown(warning));
    }
    if !is_table && !plan.keeps_all_in_order() {
        return of_dropping(model, name, plan, request);
    }
    if plan.added == 0 && plan.inserted.is_empty() {
        return None;
    }
    let unknown_unless = |is_ruinous: bool, warning: String| match is_ruinous {
        true => Impact::new(Ruinous, Typical, warning),
        false => Impact::unknown(warning),
    };
    Some(match (request.fill, role) {
        (Some(fill), Some(Role::Vocab)) if fill != FillRule::Mean => Impact::new(
            if fill == FillRule::Copy { Small } else { Ruinous },
            Typical,
            "this fill changes the model's outputs: the new tokens can take most of the probability; the fill `mean` \
             avoids that",
        ),
        (Some(fill), Some(Role::Label)) if fill != FillRule::Mean => Impact::unknown(
            "this fill changes the model's outputs: a new label can become the top prediction; the fill `mean` avoids \
             that",
        ),
        (Some(FillRule::Zeros), Some(Role::Mlp)) => Impact::new(
            Negligible,
            Certain,
            format!(
                "with zeros in both the input and the output weights, the new units of {axis} never get a gradient \
                 and cannot be trained; the default fill avoids that"
            ),
        ),
        // The new entries lower the variance of the residual stream, so every norm's output grows with the width.
        (Some(FillRule::Zeros | FillRule::Mean), Some(Role::Embed)) => {
            let severity = match plan.added {
                added if added <= plan.old / 8 => Small,
                added if added <= plan.old / 2 => Large,
                _ => Ruinous,
            };
            Impact::new(severity, Typical, format!("this fill of {axis} changes the model's outputs"))
        }
        (Some(fill), _) if !is_table => unknown_unless(
            role == Some(Role::Embed) && fill == FillRule::Normal,
            format!("this fill of {axis} changes the model's outputs"),
        ),
        _ if keeps_outputs => return None,
        _ if matches!(model.naming, Naming::Saved(_)) => Impact::unknown(format!(
            "growing {axis} with the mean changes the model's outputs; to avoid that, use an axis map that fills the \
             output projections with zeros"
        )),
        _ => unknown_unless(role == Some(Role::Embed), format!("growing {axis} changes the model's outputs")),
    })
}

/// The impact of a plan that drops, moves, repeats or pools old entries.
fn of_dropping(model: &Model, name: &str, plan: &AxisPlan, request: &Resize) -> Option<Impact> {
    let (role, reads_weights) = (model.map.role(name), !request.headers_only);
    let headline = format!("dropping or moving entries of {} changes the model's outputs", quoted(name));
    let is_independent = model.map.axis(name).is_some_and(|rule| rule.keeps_outputs);
    Some(match role {
        _ if plan.pooled > 1 => estimate::of_pooling(model, name, plan, reads_weights),
        Some(Role::Layer) => estimate::of_layers(model, name, plan, &headline, reads_weights),
        // Each head still sees the same keys and values. Dropped heads are reported in the warning for the head axis.
        Some(Role::KvHead) if is_independent => return None,
        _ if is_prunable(model, name) && plan.kept_len() < plan.old => {
            estimate::of_entries(model, name, plan, &headline, reads_weights)
        }
        _ if is_prunable(model, name) && is_independent && (plan.added == 0 || request.fill.is_none()) => {
            Impact::new(Negligible, Certain, format!("{headline} only by rounding, since every entry is kept"))
        }
        Some(Role::Embed) if plan.kept_len() < plan.old => Impact::new(Ruinous, Typical, headline),
        _ => Impact::unknown(headline),
    })
}
