//! Fetching models from the Hugging Face hub by their id.
//!
//! Files go into the cache of Python's `huggingface_hub`, after their size and hash have been checked. `HF_TOKEN`,
//! `HF_HOME`, `HF_HUB_OFFLINE` and the other variables have the same meaning as in Python. If the hub is unavailable
//! and the whole model is cached, the cached model is used. That fallback, and any wait for the hub, is reported on
//! standard error.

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
use cache::ModelCache;
use client::RetryPolicy;
use failure::RequestFailure;
use id::ModelId;
use notice::notify;
pub use options::FetchOptions;
use remote::RemoteModel;
use selection::FileSelection;

/// The local path of a model. This is `source` itself if that path exists. Otherwise `source` is taken as a hub id,
/// `owner/name` or `owner/name@revision`, and the result is the model's folder in the cache, downloaded if necessary.
///
/// It fetches the config, the tokenizer and other side files, and the safetensors weights or, if there are none,
/// `pytorch_model.bin`. The folder belongs to a shared cache, so do not write to it.
///
/// ```no_run
/// let folder = axtree::hub::fetch("distilbert/distilgpt2")?;
/// assert!(folder.join("config.json").exists());
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - `source` is neither an existing path nor a valid id.
/// - The model or revision does not exist, has no supported weights, or needs a token that is not set.
/// - The hub is unavailable or `HF_HUB_OFFLINE` is set, and the cache lacks some of the model's files.
/// - A download has the wrong size or hash twice, or the cache cannot be written.
/// - An `HF_*` or proxy variable has an invalid value.
pub fn fetch(source: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_with(source, &FetchOptions::new())
}

/// Like [`fetch`], with options. See the example of [`FetchOptions`].
pub fn fetch_with(source: impl AsRef<Path>, options: &FetchOptions) -> Result<PathBuf> {
    let selection = if options.without_weights { FileSelection::SideFiles } else { FileSelection::Model };
    with_model(source.as_ref(), selection, |path| Ok(path.into()), |remote| remote.download(selection, options))
}

/// Like [`checkpoint::inspect`], for a path or a hub id. For safetensors weights that are not cached, it downloads only
/// the headers.
///
/// ```no_run
/// let summary = axtree::hub::inspect("distilbert/distilgpt2", None)?;
/// assert!(summary.to_string().contains("50257"));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// It fails in the same ways as [`fetch`] and [`checkpoint::inspect`].
pub fn inspect(source: impl AsRef<Path>, map: Option<&AxisMap>) -> Result<Summary> {
    let inspect = |path: &Path| checkpoint::inspect(path, map);
    with_model(source.as_ref(), FileSelection::Weights, inspect, |remote| {
        remote.with_header_only_copy(FileSelection::Weights, inspect)
    })
}

/// Finds the model that `source` names. It calls `on_local` with the path if that exists, or with the cached snapshot
/// if the hub is unavailable. Otherwise it calls `on_remote`.
fn with_model<T>(
    source: &Path,
    selection: FileSelection,
    on_local: impl FnOnce(&Path) -> Result<T>,
    on_remote: impl FnOnce(&mut RemoteModel) -> Result<T, RequestFailure>,
) -> Result<T> {
    if source.symlink_metadata().is_ok() {
        return on_local(source);
    }
    let Some(id) = source.to_str().and_then(ModelId::parse) else {
        let is_url = source.starts_with("https:") || source.starts_with("http:");
        let advice =
            if is_url { "; for a model on the hub, give its id, such as `owner/name`, instead of its URL" } else { "" };
        bail!(Io, "there is no file or folder {}{advice}", shown(source))
    };
    let (name, cache) = (id.repository, ModelCache::of(id)?);
    let cached = || cache.complete_snapshot(id.revision, selection);
    if let Some(variable) = settings::offline_variable() {
        let advice = "unset it to download the model";
        let offline_error =
            |miss| err!(Io, "{} is not a file or folder, {miss}, and {variable} is set; {advice}", shown(source));
        return on_local(&cached().map_err(offline_error)?);
    }
    let retry_policy = if cached().is_ok() { RetryPolicy::Never } else { RetryPolicy::IfReachable };
    match RemoteModel::connect(id, &cache, retry_policy).and_then(|mut remote| on_remote(&mut remote)) {
        Ok(value) => Ok(value),
        Err(failure) => match cached() {
            Ok(snapshot) if failure.allows_cache_fallback() => {
                notify(format_args!("using the cached copy of {name}, because {failure}"));
                on_local(&snapshot)
            }
            _ => Err(failure.into_user_error(id)),
        },
    }
}
