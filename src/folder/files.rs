//! Listing a model folder, and classifying its files by name.

use std::collections::HashSet;
use std::path::Path;

use crate::error::{Error, Result};
use crate::store::stamp::Watched;
use crate::store::weights::{Weights, is_head, is_shard, is_training_state, names_in, weight_format};

const EXPORT_FOLDERS: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

/// Lists the files under `folder` recursively, following links. The second list is what was skipped: hidden folders
/// such as `.git`, [operating system litter](is_litter), broken or circular links, devices, and names that are not
/// valid UTF-8.
pub(crate) fn files_under(folder: &Path) -> Result<(Vec<String>, Vec<String>)> {
    let (mut files, mut skipped, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut pending = vec![String::new()];
    let root = folder.canonicalize().map_err(|cause| Error::io("read", folder, cause))?;
    while let Some(subfolder) = pending.pop() {
        let (names, undecodable) = names_in(&folder.join(&subfolder))?;
        skipped.extend(undecodable.iter().map(|file_name| format!("{subfolder}{file_name}")));
        for file_name in names {
            let name = format!("{subfolder}{file_name}");
            match folder.join(&name).canonicalize() {
                _ if is_litter(&name) => skipped.push(name),
                Ok(resolved) if resolved.is_file() => files.push(name),
                Ok(resolved)
                    if resolved.is_dir()
                        && !file_name.starts_with('.')
                        && !root.starts_with(&resolved)
                        && seen.insert(resolved.clone()) =>
                {
                    pending.push(name + "/");
                }
                _ => skipped.push(name),
            }
        }
    }
    Ok((files, skipped))
}

/// Whether this is a file that macOS or Windows leaves behind when a folder is copied or unpacked.
pub(crate) fn is_litter(path: &str) -> bool {
    path.split('/').any(|name| {
        let is_known = [".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"].contains(&name);
        is_known || name.starts_with("._") || name.ends_with(":Zone.Identifier")
    })
}

/// Watches a file beside the weights that will be copied. A file that is not part of the model, such as a log, may
/// grow.
pub(crate) fn watch(weights: &Weights, name: &str) -> Result<Watched> {
    Ok(Watched { may_grow: !is_side_file(name), ..weights.watch(name)? })
}

/// Whether a path is inside a numbered module of sentence-transformers, such as `2_Dense`, which is part of the model.
pub(crate) fn is_in_module(name: &str) -> bool {
    let number = name.split_once('/').and_then(|(folder, _)| folder.split_once('_'));
    number.is_some_and(|(number, _)| number.parse::<u32>().is_ok())
}

/// Whether a path in a model's folder holds weights that would go stale if the model changed, or
/// belongs to an export of them.
pub(crate) fn is_other_weights(name: &str) -> bool {
    let folder = name.split_once('/').map_or("", |(folder, _)| folder);
    EXPORT_FOLDERS.contains(&folder)
        || (weight_format(name).is_some() && !is_in_module(name) && !is_extra_weights(name))
}

/// Whether the name of a safetensors file suggests an addition to the model, such as a value head, a projector or an
/// adapter, and not another copy of the model.
pub(crate) fn is_extra_weights(path: &str) -> bool {
    const WHOLE_MODELS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", "consolidated"];
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_model = name.split(['.', '-']).next().is_some_and(|stem| WHOLE_MODELS.contains(&stem)) || is_shard(name);
    name.ends_with(".safetensors") && !is_model && !is_optimizer_state(path) && !is_in_module(path)
}

/// Whether a path holds optimizer state, going by the names that transformers, Accelerate, FSDP and DeepSpeed use.
pub(crate) fn is_optimizer_state(path: &str) -> bool {
    weight_format(path).is_some() && (path.contains("optimizer") || path.contains("optim_states"))
}

/// Whether a model needs this file beside its weights. Images, logs and exports are not needed.
pub(crate) fn is_side_file(name: &str) -> bool {
    const NEEDED: [&str; 11] =
        ["json", "txt", "model", "jinja", "tiktoken", "spm", "codes", "py", "md", "safetensors", "bin"];
    let is_needed = name.rsplit_once('.').is_some_and(|(_, extension)| NEEDED.contains(&extension));
    let is_licence = ["LICENSE", "NOTICE"].iter().any(|start| name.starts_with(start));
    // Any other extra weights may be as large as the model, and are not worth fetching.
    let is_bulk = is_other_weights(name) || (is_extra_weights(name) && !is_head(name));
    (is_needed || is_licence) && !is_bulk && !name.starts_with('.') && !is_litter(name) && !is_training_state(name)
}
