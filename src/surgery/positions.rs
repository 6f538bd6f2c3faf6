//! Reports what a longer context does to a model, and suggests better options.

use super::config::scalable_scope;
use super::impact::{Certainty, Impact, Severity};
use super::plan::{AxisPlan, Plans};
use super::report::ResizeReport;
use super::request::{Resize, Rope};
use crate::axis_map::model::Model;
use crate::axis_map::{Filling, Role};

/// Adds a warning or a note if the position axis grows.
pub(super) fn report_growth(model: &Model, plans: &Plans, request: &Resize, report: &mut ResizeReport) {
    let Some(plan) = plans.main(Role::Position).filter(|plan| plan.added > 0) else { return };
    match request.rope {
        Some(rope) => report.warn(of_scaling(rope, plan.new_len() as f64 / plan.old as f64)),
        None if plan.resampled => {}
        None => note_untrained(model, plan, report),
    }
}

fn of_scaling(rope: Rope, factor: f64) -> Impact {
    let (severity, advice) = match rope {
        Rope::Linear if factor > 4.0 => (Severity::Ruinous, "fine-tune the result, or use `yarn`"),
        Rope::Linear => (Severity::Large, "fine-tune the result, or use `yarn`"),
        _ if factor > 8.0 => (Severity::Large, "a factor this large needs fine-tuning"),
        _ => (Severity::Small, "fine-tuning on long inputs recovers the loss"),
    };
    let warning = format!("rope scaling changes the model's outputs, even for short inputs; {advice}");
    Impact::new(severity, Certainty::Typical, warning)
}

/// This is a note and not a warning, because the outputs for inputs up to the old length do not change.
fn note_untrained(model: &Model, plan: &AxisPlan, report: &mut ResizeReport) {
    let axis = model.map.main_axis(Role::Position);
    let has_learned_table = model.tensors.iter().any(|tensor| {
        let fill = tensor.rule.fills.get(axis).copied().or_else(|| model.map.axis(axis)?.fill);
        tensor.rule.has(axis) && tensor.rule.buffer.is_none() && !matches!(fill, Some(Filling::Sinusoid(_)))
    });
    let better = match (has_learned_table, scalable_scope(model).is_ok()) {
        (true, _) => "; the fill `interpolate` works far better on long inputs, at some cost to short ones",
        (_, true) => "; rope scaling (`yarn` or `theta`) works far better on long inputs, at some cost to short ones",
        _ => "",
    };
    report.notes.push(format!(
        "the positions from {} on are untrained: longer inputs will run, but expect poor outputs until the model is \
         fine-tuned on them{better}",
        plan.kept_len() - plan.reserved
    ));
}
