//! Models by their Hugging Face id.
//!
//! Files go into the cache that Python's `huggingface_hub` uses, once their size and hash have been
//! checked. `HF_TOKEN`, `HF_HOME`, `HF_HUB_OFFLINE` and the other variables mean what they mean there.
//! If the hub cannot be used and the whole model is in the cache, the cached model is used. That, and
//! any wait for the hub, is noted on standard error.

mod cache;
mod client;
mod download;
mod failure;
mod id;
mod notice;
mod options;
mod remote;
mod selection;
mod settings;

use std::path::{Path, PathBuf};

use crate::checkpoint::{self, AxisMap, Summary};
use crate::error::{Result, bail, err};
use crate::store::text::shown;
use cache::Cache;
use client::Patience;
use failure::RequestFailure;
use id::ModelId;
use notice::notify;
pub use options::FetchOptions;
use remote::Remote;
use selection::FileSelection;

/// The local path of a model: `source` itself if it exists, and otherwise the folder of the hub id
/// `owner/name` or `owner/name@revision`, downloaded if need be.
///
/// The side files are fetched, with the safetensors weights or, if there are none, `pytorch_model.bin`.
/// The folder belongs to a shared cache: do not write to it.
///
/// ```no_run
/// let folder = axtree::hub::fetch("distilbert/distilgpt2")?;
/// assert!(folder.join("config.json").exists());
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn fetch(source: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_with(source, &FetchOptions::new())
}

/// As [`fetch`], with choices.
pub fn fetch_with(source: impl AsRef<Path>, options: &FetchOptions) -> Result<PathBuf> {
    let selection = if options.without_weights { FileSelection::SideFiles } else { FileSelection::Model };
    reach(source.as_ref(), selection, |path| Ok(path.into()), |remote| remote.download(selection, options))
}

/// As [`checkpoint::inspect`], for a path or a hub id. Of weights that are not in the cache, only the
/// headers are fetched.
pub fn inspect(source: impl AsRef<Path>, map: Option<&AxisMap>) -> Result<Summary> {
    let inspect = |path: &Path| checkpoint::inspect(path, map);
    reach(source.as_ref(), FileSelection::Weights, inspect, |remote| {
        remote.with_outline(FileSelection::Weights, inspect)
    })
}

/// Calls `local` with a path that exists or, where the hub cannot be used, with the cached model.
/// Otherwise calls `remote`.
fn reach<T>(
    source: &Path,
    selection: FileSelection,
    local: impl FnOnce(&Path) -> Result<T>,
    remote: impl FnOnce(&mut Remote) -> Result<T, RequestFailure>,
) -> Result<T> {
    if source.symlink_metadata().is_ok() {
        return local(source);
    }
    let Some(id) = source.to_str().and_then(ModelId::parse) else {
        bail!(Io, "there is no file or folder {}", shown(source))
    };
    let (name, cache) = (id.repository, Cache::of(id)?);
    let cached = || cache.complete_snapshot(id.revision, selection);
    if let Some(variable) = settings::offline_variable() {
        let refuse = |gap| err!(Io, "{} is not a file or folder, {gap}, and {variable} is set", shown(source));
        return local(&cached().map_err(refuse)?);
    }
    let patience = if cached().is_ok() { Patience::OneTry } else { Patience::RetryIfReached };
    match Remote::connect(id, &cache, patience).and_then(|mut connected| remote(&mut connected)) {
        Ok(value) => Ok(value),
        Err(failure) => match cached() {
            Ok(snapshot) if failure.allows_cached_model() => {
                notify(format_args!("using the cached copy of {name}, because {failure}"));
                local(&snapshot)
            }
            _ => Err(failure.explain(id)),
        },
    }
}
