//! The axis `image`: the side length, in pixels, of a vision transformer's input images.
//!
//! No tensor has a dimension of that size. The position embedding has a row for each patch of a square grid, so it is
//! resampled in two dimensions, as transformers does when it is called with `interpolate_pos_encoding=True`.

mod grid;
mod stated;

use serde_json::Value;

use super::amendments::Amendments;
use super::impact::{Certainty, Impact, Severity};
use super::report::AxisChange;
use super::request::{Change, Resize};
use crate::axis_map::AxisMap;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure, list};
use crate::folder::CONFIG;
use crate::folder::config::ConfigScope;
use crate::store::blocks::{computed, rows_per_block};
use crate::store::header::{StoredTensor, StoredType, TensorHeader};
use crate::store::native::TreeMetadata;
use crate::store::text::quoted;

const IMAGE: &str = "image";
/// The most patches along one side of an image.
const MAX_GRID: usize = 1024;
/// The most elements in a position embedding that is resampled, since it is held in memory all at once.
const MAX_TABLE: usize = 1 << 24;

/// The vision towers that transformers resamples this way, each with the number of class-token rows before the grid.
const TOWERS: [(&str, usize); 4] = [("vit", 1), ("dinov2", 1), ("clip_vision_model", 1), ("siglip_vision_model", 0)];
/// Models that contain a vision tower, and in which we know everything else that depends on the image size. Each comes
/// with the tower type that it uses if its config names none.
const WRAPPERS: [(&str, &str); 6] = [
    ("clip", "clip_vision_model"),
    ("siglip", "siglip_vision_model"),
    ("llava", "clip_vision_model"),
    ("gemma3", "siglip_vision_model"),
    ("paligemma", "siglip_vision_model"),
    ("vision-encoder-decoder", ""),
];
/// Name suffixes of the patch embedding, and of the position embedding in the same module.
const NAMES: [(&str, &str); 2] = [
    ("patch_embeddings.projection.weight", "position_embeddings"),
    ("patch_embedding.weight", "position_embedding.weight"),
];

/// The parts of a vision tower that depend on the image size.
struct Tower {
    /// The config object that describes the tower.
    scope: ConfigScope,
    /// The position embedding.
    table: StoredTensor,
    position_ids: Option<StoredTensor>,
    class_rows: usize,
    /// The side of a patch, in pixels.
    patch: usize,
    /// The side of the image, in patches.
    grid: usize,
}

/// Removes any change of `image` from `request`, and applies it to the model's vision tower.
pub(super) fn amend(model: &mut Model, request: &mut Resize, amendments: &mut Amendments) -> Result<()> {
    let names = [IMAGE, "vision.image"];
    let is_asked = request.changes.iter().any(|(axis, _)| names.contains(&axis.as_str()));
    let Some(config) = model.config.as_ref().filter(|_| is_asked) else { return Ok(()) };
    // A saved tree or a user's map may have an ordinary axis of that name, which is resized like any other.
    let map =
        request.map.clone().or_else(|| AxisMap::builtin(model.settings.model_type(&ConfigScope::default())?).ok());
    let is_mapped = map.is_some_and(|map| names.iter().any(|name| map.has_axis(name, &model.settings)));
    if is_mapped || TreeMetadata::of(&model.weights)?.is_some() {
        return Ok(());
    }
    ensure!(
        model.weights.is_folder,
        InvalidArgument,
        "resizing `{IMAGE}` also updates {CONFIG}; pass the model's folder instead of its weights file"
    );
    amendments.keep(CONFIG, config.text());
    let tower = Tower::find(model)?;
    let key = tower.scope.key("image_size");
    let old = model.settings.size(&key).unwrap_or(tower.grid * tower.patch);
    ensure!(
        old / tower.patch == tower.grid,
        Checkpoint,
        "{} in {CONFIG} is {old}, which does not match {}: that has {} patches of {} pixels along each side",
        quoted(&key),
        quoted(&tower.table.entry.name),
        tower.grid,
        tower.patch
    );
    let new = Change::size_after(&request.take_changes(&names), IMAGE, old)?;
    let (patch, new_grid) = (tower.patch, new / tower.patch);
    ensure!(
        (1..=MAX_GRID).contains(&new_grid),
        InvalidArgument,
        "`{IMAGE}` is a side length in pixels, and must fit from 1 to {MAX_GRID} patches of {patch} pixels, but {new} \
         was requested"
    );
    amendments.report.axes.push(AxisChange { name: IMAGE.into(), old, new, changed: new != old });

    let size = match model.settings.get(&key) {
        Some(Value::Array(sides)) => vec![new; sides.len()].into(),
        _ => Value::from(new),
    };
    // Older CLIP configs also have `vision_config_dict`, and transformers then reads the size from there.
    let copy = model.settings.stated("vision_config_dict").map(|_| "vision_config_dict.image_size");
    [key.as_str()].into_iter().chain(copy).for_each(|key| amendments.set(CONFIG, key, size.clone()));
    stated::update(model, stated::ImageSizes { old_grid: tower.grid, new_grid, pixels: new }, amendments)?;
    if new % patch != 0 {
        let note = format!(
            "{new} is not a multiple of the patch size, {patch}, so the model ignores the last {} pixels of each side",
            new % patch
        );
        amendments.report.notes.push(note);
    }
    if new_grid != tower.grid {
        tower.resample(model, new_grid, amendments)?;
    }
    Ok(())
}

