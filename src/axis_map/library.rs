//! Finds axis maps by name: the built-in ones, and those in the folder that `AXTREE_MAPS` points to.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::error::{Error, Result, err};
use crate::store::json::read_text;
use crate::store::text::{quoted, some};
use crate::store::weights::{names_in, stays_inside};

/// The name and text of each file in `shipped/`. A map is only parsed when it is needed.
const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// The model types that had a map in the first release.
///
/// Programs written for that release rely on how the other types work without a map: their vocabulary is recognized by
/// its size, and their tensors load by the order of their dimensions. So for those, a map that does not fit is dropped
/// instead of causing an error.
pub(super) const FIRST_RELEASE: [&str; 12] = [
    "bert",
    "distilbert",
    "gemma",
    "gemma2",
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "roberta",
    "t5",
    "xlm-roberta",
];

fn user_folder() -> Option<PathBuf> {
    std::env::var_os("AXTREE_MAPS").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

pub(super) fn built_in(name: &str) -> Option<Cow<'static, str>> {
    SHIPPED.iter().find(|(shipped, _)| *shipped == name).map(|(_, text)| Cow::Borrowed(*text))
}

/// The text of the map called `name`. A user's map takes precedence over a built-in one.
pub(super) fn text(name: &str) -> Result<Option<Cow<'static, str>>> {
    let Some(folder) = user_folder() else { return Ok(built_in(name)) };
    folder.read_dir().map_err(|cause| Error::io("read", &folder, cause).context("AXTREE_MAPS"))?;
    // The name may come from an untrusted config, so it must not lead outside the folder.
    let file = Some(folder.join(format!("{name}.toml"))).filter(|file| stays_inside(name) && file.is_file());
    Ok(file.map(|file| read_text(&file)).transpose()?.map(Cow::Owned).or_else(|| built_in(name)))
}

/// The sorted names of all maps, except the fragments that exist only to be extended.
pub(super) fn model_types() -> Result<Vec<String>> {
    let files = user_folder().map(|folder| names_in(&folder)).transpose()?.unwrap_or_default().0;
    let names = files.iter().filter_map(|file| file.strip_suffix(".toml")).chain(SHIPPED.iter().map(|(name, _)| *name));
    let names: BTreeSet<&str> = names.filter(|name| !name.starts_with(['_', '.'])).collect();
    Ok(names.into_iter().map(String::from).collect())
}

/// The error for an unknown map name. It suggests similar names.
pub(super) fn unknown(name: &str) -> Error {
    let (known, wanted) = (model_types().unwrap_or_default(), name.to_lowercase());
    let shared = |other: &String| other.bytes().zip(wanted.bytes()).take_while(|(a, b)| a == b).count();
    let most = known.iter().map(shared).max().unwrap_or(0).max(2);
    let hint = match some(known.iter().filter(|other| shared(other) == most).cloned()) {
        similar if similar.is_empty() => format!("there are maps for {} model types", known.len()),
        similar => format!("the most similar names are {similar}"),
    };
    err!(Checkpoint, "no axis map is built in for {}; {hint}", quoted(name))
}
