//! Updates the other places that record the image size or the number of patches.

use serde_json::Value;

use crate::axis_map::model::Model;
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::json::{JsonFile, whole};
use crate::store::text::quoted;
use crate::surgery::amendments::Amendments;

/// The files that configure an image processor, each with the key of the object that holds its settings.
const PROCESSORS: [(&str, &str); 2] = [("preprocessor_config.json", ""), ("processor_config.json", "image_processor")];
/// Keys that count an image's patches, with or without its class token.
const COUNTS: [&str; 4] = ["image_seq_length", "num_image_tokens", "num_positions", "num_patches"];

/// The side length of an image: before and after in patches, and after in pixels.
#[derive(Clone, Copy)]
pub(super) struct ImageSizes {
    pub old_grid: usize,
    pub new_grid: usize,
    pub pixels: usize,
}

/// Updates the patch counts in the config, and the sizes of the image processor.
pub(super) fn update(model: &Model, sizes: ImageSizes, amendments: &mut Amendments) -> Result<()> {
    let outer_type = model.settings.model_type(&ConfigScope::default()).unwrap_or_default();
    ensure!(
        model.settings.stated("image_grid_pinpoints").is_none(),
        InvalidArgument,
        "cannot resize `image`: the model cuts images into tiles of the old size, as listed in `image_grid_pinpoints`"
    );
    // Gemma 3 pools the patches to a fixed number of tokens.
    let is_pooled = outer_type == "gemma3";
    if is_pooled {
        let side = model.settings.size("mm_tokens_per_image").unwrap_or(256).isqrt().max(1);
        ensure!(
            sizes.new_grid.is_multiple_of(side),
            InvalidArgument,
            "cannot resize `image`: {} pools the patches to {side} by {side} tokens, so each side needs a multiple of \
             {side} patches, but it would have {}",
            quoted(outer_type),
            sizes.new_grid
        );
    } else {
        update_patch_counts(CONFIG, &model.settings, sizes, amendments);
    }
    if outer_type == "llava" && model.settings.get(COUNTS[0]).is_none() {
        let has_class_token = model.settings.get("vision_feature_select_strategy") == Some(&"full".into());
        amendments.set(CONFIG, COUNTS[0], sizes.new_grid.pow(2) + usize::from(has_class_token));
    }
    let mut has_processor_size = false;
    for (name, scope) in PROCESSORS {
        let path = model.folder().join(name);
        if !path.exists() {
            continue;
        }
        let config = ModelConfig::of(&JsonFile::read(&path)?);
        has_processor_size |=
            update_processor(name, &config, &ConfigScope::default().inner(scope), sizes.pixels, amendments);
        if !is_pooled {
            update_patch_counts(name, &config, sizes, amendments);
        }
    }
    if !has_processor_size {
        let note = format!(
            "found no image processor config with a size to update; resize input images to {0} by {0} pixels yourself",
            sizes.pixels
        );
        amendments.report.notes.push(note);
    }
    Ok(())
}

/// Updates each of the [`COUNTS`] that equals the old number of patches, or that number plus a class token.
fn update_patch_counts(file: &str, config: &ModelConfig, sizes: ImageSizes, amendments: &mut Amendments) {
    for (key, value) in config.values().into_iter().filter(|(key, _)| COUNTS.contains(&ConfigScope::of(key).1)) {
        let extra = whole(value).and_then(|count| count.checked_sub(sizes.old_grid.pow(2)));
        if let Some(extra) = extra.filter(|&extra| extra <= 1) {
            amendments.set(file, &key, sizes.new_grid.pow(2) + extra);
        }
    }
}

/// Makes an image processor output images of `pixels`, cropping the same fraction as before. Returns false if its
/// config has no size.
fn update_processor(
    file: &str,
    config: &ModelConfig,
    scope: &ConfigScope,
    pixels: usize,
    amendments: &mut Amendments,
) -> bool {
    // A size is a number, or an object with keys such as `height` and `shortest_edge`.
    let lengths = |name: &str| -> Vec<(String, usize)> {
        let (whole_key, table) = (scope.key(name), scope.inner(name));
        let inside = config.values().into_iter().filter(|(key, _)| *key == whole_key || table.strip(key).is_some());
        inside.filter_map(|(key, value)| Some((key, whole(value).filter(|&length| length > 0)?))).collect()
    };
    let (resized, cropped) = (lengths("size"), lengths("crop_size"));
    let crops = !cropped.is_empty() && config.get(&scope.key("do_center_crop")) != Some(&Value::Bool(false));
    let last_step = if crops { &cropped } else { &resized };
    let Some(old_pixels) = last_step.iter().map(|(_, length)| *length).min() else { return false };
    for (key, length) in resized.iter().chain(&cropped) {
        let is_final = last_step.iter().any(|(final_key, _)| final_key == key) && !key.ends_with("longest_edge");
        let scaled = (*length as f64 * pixels as f64 / old_pixels as f64).round() as usize;
        amendments.set(file, key, if is_final { pixels } else { scaled });
    }
    true
}
