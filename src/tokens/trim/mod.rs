//! Trimming a model's vocabulary, which updates its tokenizer files, its configs and its weights in one pass.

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

/// Writes a copy of the model folder `source` to `output`, with a smaller vocabulary.
///
/// It keeps the tokens that the corpus uses, and those that the tokenizer needs to encode any other text. The corpus is
/// tokenized exactly as before, and the model's hidden states for it are the same, unless a [`size`](Trim::size) or a
/// [`min_count`](Trim::min_count) drops tokens that it uses. The tokenizer's files and the token ids in the configs are
/// updated to match.
///
/// As with [`resize`](crate::checkpoint::resize), tensors are streamed, and the output is written atomically.
///
/// ```
/// use axtree::prelude::*;
/// use axtree::tokens::{Tokenizer, Trim, trim};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let [source, output, corpus] = ["source", "output", "corpus.jsonl"].map(|name| folder.path().join(name));
/// # let table = NamedArray::from_slice(&[0.0f32, 1.0, 5.0], [("vocab", 3)])?;
/// # checkpoint::save(&vec![table], source.join("model.safetensors"))?;
/// # let model = r#"{"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "cat": 1, "dog": 2}}"#;
/// # std::fs::write(source.join("tokenizer.json"), format!(r#"{{"model": {model}}}"#)).unwrap();
/// // The source has the tokens `?` (unknown), `cat` and `dog`, whose embeddings are 0, 1 and 5.
/// std::fs::write(&corpus, r#"{"text": "dog"}"#).unwrap();
/// let report = trim(&source, &output, &Trim::new().corpus([&corpus]).field("text"))?;
/// assert_eq!(report.kept, [0, 2]);
/// assert_eq!(Tokenizer::load(&output)?.encode("dog")?, [1]);
/// assert_eq!(checkpoint::load_all(&output)?["0"].to_vec::<f32>()?, [0.0, 5.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the request has no corpus, size or list of ids, if the
///   size is too small or too large, if listed ids are in an impossible order, or if the corpus is empty or malformed.
/// - [`Tokenizer`](crate::ErrorKind::Tokenizer) if `tokenizer.json` is missing or damaged, or the tokenizer's files
///   disagree about an id.
/// - [`Io`](crate::ErrorKind::Io) if a file of the corpus cannot be read.
/// - Any error of [`resize`](crate::checkpoint::resize), such as an output that already exists.
pub fn trim(source: impl AsRef<Path>, output: impl AsRef<Path>, request: &Trim) -> Result<TrimReport> {
    let (source, output, mut request) = (source.as_ref(), output.as_ref(), request.clone());
    let model = request.resize.open(source)?;
    let vocab = model.map.main_axis(Role::Vocab);
    let rows = model.required_size(vocab)?;
    check_tables_indexed_by_token(&model, vocab, rows)?;

    // Reading the corpus may take a long time, so a dry run first finds every error that it can.
    let change = request.resize.take_size_change(vocab);
    let trial = request.resize.clone().dry_run().axis(vocab, trial_change(change.as_ref(), rows));
    let mut trial_edits = Edits::default();
    trial_edits.tokens.follows_ids = true;
    rewrite(&model, output, &trial, trial_edits)?;
    let listed = read_change(change, rows, &mut request)?;

    let folder = if model.weights.is_folder { &model.weights.path } else { source };
    let (edits, mut report) = plan::SourceTokenizer::read(&model, folder, rows)?.trimmed(&request, &listed)?;
    // A token may have no row in the weights. Such tokens come last.
    let kept = report.kept.iter().map(|&id| id as usize).filter(|&row| row < rows).map(|row| row..row + 1);
    let resize = request.resize.axis(vocab, Change::Keep(kept.collect()));
    report.old_bytes = size_of_source(&model)?;
    report.resize = rewrite(&model, output, &resize, edits)?.with_remarks_of(report.resize);
    Ok(report)
}

/// A stand-in for `change` in the dry run, before the tokens are chosen. Like the real change it is a list of ids, so
/// no ranking or interpolation applies to it.
fn trial_change(change: Option<&Change>, rows: usize) -> Change {
    let first = |count: usize| Change::Keep(std::iter::once(0..count).collect());
    match change {
        None => first(1),
        Some(&Change::To(size)) if (1..rows).contains(&size) => first(size),
        Some(&Change::Shrink(fewer)) if fewer < rows => first(rows - fewer),
        Some(change) => change.clone(),
    }
}

/// Returns the ids that a change to the vocabulary lists. If the change gives a size instead, it sets the size of
/// `request`.
fn read_change(change: Option<Change>, rows: usize, request: &mut Trim) -> Result<Vec<u32>> {
    let size = match change {
        Some(Change::Keep(runs)) => return Ok(runs.into_iter().flatten().map(|id| id as u32).collect()),
        Some(Change::To(size)) => Some(size),
        Some(Change::Shrink(fewer)) => Some(rows.saturating_sub(fewer)),
        Some(_) => {
            bail!(
                InvalidArgument,
                "the tokenizer can be updated only when the vocabulary shrinks; to grow it, add tokens instead"
            )
        }
        None => None,
    };
    ensure!(
        size.is_none() || request.size.is_none(),
        InvalidArgument,
        "the vocabulary is given more than one size; give only one"
    );
    request.size = request.size.or(size);
    ensure!(
        request.size.is_some() || !request.files.is_empty(),
        InvalidArgument,
        "there is nothing to choose the kept tokens by; give a corpus, a vocabulary size, or a list of token ids"
    );
    Ok(Vec::new())
}

/// Checks that every other table that is indexed by token id has a row for each token, so that it can be trimmed too.
fn check_tables_indexed_by_token(model: &Model, vocab: &str, rows: usize) -> Result<()> {
    for (name, _) in model.map.axes.iter().filter(|(_, rule)| rule.follows.as_deref() == Some(vocab)) {
        if let Some(size) = model.size(name)?.filter(|&size| size != rows) {
            let (name, vocab) = (quoted(name), quoted(vocab));
            bail!(
                Checkpoint,
                "cannot renumber the tokens: {name} is also indexed by token id, but has {size} entries while {vocab} \
                 has {rows}"
            );
        }
    }
    Ok(())
}

/// The total bytes of the source's weights and of the files that are copied with them.
fn size_of_source(model: &Model) -> Result<u64> {
    let side_files = FolderContents::of(&model.weights)?.copied.into_iter().map(|name| model.weights.path.join(name));
    let files = model.weights.shards.iter().map(|shard| model.weights.path.join(&shard.name)).chain(side_files);
    Ok(files.filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum())
}
