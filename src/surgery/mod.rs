//! Resizing a checkpoint from file to file.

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

/// Writes a copy of the checkpoint at `source` with other sizes to `output`.
///
/// `source` is a file of weights, or the folder of a model or of a LoRA adapter, and `output` becomes
/// the same kind of thing. PyTorch's pickles are read too, and written as safetensors.
/// Tensors are streamed, so memory does not grow with the checkpoint. Everything that states a
/// size follows, and all else keeps its bytes. The output appears whole or not at all.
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

/// As [`resize`], for an open checkpoint. With `edits` to make, `request` need name no axis.
pub(crate) fn rewrite(model: &Model, output: &Path, request: &Resize, edits: Edits) -> Result<ResizeReport> {
    let mut report = ResizeReport::default();
    // A tree may have an empty leaf on purpose.
    if !matches!(model.naming, Naming::Saved(_)) {
        check_not_emptied(&model.weights)?;
    }
    let mut sides = sides::SideFiles::list(model, &mut report)?;
    let target = guard::check_output(model, &sides, output, request.force)?;
    let mut plans = axes::plan(model, request, &sides.tensors()?, &edits, &mut report)?;
    sides.replace(edits.files)?;
    if !edits.tokens.follows_ids {
        vocabulary::check_cut(model, &plans, &sides, request.cut_tokens, &mut report)?;
    }
    config::update(model, request, &mut plans, &mut sides, &mut report)?;
    vocabulary::follow(model, &plans, edits.tokens, &mut sides, &mut report)?;
    let jobs = tensors::jobs(model, &plans, request, &edits.rows, &mut report)?;
    stated::follow(&plans, &mut sides, &mut report)?;
    positions::report_growth(model, &plans, request, &mut report);
    extras::leave_out_stale(model, &plans, &mut sides, &mut report)?;
    let layout = write::OutputFiles::new(model, jobs, sides)?;
    report.bytes = layout.bytes();
    match request.dry_run {
        true => crate::store::output::check_room(&target.path, layout.room())?,
        false => layout.write(&target, request)?,
    }
    Ok(report)
}
