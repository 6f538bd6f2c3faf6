//! Finds extra weight files and training state in the model's folder that a resize makes stale.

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

/// Leaves out each extra weight file that appears to have a resized axis, and warns about it.
pub(super) fn leave_out_stale(
    model: &Model,
    plans: &Plans,
    side_files: &mut SideFiles,
    report: &mut ResizeReport,
) -> Result<()> {
    let names = side_files.names(is_extra_weights);
    let footprints: Vec<AxisEvidence> =
        plans.iter().filter(|_| !names.is_empty()).map(|(axis, _)| AxisEvidence::of(model, axis)).collect();
    for name in names {
        let Some(path) = side_files.path(&name) else { continue };
        let header = Header::open(path)?;
        let pairs =
            header.tensors.iter().flat_map(|tensor| footprints.iter().map(move |footprint| (&tensor.entry, footprint)));
        let suspects =
            pairs.filter_map(|(entry, footprint)| Some((footprint.in_tensor(entry)?, entry, footprint.axis)));
        let Some((evidence, entry, axis)) = suspects.max_by_key(|(evidence, ..)| *evidence) else { continue };
        let tensor = format!("{} {:?}", quoted(&entry.name), entry.shape);
        // transformers loads an adapter together with its model, so a stale adapter would break the model too.
        if evidence == Evidence::SharedSize && name != ADAPTER_WEIGHTS {
            report.warnings.push(format!(
                "{name} is copied unchanged, but its tensor {tensor} has a dimension of the same size as {}; check \
                 that this dimension is a different axis",
                quoted(axis)
            ));
            continue;
        }
        report.warnings.push(format!(
            "{name} is left out, because its tensor {tensor} may have the resized axis {}",
            quoted(axis)
        ));
        side_files.leave_out(&name, report);
        if name == ADAPTER_WEIGHTS {
            side_files.leave_out(ADAPTER_CONFIG, report);
        }
    }
    warn_of_optimizer(side_files, report);
    Ok(())
}

fn warn_of_optimizer(side_files: &SideFiles, report: &mut ResizeReport) {
    // A Trainer's `checkpoint-N` subfolders belong to other checkpoints.
    let is_current_optimizer = |name: &&String| is_optimizer_state(name) && !name.starts_with("checkpoint-");
    let Some(optimizer) = report.left_out.iter().find(is_current_optimizer) else { return };
    let schedule = match side_files.names(|name| name.starts_with("scheduler") && is_training_state(name)).first() {
        Some(name) => format!(
            "; {name} is copied, but transformers' Trainer reads it only together with the optimizer state, so load \
             it yourself to continue at the same learning rate"
        ),
        None => String::new(),
    };
    report.warnings.push(format!(
        "{optimizer} is left out, so the optimizer state starts from scratch if you resume training{schedule}"
    ));
}

/// How likely it is that a tensor outside the model has a resized axis.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// The tensor has a dimension whose size matches the axis, but also matches other dimensions of the model.
    SharedSize,
    /// The size matches only this axis, or the axis counts layers and the tensor is in a layer.
    Likely,
}

/// The dimension sizes by which an axis can be recognized in tensors that no map describes.
struct AxisEvidence<'a> {
    axis: &'a str,
    is_stack: bool,
    /// The sizes of the dimensions that have the axis, and of those that do not.
    sizes: HashSet<usize>,
    other_sizes: HashSet<usize>,
}

impl<'a> AxisEvidence<'a> {
    fn of(model: &Model, axis: &'a str) -> Self {
        let mut footprint =
            Self { axis, is_stack: model.is_stack(axis), sizes: HashSet::new(), other_sizes: HashSet::new() };
        for tensor in &model.tensors {
            for (factors, &size) in tensor.dims().iter().zip(&tensor.stored.entry.shape) {
                let has_axis = factors.iter().flat_map(SizedFactor::axes).any(|named| named.name() == axis);
                if has_axis { &mut footprint.sizes } else { &mut footprint.other_sizes }.insert(size);
            }
        }
        footprint
    }

    fn in_tensor(&self, entry: &TensorHeader) -> Option<Evidence> {
        if self.is_stack && is_in_layer(&entry.name) {
            return Some(Evidence::Likely);
        }
        let sizes = entry.shape.iter().filter(|size| self.sizes.contains(size));
        sizes.map(|size| if self.other_sizes.contains(size) { Evidence::SharedSize } else { Evidence::Likely }).max()
    }
}
