//! Cutting a model's vocabulary down: its tokenizer files, its configs and its weights, in one pass.

mod cores;
mod corpus;
mod count;
mod mentions;
mod plan;
mod records;
mod report;
mod request;
mod select;

use std::path::Path;

pub use report::{CorpusLength, TrimReport};
pub use request::Trim;

use crate::axis_map::Role;
use crate::axis_map::model::Model;
use crate::checkpoint::Change;
use crate::error::{Result, bail, ensure};
use crate::folder::contents::FolderContents;
use crate::store::text::quoted;
use crate::surgery::{Edits, rewrite};

/// Writes a copy of the model folder `source` with fewer tokens to `output`.
///
/// It keeps the tokens that the corpus uses, and all that the tokenizer needs to encode any other text. Unless a
/// [`size`](Trim::size) or a [`min_count`](Trim::min_count) drops some of them, the corpus is split exactly as before,
/// and the model's hidden states for it are the same. The tokenizer's files and the ids in the configs follow. As
/// with [`resize`](crate::checkpoint::resize), all is streamed, and the output appears whole or not at all.
///
/// ```no_run
/// use axtree::tokens::{Trim, trim};
///
/// let request = Trim::new().corpus(["reviews.jsonl"]).field("text").size(30_000);
/// let report = trim("models/xlm-roberta-base", "models/small", &request)?;
/// assert_eq!(report.kept.len(), 30_000);
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn trim(source: impl AsRef<Path>, output: impl AsRef<Path>, request: &Trim) -> Result<TrimReport> {
    let (source, output, mut request) = (source.as_ref(), output.as_ref(), request.clone());
    let model = request.resize.open(source)?;
    let vocab = model.map.main_axis(Role::Vocab);
    let rows = model.required_size(vocab)?;
    check_followers(&model, vocab, rows)?;

    // All that can be refused is refused before the corpus is read, which may take long.
    let change = request.resize.take_size_change(vocab);
    let trial = request.resize.clone().dry_run().axis(vocab, trial_change(change.as_ref(), rows));
    let mut trial_edits = Edits::default();
    trial_edits.tokens.follows_ids = true;
    rewrite(&model, output, &trial, trial_edits)?;
    let listed = read_change(change, rows, &mut request)?;

    let folder = if model.weights.is_folder { &model.weights.path } else { source };
    let (edits, mut report) = plan::SourceTokenizer::read(&model, folder, rows)?.trimmed(&request, &listed)?;
    // A token may have no row, and then comes last.
    let kept = report.kept.iter().map(|&id| id as usize).filter(|&row| row < rows).map(|row| row..row + 1);
    let resize = request.resize.axis(vocab, Change::Keep(kept.collect()));
    report.old_bytes = size_of_source(&model)?;
    report.resize = rewrite(&model, output, &resize, edits)?.with_remarks_of(report.resize);
    Ok(report)
}

/// What stands for `change` until the tokens are chosen. Like the real one it is a list, which no ranking or
/// interpolation applies to.
fn trial_change(change: Option<&Change>, rows: usize) -> Change {
    let first = |count: usize| Change::Keep(std::iter::once(0..count).collect());
    match change {
        None => first(1),
        Some(&Change::To(size)) if (1..rows).contains(&size) => first(size),
        Some(&Change::Shrink(fewer)) if fewer < rows => first(rows - fewer),
        Some(other) => other.clone(),
    }
}

/// The ids that a change of the vocabulary lists. One that gives a size instead sets that of `request`.
fn read_change(change: Option<Change>, rows: usize, request: &mut Trim) -> Result<Vec<u32>> {
    let size = match change {
        Some(Change::Keep(runs)) => return Ok(runs.into_iter().flatten().map(|id| id as u32).collect()),
        Some(Change::To(size)) => Some(size),
        Some(Change::Shrink(fewer)) => Some(rows.saturating_sub(fewer)),
        Some(_) => {
            bail!(InvalidArgument, "the tokenizer can follow only a vocabulary that shrinks; add tokens to grow it")
        }
        None => None,
    };
    ensure!(size.is_none() || request.size.is_none(), InvalidArgument, "the vocabulary is given more than one size");
    request.size = request.size.or(size);
    ensure!(
        request.size.is_some() || !request.files.is_empty(),
        InvalidArgument,
        "nothing says which tokens to keep; give a corpus, a size for the vocabulary, or a list of its entries"
    );
    Ok(Vec::new())
}

/// A second table that is indexed by the tokens' ids can follow only if it has all of them.
fn check_followers(model: &Model, vocab: &str, rows: usize) -> Result<()> {
    for (name, _) in model.map.axes.iter().filter(|(_, rule)| rule.follows.as_deref() == Some(vocab)) {
        if let Some(size) = model.size(name)?.filter(|&size| size != rows) {
            let (name, vocab) = (quoted(name), quoted(vocab));
            bail!(Checkpoint, "cannot renumber the tokens: {name} has {size} entries for the {rows} of {vocab}");
        }
    }
    Ok(())
}

fn size_of_source(model: &Model) -> Result<u64> {
    let sides = FolderContents::of(&model.weights)?.copied.into_iter().map(|name| model.weights.path.join(name));
    let files = model.weights.shards.iter().map(|shard| model.weights.path.join(&shard.name)).chain(sides);
    Ok(files.filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum())
}
