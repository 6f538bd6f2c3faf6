//! The arguments that name a checkpoint and its axis map.

use std::path::{Path, PathBuf};

use axtree::Result;
use axtree::checkpoint::AxisMap;
use axtree::hub::{self, FetchOptions};

use crate::progress::ByteProgressBar;

/// The help for an argument that names a checkpoint.
pub const HELP: &str =
    "A safetensors or PyTorch file, a model folder, or a hub id such as owner/name or owner/name@revision";

/// The help for an argument that names a model with its config and tokenizer.
pub const FOLDER_HELP: &str = "A model folder, or a hub id such as owner/name or owner/name@revision";

/// The help for `--map`.
pub const MAP_HELP: &str = "Name the axes with this axis map: a TOML file, or the model type of a built-in map";

/// Returns the local path of `source`, after downloading it if it is a hub id.
pub fn fetch(source: &Path) -> Result<PathBuf> {
    hub::fetch_with(source, &options_with_progress())
}

/// Like [`fetch`], but first calls `dry_run` on a copy of the model that has only the weights' headers. The weights are
/// downloaded only if that succeeds, so a request that would be refused does not wait for a download.
pub fn fetch_after_dry_run<T>(
    source: &Path,
    dry_run: impl Fn(&Path) -> Result<T> + Send + Sync + 'static,
) -> Result<PathBuf> {
    hub::fetch_with(source, &options_with_progress().check_first(move |headers| dry_run(headers).map(drop)))
}

fn options_with_progress() -> FetchOptions {
    let bar = ByteProgressBar::new();
    FetchOptions::new().on_progress(move |file, done, total| bar.show(file, done, total))
}

/// Reads the axis map in the file `name`. If there is no such file and `name` looks like a model type, returns the
/// built-in map of that type.
pub fn read_map(name: &Path) -> Result<AxisMap> {
    match name.to_str() {
        Some(model_type) if !name.is_file() && !model_type.contains(['.', '/']) => AxisMap::builtin(model_type),
        _ => AxisMap::read(name),
    }
}
