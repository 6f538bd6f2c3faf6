//! Writing a tree's values into a copy of a published model.

use std::collections::HashMap;
use std::path::Path;

use super::links::Linker;
use super::{Layout, Published, pieces};
use crate::error::{Result, ensure};
use crate::folder::files::{files_under, is_other_weights};
use crate::store::header::{Header, Stored};
use crate::store::output::Output;
use crate::store::span::Span;
use crate::store::text::{quoted, shown};
use crate::tree::{Tree, leaves};

fn copy(from: &Span, to: &Span) -> Result<()> {
    pieces(from.len()).try_for_each(|(start, len)| from.part(start, len).copy_to(&to.part(start, len)))
}

impl Published {
    pub(super) fn write(&self, tree: &dyn Tree, layout: &Layout, path: &Path) -> Result<()> {
        ensure!(path.symlink_metadata().is_err(), Io, "{} exists already, and is left as it is", shown(path));
        let (mut linker, mut linked) = (Linker::new(&self.0, layout, true)?, Vec::new());
        leaves(tree, |place, leaf| {
            ensure!(!leaf.is_placeholder(), NoValues, "{} is a shape with no values; load it first", leaf.ty());
            linker.link(place, leaf, false).map(|links| linked.push((leaf, links.unwrap_or_default())))
        })?;
        let weights = &self.0.weights;
        let shared = weights.tensors().filter(|stored| linker.is_shared(stored));
        let shared = shared.map(|stored| quoted(&stored.entry.name)).collect();
        let (missing, mismatched) = (linker.missing.clone(), linker.mismatched.clone());
        self.check([("missing", missing), ("mismatched", mismatched), ("written by several leaves", shared)])?;

        let (output, places) = self.begin(path)?;
        for (leaf, links) in linked {
            let bytes = leaf.read()?;
            for link in links {
                link.window.write(&places[link.tensor.entry.name.as_str()], link.dtype, &bytes, leaf.dtype())?;
            }
        }
        for tensor in &self.0.tensors {
            if let Some(original) = self.original(tensor, &linker)? {
                copy(&places[original.entry.name.as_str()], &places[tensor.name()])?;
            }
        }
        output.commit(false)
    }

    /// A copy of the model, and the place of each tensor in it.
    fn begin(&self, path: &Path) -> Result<(Output, HashMap<&str, Span>)> {
        let weights = &self.0.weights;
        let mut sides = if weights.is_folder { files_under(&weights.path)?.0 } else { Vec::new() };
        let is_index = |name: &String| weights.index.as_ref().is_some_and(|index| index.0 == *name);
        sides.retain(|name| is_index(name) || !(weights.has_file(name) || is_other_weights(name)));

        let mut output = Output::begin(path, weights.tensors().map(|stored| stored.data.len()).sum())?;
        for name in &sides {
            let source = Span::open(&weights.path.join(name))?;
            copy(&source, &output.create(Some(name), source.len())?)?;
        }
        let mut places = HashMap::new();
        for shard in &weights.shards {
            let name = weights.is_folder.then_some(shard.name.as_str());
            let source = Span::open(&name.map_or(weights.path.clone(), |name| weights.path.join(name)))?;
            let place = |stored: &Stored| (stored.entry.clone(), stored.data.start());
            let is_same =
                Header::open(source.path())?.tensors.iter().map(place).eq(shard.header.tensors.iter().map(place));
            ensure!(is_same, Checkpoint, "{} has changed since it was opened", shown(source.path()));
            let file = output.create(name, source.len())?;
            copy(&source, &file)?;
            let place = |stored: &Stored| file.part(stored.data.start(), stored.data.len());
            places.extend(shard.header.tensors.iter().map(|stored| (stored.entry.name.as_str(), place(stored))));
        }
        Ok((output, places))
    }
}
