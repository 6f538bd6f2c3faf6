//! Weights and state beside the model, which a resize may have made stale.

use std::collections::HashSet;

use super::plan::Plans;
use super::report::ResizeReport;
use super::sides::SideFiles;
use crate::axis_map::SizedFactor;
use crate::axis_map::model::Model;
use crate::axis_map::pattern::is_in_layer;
use crate::error::Result;
use crate::folder::contents::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::folder::files::{is_extra_weights, is_optimizer_state};
use crate::store::header::{Header, TensorHeader};
use crate::store::text::quoted;
use crate::store::weights::is_training_state;

/// Leaves out the extra weights that have an axis that changes, and warns of what the output then lacks.
pub(super) fn leave_out_stale(
    model: &Model,
    plans: &Plans,
    sides: &mut SideFiles,
    report: &mut ResizeReport,
) -> Result<()> {
    let names = sides.names(is_extra_weights);
    let traces: Vec<AxisEvidence> =
        plans.iter().filter(|_| !names.is_empty()).map(|(axis, _)| AxisEvidence::of(model, axis)).collect();
    for name in names {
        let Some(path) = sides.path(&name) else { continue };
        let header = Header::open(path)?;
        let pairs = header.tensors.iter().flat_map(|tensor| traces.iter().map(move |trace| (&tensor.entry, trace)));
        let found = pairs.filter_map(|(entry, trace)| Some((trace.in_tensor(entry)?, entry, trace.axis)));
        let Some((evidence, entry, axis)) = found.max_by_key(|(evidence, ..)| *evidence) else { continue };
        let tensor = format!("{} {:?}", quoted(&entry.name), entry.shape);
        // transformers loads an adapter with its model, so a stale one would spoil both.
        if evidence == Evidence::SharedSize && name != ADAPTER_WEIGHTS {
            report.warnings.push(format!(
                "{name} is copied as it is; check that the size that {tensor} shares with {} is another axis's",
                quoted(axis)
            ));
            continue;
        }
        report.warnings.push(format!("{name} is left out, since {tensor} may have the axis {}", quoted(axis)));
        sides.leave_out(&name, report);
        if name == ADAPTER_WEIGHTS {
            sides.leave_out(ADAPTER_CONFIG, report);
        }
    }
    warn_of_optimizer(sides, report);
    Ok(())
}

fn warn_of_optimizer(sides: &SideFiles, report: &mut ResizeReport) {
    // What lies in an earlier checkpoint's folder is no part of this one.
    let is_own = |name: &&String| is_optimizer_state(name) && !name.starts_with("checkpoint-");
    let Some(optimizer) = report.left_out.iter().find(is_own) else { return };
    let schedule = match sides.names(|name| name.starts_with("scheduler") && is_training_state(name)).first() {
        Some(name) => format!(
            "; {name} is copied, but transformers' Trainer reads it only beside an optimizer's state, so load it \
             yourself to go on at the same learning rate"
        ),
        None => String::new(),
    };
    report
        .warnings
        .push(format!("{optimizer} is left out, so the optimizer starts anew if training resumes{schedule}"));
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// A tensor has a size that the model has both with the axis and without.
    SharedSize,
    Likely,
}

/// How an axis shows in the model's tensors.
struct AxisEvidence<'a> {
    axis: &'a str,
    is_stack: bool,
    /// The sizes of the dimensions that have the axis, and of those that do not.
    sizes: HashSet<usize>,
    other_sizes: HashSet<usize>,
}

impl<'a> AxisEvidence<'a> {
    fn of(model: &Model, axis: &'a str) -> Self {
        let mut trace =
            Self { axis, is_stack: model.is_stack(axis), sizes: HashSet::new(), other_sizes: HashSet::new() };
        for tensor in &model.tensors {
            for (factors, &size) in tensor.dims().iter().zip(&tensor.stored.entry.shape) {
                let has_axis = factors.iter().flat_map(SizedFactor::axes).any(|found| found.name() == axis);
                if has_axis { &mut trace.sizes } else { &mut trace.other_sizes }.insert(size);
            }
        }
        trace
    }

    fn in_tensor(&self, entry: &TensorHeader) -> Option<Evidence> {
        if self.is_stack && is_in_layer(&entry.name) {
            return Some(Evidence::Likely);
        }
        let sizes = entry.shape.iter().filter(|size| self.sizes.contains(size));
        sizes.map(|size| if self.other_sizes.contains(size) { Evidence::SharedSize } else { Evidence::Likely }).max()
    }
}
