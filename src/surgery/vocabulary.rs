//! Refusing to cut tokens that are in use.

use std::collections::BTreeMap;

use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::ResizeReport;
use super::axes::Plans;
use super::sides::Sides;
use crate::axis_map::model::Model;
use crate::error::{Result, ensure, err};
use crate::folder::CONFIG;
use crate::store::json::{JsonFile, whole};
use crate::store::span::Span;
use crate::store::text::{quoted, shown, some};

/// Refuses, or if `allowed` warns of, a vocabulary in which an id that is in use has lost its row.
pub(super) fn check_cut(
    model: &Model,
    plans: &Plans,
    sides: &Sides,
    allowed: bool,
    report: &mut ResizeReport,
) -> Result<()> {
    let Some(plan) = plans.get("vocab").filter(|plan| plan.intact() < plan.old) else { return Ok(()) };
    let (intact, mut uses) = (plan.intact() as u64, Vec::new());
    for (name, file) in
        [(CONFIG, model.config.clone()), ("generation_config.json", sides.json("generation_config.json")?)]
    {
        for (key, value) in file.and_then(|file| file.get::<Map<_, _>>(&[])).unwrap_or_default() {
            let holds_ids = ["token_id", "token_ids", "token_index", "_tokens", "words_ids", "decoder_ids"];
            // `max_new_tokens` and the like are counts.
            let is_ids =
                holds_ids.iter().any(|ending| key.ends_with(ending)) && (value.is_array() || !key.ends_with("_tokens"));
            if let Some(id) = largest(&value).filter(|&id| is_ids && id >= intact) {
                uses.push(format!("{} in {name} is {id}", quoted(key)));
            }
        }
    }
    let tokenizers = last_ids(sides)?.into_iter().filter(|file| file.1 >= intact);
    uses.extend(tokenizers.map(|(name, id)| format!("{name} has ids up to {id}")));
    if uses.is_empty() {
        return Ok(());
    }
    let uses = format!("tokens from id {intact} on are cut or renumbered, but {}", some(uses));
    ensure!(allowed, InvalidArgument, "{uses}; --cut-tokens allows it");
    report.warnings.push(format!("{uses}; mend these before the model is used"));
    Ok(())
}

fn largest(value: &Value) -> Option<u64> {
    value.as_array().map_or(whole(value).map(|id| id as u64), |items| items.iter().filter_map(largest).max())
}

#[derive(Deserialize)]
struct AddedToken {
    id: u64,
}

/// A SentencePiece model, of which only the number of pieces matters.
#[derive(Message)]
struct Pieces {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pieces: Vec<Vec<u8>>,
}

/// The largest id in each file that lists tokens.
fn last_ids(sides: &Sides) -> Result<Vec<(&'static str, u64)>> {
    let last_of = |count: usize| (count as u64).checked_sub(1);
    let in_table = |file: &JsonFile, keys: &[&str]| file.get::<BTreeMap<String, u64>>(keys)?.into_values().max();
    let mut found = Vec::new();
    if let Some(file) = sides.json("tokenizer.json")? {
        let listed = file.get::<Vec<IgnoredAny>>(&["model", "vocab"]).and_then(|pieces| last_of(pieces.len()));
        let added = file.get::<Vec<AddedToken>>(&["added_tokens"]).into_iter().flatten().map(|token| token.id).max();
        found.push(("tokenizer.json", listed.or_else(|| in_table(&file, &["model", "vocab"])).max(added)));
    }
    if let Some(file) = sides.json("tokenizer_config.json")? {
        let added = file.get::<BTreeMap<u64, IgnoredAny>>(&["added_tokens_decoder"]);
        found.push(("tokenizer_config.json", added.and_then(|added| added.into_keys().max())));
    }
    for name in ["vocab.json", "added_tokens.json"] {
        found.push((name, sides.json(name)?.and_then(|file| in_table(&file, &[]))));
    }
    found.push(("vocab.txt", sides.text("vocab.txt")?.and_then(|text| last_of(text.lines().count()))));
    for name in ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"] {
        // Some `tokenizer.model` files are of another kind, and then `tokenizer.json` has the tokens.
        let Some(path) = sides.path(name).filter(|_| !sides.has("tokenizer.json")) else { continue };
        let model = Pieces::decode(&Span::open(path)?.read()?[..]);
        let model = model.map_err(|cause| err!(Checkpoint, "{} is no SentencePiece model: {cause}", shown(path)))?;
        found.push((name, last_of(model.pieces.len())));
    }
    Ok(found.into_iter().filter_map(|(name, id)| Some((name, id?))).collect())
}
