//! Checks that writing the output cannot destroy the source or any of the user's other files.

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

/// The files that a model folder usually holds besides its weights. A file with any other name may be the user's work.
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

/// Where the output goes, and the files of an earlier checkpoint there that it replaces.
pub(super) struct Destination {
    pub path: PathBuf,
    pub earlier: Inventory,
}

/// The device and inode of a path, which are the same through any symbolic or hard link.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Makes `path` absolute, and resolves links and `..` in all but its last component. The path need not exist.
fn resolved(path: &Path) -> Result<PathBuf> {
    let mut absolute = PathBuf::new();
    for part in std::path::absolute(path).map_err(|cause| Error::io("write", path, cause))?.components() {
        absolute = absolute.canonicalize().unwrap_or(absolute);
        if part == Component::ParentDir {
            absolute.pop();
        } else {
            absolute.push(part);
        }
    }
    Ok(absolute)
}

/// Checks that `output` is a safe place to write. With `force`, it may be an earlier checkpoint.
pub(super) fn check_output(model: &Model, side_files: &SideFiles, output: &Path, force: bool) -> Result<Destination> {
    let (path, source, name) = (resolved(output)?, &model.weights.path, shown(output));
    let output_identity = identity(&path);
    let shards = model.weights.shards.iter().filter(|_| model.weights.is_folder).map(|shard| source.join(&shard.name));
    for input in
        [source.clone()].into_iter().chain(shards).chain(side_files.paths()).take_while(|_| output_identity.is_some())
    {
        // The output must contain neither a link that the source uses nor that link's target.
        for location in [resolved(&input)?, input.canonicalize().unwrap_or(input)] {
            let holds = location.ancestors().any(|above| identity(above) == output_identity);
            ensure!(
                !holds,
                InvalidArgument,
                "the output {name} is the source, or contains some of its files; choose another output path"
            );
        }
    }
    let inside =
        path.ancestors().skip(1).any(|above| identity(above).is_some_and(|above| Some(above) == identity(source)));
    ensure!(!inside, InvalidArgument, "the output {name} is inside the source folder; choose another output path");
    if let Some(file) = path.ancestors().skip(1).find(|above| above.exists()).filter(|above| !above.is_dir()) {
        bail!(InvalidArgument, "cannot write {name}: {} is not a folder", shown(file));
    }
    let names_folder = path.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(
        model.weights.is_folder || !names_folder,
        InvalidArgument,
        "the output {name} is a folder, but the source is one file; give a file as the output, or the model's folder \
         as the source"
    );

    let is_empty_folder = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if path.symlink_metadata().is_err() || (is_empty_folder && !path.is_symlink()) {
        return Ok(Destination { path, earlier: Inventory::default() });
    }
    if !force {
        return Err(err!(InvalidArgument, "{name} exists already").with_remedy(Remedy::Force));
    }
    let earlier = check_is_checkpoint(&path, side_files).map_err(|error| {
        error.context(format_args!(
            "cannot replace {name}: only a checkpoint with no other files in it is ever replaced"
        ))
    })?;
    Ok(Destination { path, earlier })
}

/// Lists the files at `path`, and fails unless they are one checkpoint and nothing else.
fn check_is_checkpoint(path: &Path, side_files: &SideFiles) -> Result<Inventory> {
    let weights = Weights::open(path)?;
    ensure!(weights.path == path, InvalidArgument, "it is an index that refers to other files");
    // axtree never writes pickles, so these must be someone's original files.
    ensure!(!weights.has_pickles(), InvalidArgument, "its weights are not safetensors");
    // List the files before checking their names. A file that appears in between is then either rejected or not
    // deleted.
    let earlier = Inventory::take(path)?;
    if !weights.is_folder {
        return Ok(earlier);
    }
    let (files, skipped) = files_under(path)?;
    let is_model = files.iter().any(|name| name == CONFIG);
    let is_usual = |name: &str| match name.split_once('/') {
        Some((_, file)) => is_in_module(name) && [CONFIG, "model.safetensors", "pytorch_model.bin"].contains(&file),
        None => USUAL_FILES.contains(&name),
    };
    let belongs = |name: &&String| weights.has_file(name) || side_files.has(name) || (is_model && is_usual(name));
    match files.iter().find(|name| !belongs(name)).or(skipped.iter().find(|name| !is_litter(name))) {
        Some(other) => bail!(InvalidArgument, "it also contains {}", quoted(other)),
        None => Ok(earlier),
    }
}