impl Tower {
    /// Finds the model's one vision tower, from its config and its tensor names.
    fn find(model: &Model) -> Result<Self> {
        let outer_type = model.settings.model_type(&ConfigScope::default()).unwrap_or_default();
        let mut inner = ["vision_config", "encoder"].into_iter().map(|name| ConfigScope::default().inner(name));
        let scope = inner.find(|scope| model.settings.object(scope).is_some()).unwrap_or_default();
        let default_tower = WRAPPERS.iter().find(|(name, _)| *name == outer_type).map(|&(_, tower)| tower);
        let tower_type = model.settings.model_type(&scope).or(default_tower).unwrap_or_default();
        let Some(&(_, class_rows)) = TOWERS.iter().find(|(name, _)| *name == tower_type) else {
            bail!(
                Axis,
                "no axis `{IMAGE}` in a model of type {}; it is supported for {}, alone or inside a larger model",
                quoted(if tower_type.is_empty() { outer_type } else { tower_type }),
                list(TOWERS.map(|(name, _)| quoted(name)))
            );
        };
        let mut candidates = model.weights.tensors().flat_map(|patches| {
            NAMES.iter().filter_map(move |(ending, table)| {
                let module = patches.entry.name.strip_suffix(ending)?;
                let beside = |name: &str| model.weights.get(&format!("{module}{name}")).cloned();
                Some((&patches.entry, beside(table)?, beside("position_ids")))
            })
        });
        let (Some((patches, table, position_ids)), None) = (candidates.next(), candidates.next()) else {
            bail!(
                Checkpoint,
                "cannot resize `{IMAGE}`: expected exactly one position embedding next to a patch embedding, but \
                 found none or several"
            );
        };
        let sizes = match (&patches.shape[..], &table.entry.shape[..]) {
            (&[_, _, patch, same], &[rows, width] | &[1, rows, width]) if patch == same && patch.min(width) > 0 => rows
                .checked_sub(class_rows)
                .filter(|count| *count > 0 && count.isqrt().pow(2) == *count)
                .zip(Some(patch)),
            _ => None,
        };
        let Some((count, patch)) = sizes.filter(|_| table.entry.shape.iter().product::<usize>() <= MAX_TABLE) else {
            bail!(
                Checkpoint,
                "cannot resize `{IMAGE}`: expected square patches and a square grid of position embeddings with at \
                 most {MAX_TABLE} values, but {} has shape {:?} and {} has shape {:?}",
                quoted(&patches.name),
                patches.shape,
                quoted(&table.entry.name),
                table.entry.shape
            );
        };
        Ok(Self { scope, table, position_ids, class_rows, patch, grid: count.isqrt() })
    }

    /// Replaces the position embedding and `position_ids`, and adds the warnings.
    fn resample(&self, model: &mut Model, new_grid: usize, amendments: &mut Amendments) -> Result<()> {
        let table = grid::resampled(&self.table, self.class_rows, self.grid, new_grid)?;
        amendments.set_tensor(&mut model.weights, table);
        if let Some(ids) = &self.position_ids {
            let shape = vec![1, self.class_rows + new_grid * new_grid];
            let entry = TensorHeader { name: ids.entry.name.clone(), dtype: StoredType::I64, shape };
            let count = |ids: std::ops::Range<usize>| Ok(ids.flat_map(|id| (id as i64).to_le_bytes()).collect());
            amendments.set_tensor(&mut model.weights, computed(&ids.data, entry, [1, rows_per_block(1)], count)?);
        }
        let is_near = new_grid.max(self.grid) <= 2 * new_grid.min(self.grid);
        amendments.report.warn(Impact::new(
            if is_near { Severity::Small } else { Severity::Large },
            Certainty::Typical,
            format!(
                "resizing `{IMAGE}` changes the model's outputs: they now match what transformers computes at this \
                 size with `interpolate_pos_encoding=True`; fine-tuning at this size improves them"
            ),
        ));
        let outer_type = model.settings.model_type(&ConfigScope::default()).unwrap_or_default();
        if self.scope != ConfigScope::default() && WRAPPERS.iter().all(|(name, _)| *name != outer_type) {
            amendments.report.warnings.push(format!(
                "the vision tower now outputs {} patches instead of {}; check that the rest of this {} model can \
                 handle that",
                new_grid.pow(2),
                self.grid.pow(2),
                quoted(outer_type)
            ));
        }
        Ok(())
    }
}
