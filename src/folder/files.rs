//! Which files of a model folder belong to the model.

use std::collections::HashSet;
use std::path::Path;

use crate::error::{Error, Result};
use crate::store::stamp::Watched;
use crate::store::weights::{Weights, names_in, weight_format};

const EXPORT_FOLDERS: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

/// The paths of the files in and below `folder`, through links; and of what is passed over: hidden
/// folders such as `.git`, links that lead nowhere or in a circle, and devices.
pub(crate) fn files_under(folder: &Path) -> Result<(Vec<String>, Vec<String>)> {
    let (mut files, mut skipped, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut pending = vec![String::new()];
    let root = folder.canonicalize().map_err(|cause| Error::io("read", folder, cause))?;
    while let Some(above) = pending.pop() {
        for own in names_in(&folder.join(&above))? {
            let name = format!("{above}{own}");
            match folder.join(&name).canonicalize() {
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
    EXPORT_FOLDERS.contains(&folder) || (weight_format(name).is_some() && !is_in_module(name))
}

/// Whether a model needs this file beside its weights. Pictures, logs and exports it does not.
pub(crate) fn is_side_file(name: &str) -> bool {
    const NEEDED: [&str; 11] =
        ["json", "txt", "model", "jinja", "tiktoken", "spm", "codes", "py", "md", "safetensors", "bin"];
    let is_needed = name.rsplit_once('.').is_some_and(|(_, extension)| NEEDED.contains(&extension));
    let is_licence = ["LICENSE", "NOTICE"].iter().any(|start| name.starts_with(start));
    (is_needed || is_licence) && !is_other_weights(name) && !name.starts_with('.') && name != "training_args.bin"
}
