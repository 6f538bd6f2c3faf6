//! Resizes a checkpoint from file to file.
//!
//! [`rewrite`] is the pipeline. It plans each axis (`axes`), updates the config and the other side files (`config`,
//! `stated`), plans each output tensor (`tensors`), and streams everything to disk (`write`).

mod adapters;
mod amendments;
mod axes;
mod config;
mod dimensions;
mod edits;
mod effect;
mod estimate;
mod extras;
mod followers;
mod groups;
mod guard;
mod image;
mod impact;
mod labels;
mod magnitude;
mod merge;
mod meter;
mod plan;
mod positions;
mod pruning;
mod report;
mod request;
mod sides;
mod sinusoid;
mod sizing;
mod stated;
mod step;
mod tensors;
mod vocabulary;
mod width;
mod write;

use std::path::Path;

pub(crate) use edits::Edits;
#[cfg(feature = "tokens")]
pub(crate) use edits::MeanRows;
pub use impact::{Certainty, Impact, Severity};
pub use merge::{MergeOptions, merge_adapter};
pub use report::{AxisChange, ResizeReport, SettingChange};
pub use request::{Change, FillRule, Ranking, Resize, Rope};

use crate::axis_map::Role;
use crate::axis_map::model::{Model, Naming};
use crate::error::Result;
use crate::folder::packing::check_not_emptied;

/// Writes a resized copy of the checkpoint at `source` to `output`.
///
/// `source` is a weights file, a model folder or a LoRA adapter's folder. `output` is a file if `source` is a file, and
/// otherwise a folder. PyTorch pickles are read too, and are written as safetensors.
///
/// Tensors are streamed, so memory use does not grow with the checkpoint. Config fields and other files that record a
/// size are updated, and everything else is copied byte for byte. The output is written atomically: after an error,
/// nothing is left behind. [`Resize`] has a longer example.
///
/// ```
/// use axtree::checkpoint::{Change, Resize};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (small, large) = (folder.path().join("small"), folder.path().join("large"));
/// let table = NamedArray::from_slice(&[1.0f32, 3.0], [("vocab", 2)])?;
/// checkpoint::save(&table, &small)?;
/// checkpoint::resize(&small, &large, &Resize::new().axis("vocab", Change::Grow(1)))?;
/// assert_eq!(checkpoint::load(&table, &large)?.to_vec::<f32>()?, [1.0, 3.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// - [`Axis`](crate::ErrorKind::Axis) if the checkpoint has no axis with a requested name.
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the changes contradict each other, are out of range, or
///   give a model that the config cannot describe; if they cut tokens that are in use, without [`Resize::cut_tokens`];
///   if `output` overlaps `source`; or if `output` exists, without [`Resize::force`].
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the source is damaged or disagrees with its config, if no axis map
///   describes it, or if a quantized or unknown tensor may have a resized axis.
/// - [`DType`](crate::ErrorKind::DType) if a fill needs floats and the tensor has another dtype.
/// - [`Io`](crate::ErrorKind::Io) if a file cannot be read or written.
pub fn resize(source: impl AsRef<Path>, output: impl AsRef<Path>, request: &Resize) -> Result<ResizeReport> {
    let (mut model, mut request) = (Model::unnamed(source.as_ref())?, request.clone());
    let mut amendments = amendments::Amendments::default();
    adapters::amend(&mut model, &mut request, &mut amendments)?;
    image::amend(&mut model, &mut request, &mut amendments)?;
    let mut model = Model::named(model, request.map.as_ref())?;
    let request = &labels::by_number(&model, &request)?;
    if request.top_k.is_none() && request.changes.iter().all(|(axis, _)| axis == model.map.main_axis(Role::Vocab)) {
        model = model.for_vocabulary_alone();
    }
    amendments.reported(|edits| rewrite(&model, output.as_ref(), request, edits))
}

/// As [`resize`], for a checkpoint that is already open. If there are `edits`, `request` does not need to name an axis.
pub(crate) fn rewrite(model: &Model, output: &Path, request: &Resize, edits: Edits) -> Result<ResizeReport> {
    let mut report = ResizeReport::default();
    // Empty tensors usually mean a broken save, but a saved tree may have an empty leaf on purpose.
    if !matches!(model.naming, Naming::Saved(_)) {
        check_not_emptied(&model.weights)?;
    }
    let mut side_files = sides::SideFiles::list(model, &mut report)?;
    let target = guard::check_output(model, &side_files, output, request.force)?;
    let mut plans = axes::plan(model, request, &side_files.tensors()?, &edits, &mut report)?;
    side_files.replace(edits.files)?;
    if !edits.tokens.follows_ids {
        vocabulary::check_cut(model, &plans, &side_files, request.cut_tokens, &mut report)?;
    }
    config::update(model, request, &mut plans, &mut side_files, &mut report)?;
    vocabulary::apply_edits(model, &plans, edits.tokens, &mut side_files, &mut report)?;
    let outputs = tensors::outputs(model, &plans, request, &edits.rows, &mut report)?;
    stated::update(&plans, &mut side_files, &mut report)?;
    positions::report_growth(model, &plans, request, &mut report);
    extras::leave_out_stale(model, &plans, &mut side_files, &mut report)?;
    let files = write::OutputFiles::new(model, outputs, side_files)?;
    report.bytes = files.bytes();
    match request.dry_run {
        true => crate::store::output::check_room(&target.path, files.room())?,
        false => files.write(&target, request)?,
    }
    Ok(report)
}
