//! How the change of an axis may alter what the model computes.

use super::plan::Plan;
use super::request::FillRule;
use crate::axis_map::Role;
use crate::axis_map::model::{Model, Naming};
use crate::store::text::quoted;

/// The warning that a plan is due, if any.
pub(super) fn warning(model: &Model, name: &str, plan: &Plan, fill: Option<FillRule>) -> Option<String> {
    let (rule, role, axis) = (model.map.axis(name), model.map.role(name), quoted(name));
    if let Some(reason) = rule.and_then(|rule| rule.warning.as_ref()) {
        return Some(format!("resizing {axis} changes the model's outputs: {reason}"));
    }
    let is_table = role.is_some_and(Role::is_table);
    let keeps_outputs = rule.map_or(is_table, |rule| rule.keeps_outputs);
    if rule.is_some_and(|rule| rule.config_only) && !model.tensors.iter().any(|tensor| tensor.rule.has(name)) {
        return (!keeps_outputs).then(|| format!("resizing {axis} changes the model's outputs"));
    }
    Some(match (fill, role) {
        _ if plan.resampled => format!("interpolating {axis} changes the model's outputs"),
        _ if is_table && plan.intact() < plan.kept_len() => {
            format!("the kept entries of {axis} are renumbered, which changes the model's outputs")
        }
        _ if !is_table && !plan.only_grows() => format!("dropping or moving entries of {axis} changes the model's outputs"),
        _ if plan.added == 0 => return None,
        (Some(fill), Some(Role::Vocab)) if fill != FillRule::Mean => {
            "this fill changes the model's outputs: new tokens can take most of the probability, which with the mean they \
             do not"
                .into()
        }
        (Some(fill), Some(Role::Label)) if fill != FillRule::Mean => {
            "this fill changes the model's outputs: a new label can be the likeliest, which with the mean it cannot".into()
        }
        (Some(FillRule::Zeros), Some(Role::Mlp)) => {
            format!("zeros on both sides of {axis} never get a gradient, so the new part cannot be trained")
        }
        (Some(_), _) if !is_table => format!("this fill of {axis} changes the model's outputs"),
        _ if keeps_outputs => return None,
        _ if matches!(model.naming, Naming::Saved(_)) => format!(
            "growing {axis} with the mean changes the model's outputs; an axis map can say which tensors to fill with zeros"
        ),
        _ => format!("growing {axis} changes the model's outputs"),
    })
}
