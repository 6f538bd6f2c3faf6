//! Writing a tree's values into a copy of a published model.

use std::collections::HashMap;
use std::path::Path;

use super::links::TensorLinker;
use super::{Layout, Published, pieces};
use crate::checkpoint::matcher::Mismatch;
use crate::error::{Result, ensure};
use crate::folder::contents::FolderContents;
use crate::folder::files::watch;
use crate::store::header::{Header, TensorHeader, encode};
use crate::store::output::StagedOutput;
use crate::store::span::Span;
use crate::store::stamp::Watched;
use crate::store::text::{quoted, shown};
use crate::store::weights::{ShardFile, Weights};
use crate::tree::{Tree, leaves};

fn copy(from: &Span, to: &Span) -> Result<()> {
    pieces(from.len()).try_for_each(|(start, len)| from.part(start, len).copy_to(&to.part(start, len)))
}

impl Published {
    pub(super) fn write(&self, tree: &dyn Tree, layout: &Layout, path: &Path) -> Result<()> {
        ensure!(
            path.symlink_metadata().is_err(),
            Io,
            "{} exists already, and was left as it is; choose another output path",
            shown(path)
        );
        let (mut linker, mut linked) = (TensorLinker::new(&self.0, layout, true)?, Vec::new());
        leaves(tree, |leaf_path, leaf| {
            ensure!(
                !leaf.is_placeholder(),
                NoValues,
                "{} is a shape with no values, so it cannot be saved; load it first",
                leaf.ty()
            );
            linker.link(leaf_path, leaf, false).map(|links| linked.push((leaf, links.unwrap_or_default())))
        })?;
        let weights = &self.0.weights;
        let shared = weights.tensors().filter(|stored| linker.is_shared(stored));
        let shared: Vec<String> = shared.map(|stored| quoted(&stored.entry.name)).collect();
        linker.matcher.note(Mismatch::Shared, shared);
        linker.matcher.check("tree")?;

        let (output, places) = copy_model(&self.reopened()?, path)?;
        for (leaf, links) in linked {
            let bytes = leaf.read()?;
            for link in links {
                link.window.write(&places[&link.tensor.entry.name], link.dtype, &bytes, leaf.dtype())?;
            }
        }
        for tensor in &self.0.tensors {
            if let Some(tied_original) = self.tied_original(tensor, &linker)? {
                copy(&places[&tied_original.entry.name], &places[tensor.name()])?;
            }
        }
        output.commit(false)
    }

    /// Opens the model's files again. A long time may have passed since `open`, so the files may have been rewritten,
    /// as long as their tensors have the same headers and offsets.
    fn reopened(&self) -> Result<Weights> {
        fn layout(shard: &ShardFile) -> (&str, Vec<(&TensorHeader, u64)>) {
            (&shard.name, shard.header.tensors.iter().map(|stored| (&stored.entry, stored.data.start())).collect())
        }
        let (opened, reopened) = (&self.0.weights, Weights::open(&self.0.weights.given)?);
        let is_same = opened.shards.iter().map(layout).eq(reopened.shards.iter().map(layout));
        ensure!(
            is_same,
            Checkpoint,
            "{} has changed since it was opened: it no longer has the same tensors; open it again",
            shown(&opened.path)
        );
        Ok(reopened)
    }
}

/// Copies a model to a staged output, and returns the byte range of each tensor in the copy.
fn copy_model(weights: &Weights, path: &Path) -> Result<(StagedOutput, HashMap<String, Span>)> {
    let side_files = FolderContents::of(weights)?.copied;

    let mut output = StagedOutput::begin(path, weights.tensors().map(|stored| stored.data.len()).sum())?;
    let mut sources = weights.watched();
    for name in &side_files {
        let source = watch(weights, name)?;
        copy(&Span::open_watched(&source)?, &output.create(Some(name), source.len())?)?;
        sources.push(source);
    }
    if let Some((name, index)) = weights.output_index() {
        output.create(Some(&name), index.text().len() as u64)?.write_at(0, index.text().as_bytes())?;
    }
    let mut places = HashMap::new();
    for shard in &weights.shards {
        let spans = copy_shard(&shard.header, weights.is_folder.then(|| shard.output_name()), &mut output)?;
        places.extend(shard.header.tensors.iter().map(|stored| stored.entry.name.clone()).zip(spans));
    }
    sources.iter().try_for_each(Watched::check)?;
    Ok((output, places))
}

/// Copies one shard as safetensors, and returns the byte range of each of its tensors.
fn copy_shard(header: &Header, name: Option<String>, output: &mut StagedOutput) -> Result<Vec<Span>> {
    if !header.is_pickle {
        let file = output.create(name.as_deref(), header.file.len())?;
        copy(&header.file, &file)?;
        return Ok(header.tensors.iter().map(|stored| file.part(stored.data.start(), stored.data.len())).collect());
    }
    let entries: Vec<TensorHeader> = header.tensors.iter().map(|stored| stored.entry.clone()).collect();
    let encoded = encode(header.metadata.as_ref(), &entries, |index| index)?;
    let file = output.create(name.as_deref(), encoded.file_len)?;
    file.write_at(0, &encoded.bytes)?;
    let places: Vec<Span> = encoded.places.iter().map(|&(start, len)| file.part(start, len)).collect();
    header.tensors.iter().zip(&places).try_for_each(|(stored, place)| copy(&stored.data, place))?;
    Ok(places)
}
