//! Resizing a LoRA adapter. It has two axes: `rank` and `vocab`.

use serde_json::Value;

use super::amendments::Amendments;
use super::impact::{Certainty, Impact, Severity};
use super::report::AxisChange;
use super::request::{Change, Resize};
use crate::adapter::{Adapter, rank, vocabulary};
use crate::axis_map::AxisMap;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};
use crate::folder::contents::{ADAPTER_CONFIG, is_adapter};
use crate::store::native::TreeMetadata;
use crate::store::text::quoted;

const RANK: &str = "rank";
const VOCAB: &str = "vocab";

/// Does nothing unless `model` is an adapter. Grows the adapter's rank here. A change of `vocab` is left in `request`
/// for the ordinary resize, together with an axis map that says which dimensions are the vocabulary.
pub(super) fn amend(model: &mut Model, request: &mut Resize, amendments: &mut Amendments) -> Result<()> {
    if !is_adapter(&model.weights) || request.map.is_some() || TreeMetadata::of(&model.weights)?.is_some() {
        return Ok(());
    }
    if let Some((axis, _)) = request.changes.iter().find(|(axis, _)| ![RANK, VOCAB].contains(&axis.as_str())) {
        bail!(
            InvalidArgument,
            "this is an adapter, so only `{RANK}` and `{VOCAB}` can be resized; to resize {}, merge the adapter into \
             its base model and resize the result",
            quoted(axis)
        );
    }
    ensure!(
        model.weights.is_folder,
        InvalidArgument,
        "this is an adapter, and resizing it also updates {ADAPTER_CONFIG}; pass the adapter's folder instead of its \
         weights file"
    );
    let adapter = Adapter::open(&model.weights.path)?;
    let ranks = request.take_changes(&[RANK]);
    if !request.changes.is_empty() {
        request.map = Some(vocabulary_map(&adapter, request, amendments)?);
    }
    if ranks.is_empty() {
        return Ok(());
    }
    ensure!(
        request.fill.is_none() || !request.changes.is_empty(),
        InvalidArgument,
        "a fill cannot be chosen for `{RANK}`: one LoRA matrix always grows with noise and the other with zeros, \
         which leaves the outputs unchanged; leave the fill out"
    );
    let old = adapter.loras().map(|(_, lora)| lora.rank).max().unwrap_or(1);
    let new = Change::size_after(&ranks, RANK, old)?;
    // `size_after` just succeeded, and whether it fails does not depend on the old size.
    let grown = rank::grown(&adapter, |old| Change::size_after(&ranks, RANK, old).unwrap_or(0), request.seed)?;
    amendments.report.axes.push(AxisChange { name: RANK.into(), old, new, changed: !grown.tensors.is_empty() });
    amendments.keep(ADAPTER_CONFIG, adapter.settings.file.text());
    grown.settings.into_iter().for_each(|(key, value)| amendments.set(ADAPTER_CONFIG, key, value));
    grown.tensors.into_iter().for_each(|tensor| amendments.set_tensor(&mut model.weights, tensor));
    Ok(())
}

/// Builds an axis map that says which dimension of each adapter tensor is the vocabulary.
fn vocabulary_map(adapter: &Adapter, request: &Resize, amendments: &mut Amendments) -> Result<AxisMap> {
    let Some(size) = vocabulary::size(adapter)? else {
        bail!(
            Axis,
            "this adapter has no embedding and no output head, so it has no `{VOCAB}` axis and works with any \
             vocabulary size; resize its base model instead"
        );
    };
    let changes: Vec<Change> = request.changes.iter().map(|(_, change)| change.clone()).collect();
    let mut trained = adapter.modules.values().filter_map(|module| module.tokens.as_ref()).flat_map(|(rows, _)| rows);
    // Keeping a list of tokens may renumber any of them, so then no id counts as unmoved.
    let unmoved_len = Change::size_after(&changes, VOCAB, size).unwrap_or(0);
    if let Some(row) = trained.find(|&&row| row >= unmoved_len) {
        bail!(
            InvalidArgument,
            "the adapter trains token {row} (see `trainable_token_indices`), and this resize would cut or renumber \
             that token; choose a size above {row}, or merge the adapter first"
        );
    }
    let is_normalized = |name: &str| vocabulary::is_named(name, &vocabulary::EMBEDDINGS);
    if adapter.loras().any(|(name, lora)| lora.magnitude.is_some() && is_normalized(name)) && unmoved_len != size {
        amendments.report.warn(Impact::new(
            Severity::Small,
            Certainty::Typical,
            "DoRA normalizes each column of the embedding over all tokens, so resizing `vocab` changes the outputs",
        ));
    }
    amendments.report.notes.push(format!(
        "peft can load the resized adapter only on a base model with the same `{VOCAB}` size; resize the base model \
         too, or merge the adapter into it"
    ));

    let mut text = format!("format = 2\ncopied = [\"\"]\naxes.{VOCAB} = {{ keeps_outputs = true }}\n[tensors]\n");
    let mut first_table = None;
    for (entry, dimension) in vocabulary::holders(adapter) {
        let axes: Value = (0..entry.shape.len()).map(|index| if index == dimension { VOCAB } else { "_" }).collect();
        // A saved embedding and a saved output head may be tied, so they must get the same new rows.
        let is_table = entry.shape.len() == 2 && !entry.name.contains(".lora_");
        let tied = is_table.then(|| *first_table.get_or_insert(entry));
        let tied = tied.filter(|first| first.name != entry.name && first.shape == entry.shape);
        let tied = tied.map_or(String::new(), |first| format!(", tied = {}", Value::from(first.name.as_str())));
        text += &format!("{} = {{ axes = {axes}{tied} }}\n", Value::from(entry.name.as_str()));
    }
    text.parse()
}
