//! Gives the base model the vocabulary size and the tokenizer that the adapter was trained with.

use std::path::Path;

use serde_json::Value;

use crate::adapter::Adapter;
use crate::adapter::padding::{Padding, resized};
use crate::adapter::vocabulary::{self, EMBEDDINGS, is_named, module_of};
use crate::axis_map::model::Model;
use crate::axis_map::{Role, SizedFactor};
use crate::error::{Result, bail, ensure};
use crate::folder::CONFIG;
use crate::folder::tokenizer::{self, TokenizerFiles, last_ids};
use crate::store::span::Span;
use crate::store::text::{quoted, shown};
use crate::surgery::amendments::Amendments;
use crate::surgery::edits::Edits;
use crate::surgery::request::{Change, Resize};
use crate::surgery::rewrite;

/// The tokenizer files that change when a token or a chat template is added. The output must not mix the base model's
/// with the adapter's.
const SETTINGS: [&str; 5] =
    [tokenizer::CONFIG, tokenizer::TOKENIZER, "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"];
/// The tokenizer files that hold the vocabulary and the merges.
const PIECES: [&str; 6] =
    ["vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"];
const MAX_FILE_BYTES: u64 = 100_000_000;

/// Resizes the base model's vocabulary if the adapter's differs, and copies the adapter's tokenizer if it has one.
pub(super) fn match_adapter(
    model: &mut Model,
    adapter: &Adapter,
    output: &Path,
    request: &Resize,
    amendments: &mut Amendments,
) -> Result<()> {
    let has = |name: &str| adapter.folder().join(name).exists();
    let has_tokenizer = has(tokenizer::CONFIG) && PIECES.iter().chain([&tokenizer::TOKENIZER]).any(|name| has(name));
    let table = EMBEDDINGS.iter().find_map(|name| {
        model.weights.tensors().map(|stored| &stored.entry).find(|entry| is_named(module_of(&entry.name), &[name]))
    });
    let rows = table.and_then(|entry| entry.shape.first().copied()).or_else(|| model.settings.size("vocab_size"));
    let wanted = vocabulary::size(adapter)?;
    if let Some(size) = wanted.filter(|_| wanted != rows) {
        resize(model, size, has_tokenizer, output, request, amendments).map_err(|error| {
            error.context(format_args!("cannot resize the base model to the adapter's vocabulary of {size} tokens"))
        })?;
    }
    if !has_tokenizer {
        if wanted > rows {
            let warning = "the adapter has more tokens than the base model, but no tokenizer; the base model's \
                           tokenizer was copied, and it lacks the new tokens";
            amendments.report.warnings.push(warning.into());
        }
        return Ok(());
    }
    for name in SETTINGS.into_iter().chain(PIECES) {
        if has(name) {
            let file = Span::open(&adapter.folder().join(name))?;
            ensure!(
                file.len() <= MAX_FILE_BYTES,
                Checkpoint,
                "{} is too large for a tokenizer file; the limit is {MAX_FILE_BYTES} bytes",
                shown(file.path())
            );
            amendments.edits.tokens.binary_files.push((name.into(), file.read()?));
        } else if SETTINGS.contains(&name) {
            amendments.edits.tokens.left_out.push(name.into());
        }
    }
    amendments.report.notes.push("the adapter's tokenizer replaces the base model's".into());
    let last = last_ids(&TokenizerFiles::new(adapter.folder()), has)?.into_iter().map(|(_, id)| id).max();
    if let Some((last, rows)) = last.zip(wanted.or(rows)).filter(|&(last, rows)| last >= rows as u64) {
        amendments.report.warnings.push(format!(
            "the adapter's tokenizer has ids up to {last}, but the embedding has only {rows} rows, and the adapter \
             did not save more; grow `vocab` in the result before you use those tokens"
        ));
    }
    Ok(())
}

/// Resizes the base model's vocabulary as [`resize`](crate::surgery::resize) would, before the adapter is merged in.
fn resize(
    model: &mut Model,
    size: usize,
    has_tokenizer: bool,
    output: &Path,
    request: &Resize,
    amendments: &mut Amendments,
) -> Result<()> {
    let named = Model::open(&model.weights.given, request.map.as_ref())?.for_vocabulary_alone();
    let axis = named.map.main_axis(Role::Vocab);
    // A dry run performs all the checks, and reports which tensors and config fields depend on the size.
    let trial = request.clone().axis(axis, Change::To(size)).cut_tokens().dry_run();
    let mut edits = Edits::default();
    edits.tokens.follows_ids = has_tokenizer;
    let planned = rewrite(&named, output, &trial, edits)?;
    let old = named.required_size(axis)?;
    for tensor in named.tensors.iter().filter(|tensor| planned.changed.iter().any(|name| name == tensor.name())) {
        let is_resized = |factors: &Vec<SizedFactor>| match &factors[..] {
            [SizedFactor::Axis(only)] => {
                only.size == old && planned.axes.iter().any(|changed| changed.name == only.name())
            }
            _ => false,
        };
        let Some(dimension) = tensor.dims().iter().position(is_resized) else {
            bail!(
                Checkpoint,
                "in {}, the vocabulary is fused with another axis; resize the base model first, and then merge",
                quoted(tensor.name())
            );
        };
        amendments.set_tensor(&mut model.weights, resized(&tensor.stored, dimension, size, Padding::Mean)?);
    }
    for change in planned.settings.iter().filter(|change| change.file == CONFIG || !has_tokenizer) {
        let value = change.new.as_deref().and_then(|text| serde_json::from_str::<Value>(text).ok());
        amendments.set(&change.file, &change.key, value.unwrap_or_default());
    }
    amendments.report.axes.extend(planned.axes);
    // Of the dry run's warnings, only the one from `check_cut` applies to a merge.
    amendments.report.warnings.extend(planned.warnings.into_iter().filter(|warning| warning.contains("are cut")));
    Ok(())
}
