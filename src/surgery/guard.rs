//! Making sure that an output destroys nothing.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::sides::SideFiles;
use crate::axis_map::model::Model;
use crate::error::{Error, Remedy, Result, bail, ensure, err};
use crate::folder::CONFIG;
use crate::folder::files::{files_under, is_in_module, is_litter};
use crate::store::replace::Inventory;
use crate::store::text::{quoted, shown};
use crate::store::weights::Weights;

/// What a model's folder holds beside its weights. A file of another name may be someone's work.
const USUAL_FILES: [&str; 22] = [
    ".gitattributes",
    "LICENSE",
    "README.md",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

/// Where the output goes, and what is there that makes way for it.
pub(super) struct Destination {
    pub path: PathBuf,
    pub earlier: Inventory,
}

/// What a path leads to, through any kind of link.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// `path` from the root, with no link or `..` before its last part. It need not exist.
fn resolved(path: &Path) -> Result<PathBuf> {
    let mut whole = PathBuf::new();
    for part in std::path::absolute(path).map_err(|cause| Error::io("write", path, cause))?.components() {
        whole = whole.canonicalize().unwrap_or(whole);
        if part == Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part);
        }
    }
    Ok(whole)
}

pub(super) fn check_output(model: &Model, sides: &SideFiles, output: &Path, force: bool) -> Result<Destination> {
    let (path, source, name) = (resolved(output)?, &model.weights.path, shown(output));
    let own = identity(&path);
    let shards = model.weights.shards.iter().filter(|_| model.weights.is_folder).map(|shard| source.join(&shard.name));
    for input in [source.clone()].into_iter().chain(shards).chain(sides.paths()).take_while(|_| own.is_some()) {
        // A link inside the output is a part of the source too, and so is what a link leads to.
        for way in [resolved(&input)?, input.canonicalize().unwrap_or(input)] {
            let holds = way.ancestors().any(|above| identity(above) == own);
            ensure!(!holds, InvalidArgument, "the output {name} is the source or holds it; choose another place");
        }
    }
    let inside =
        path.ancestors().skip(1).any(|above| identity(above).is_some_and(|above| Some(above) == identity(source)));
    ensure!(!inside, InvalidArgument, "the output {name} is inside the source; choose another place");
    if let Some(file) = path.ancestors().skip(1).find(|above| above.exists()).filter(|above| !above.is_dir()) {
        bail!(InvalidArgument, "cannot write {name}: {} is not a folder", shown(file));
    }
    let names_folder = path.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(
        model.weights.is_folder || !names_folder,
        InvalidArgument,
        "the output {name} is a folder, but the source is one file; name a file, or give the model's folder"
    );

    let is_empty_folder = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if path.symlink_metadata().is_err() || (is_empty_folder && !path.is_symlink()) {
        return Ok(Destination { path, earlier: Inventory::default() });
    }
    if !force {
        return Err(err!(InvalidArgument, "{name} exists already").with_remedy(Remedy::Force));
    }
    let earlier = check_is_checkpoint(&path, sides)
        .map_err(|error| error.context(format_args!("only a checkpoint is ever replaced, and {name} is none")))?;
    Ok(Destination { path, earlier })
}

/// What is at `path`, if it is a checkpoint and nothing else.
fn check_is_checkpoint(path: &Path, sides: &SideFiles) -> Result<Inventory> {
    let weights = Weights::open(path)?;
    ensure!(weights.path == path, InvalidArgument, "it is the index of other files");
    // No run writes those, so they are someone's originals.
    ensure!(!weights.has_pickles(), InvalidArgument, "its weights are not safetensors");
    // Before the names are judged, so that a file that comes in between is either refused or not listed.
    let earlier = Inventory::take(path)?;
    if !weights.is_folder {
        return Ok(earlier);
    }
    let (files, skipped) = files_under(path)?;
    let is_model = files.iter().any(|name| name == CONFIG);
    let is_usual = |name: &str| match name.split_once('/') {
        Some((_, own)) => is_in_module(name) && [CONFIG, "model.safetensors", "pytorch_model.bin"].contains(&own),
        None => USUAL_FILES.contains(&name),
    };
    let belongs = |name: &&String| weights.has_file(name) || sides.has(name) || (is_model && is_usual(name));
    match files.iter().find(|name| !belongs(name)).or(skipped.iter().find(|name| !is_litter(name))) {
        Some(other) => bail!(InvalidArgument, "it also holds {}", quoted(other)),
        None => Ok(earlier),
    }
}
