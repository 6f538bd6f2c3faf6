//! Listing a model folder, and what a file's name says about it.

use std::collections::HashSet;
use std::path::Path;

use crate::error::{Error, Result};
use crate::store::stamp::Watched;
use crate::store::weights::{Weights, is_head, is_shard, is_training_state, names_in, weight_format};

const EXPORT_FOLDERS: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

/// The paths of the files in and below `folder`, through links; and of what is passed over: hidden
/// folders such as `.git`, [litter](is_litter), links that lead nowhere or in a circle, devices, and names that
/// are not UTF-8.
pub(crate) fn files_under(folder: &Path) -> Result<(Vec<String>, Vec<String>)> {
    let (mut files, mut skipped, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut pending = vec![String::new()];
    let root = folder.canonicalize().map_err(|cause| Error::io("read", folder, cause))?;
    while let Some(above) = pending.pop() {
        let (names, undecodable) = names_in(&folder.join(&above))?;
        skipped.extend(undecodable.iter().map(|own| format!("{above}{own}")));
        for own in names {
            let name = format!("{above}{own}");
            match folder.join(&name).canonicalize() {
                _ if is_litter(&name) => skipped.push(name),
                Ok(real) if real.is_file() => files.push(name),
                Ok(real)
                    if real.is_dir()
                        && !own.starts_with('.')
                        && !root.starts_with(&real)
                        && seen.insert(real.clone()) =>
                {
                    pending.push(name + "/");
                }
                _ => skipped.push(name),
            }
        }
    }
    Ok((files, skipped))
}

/// Whether macOS or Windows has left this in the folder, as copying and unpacking do.
pub(crate) fn is_litter(path: &str) -> bool {
    path.split('/').any(|name| {
        let is_known = [".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"].contains(&name);
        is_known || name.starts_with("._") || name.ends_with(":Zone.Identifier")
    })
}

/// A file beside the weights that is to be copied. One that is no part of the model, such as a log, may grow.
pub(crate) fn watch(weights: &Weights, name: &str) -> Result<Watched> {
    Ok(Watched { may_grow: !is_side_file(name), ..weights.watch(name)? })
}

/// Whether a path lies in one of sentence-transformers' numbered modules, which are parts of the model.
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

/// Whether a path is that of a safetensors file that, by its name, adds to the model and is no form of it: a
/// value head, a projector, an adapter.
pub(crate) fn is_extra_weights(path: &str) -> bool {
    const WHOLE_MODELS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", "consolidated"];
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_model = name.split(['.', '-']).next().is_some_and(|stem| WHOLE_MODELS.contains(&stem)) || is_shard(name);
    name.ends_with(".safetensors") && !is_model && !is_optimizer_state(path) && !is_in_module(path)
}

/// Whether a path holds an optimizer's state, as transformers, Accelerate, FSDP or DeepSpeed names it.
pub(crate) fn is_optimizer_state(path: &str) -> bool {
    weight_format(path).is_some() && (path.contains("optimizer") || path.contains("optim_states"))
}

/// Whether a model needs this file beside its weights. Pictures, logs and exports it does not.
pub(crate) fn is_side_file(name: &str) -> bool {
    const NEEDED: [&str; 11] =
        ["json", "txt", "model", "jinja", "tiktoken", "spm", "codes", "py", "md", "safetensors", "bin"];
    let is_needed = name.rsplit_once('.').is_some_and(|(_, extension)| NEEDED.contains(&extension));
    let is_licence = ["LICENSE", "NOTICE"].iter().any(|start| name.starts_with(start));
    // Any other extra weights may be as large as the model, and are not worth fetching.
    let is_bulk = is_other_weights(name) || (is_extra_weights(name) && !is_head(name));
    (is_needed || is_licence) && !is_bulk && !name.starts_with('.') && !is_litter(name) && !is_training_state(name)
}
