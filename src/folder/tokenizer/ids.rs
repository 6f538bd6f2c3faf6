//! Finding the largest token id in a tokenizer's files, for any kind of tokenizer.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::files::{ADDED, ADDED_TOKENS, CONFIG, DECODER, TOKENIZER, TokenizerFiles};
use crate::error::{Result, err};
use crate::store::json::{JsonFile, whole};
use crate::store::span::Span;
use crate::store::text::shown;

/// The files that list tokens. The last three are SentencePiece models.
const LISTS: [&str; 8] =
    [TOKENIZER, CONFIG, "vocab.json", ADDED, "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"];

/// An entry of `added_tokens`, of which only the id is needed here.
#[derive(Deserialize)]
struct AddedToken {
    id: Value,
}

/// A SentencePiece model, of which only the number of pieces matters.
#[derive(Message)]
struct Pieces {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pieces: Vec<Vec<u8>>,
}

/// The largest token id in each file that lists tokens. A file is read only if `should_read` accepts its name.
pub(crate) fn last_ids(files: &TokenizerFiles, should_read: impl Fn(&str) -> bool) -> Result<Vec<(&'static str, u64)>> {
    let last_of = |count: usize| (count as u64).checked_sub(1);
    let id = |value: &Value| whole(value).map(|id| id as u64);
    let in_table =
        |file: &JsonFile, keys: &[&str]| file.get::<BTreeMap<String, Value>>(keys)?.values().filter_map(id).max();
    let in_tokenizer = |file: JsonFile| {
        let listed = file.get::<Vec<IgnoredAny>>(&["model", "vocab"]).and_then(|pieces| last_of(pieces.len()));
        let added =
            file.get::<Vec<AddedToken>>(&[ADDED_TOKENS]).into_iter().flatten().filter_map(|token| id(&token.id)).max();
        listed.or_else(|| in_table(&file, &["model", "vocab"])).max(added)
    };
    let in_config = |file: JsonFile| file.get::<BTreeMap<u64, IgnoredAny>>(&[DECODER])?.into_keys().max();
    let mut last_ids = Vec::new();
    for name in LISTS.into_iter().filter(|name| should_read(name)) {
        let last = match name {
            TOKENIZER => files.json(name)?.and_then(in_tokenizer),
            CONFIG => files.json(name)?.and_then(in_config),
            "vocab.json" | ADDED => files.json(name)?.and_then(|file| in_table(&file, &[])),
            "vocab.txt" => files.text(name)?.and_then(|text| last_of(text.lines().count())),
            // Some `tokenizer.model` files are not SentencePiece models, so `tokenizer.json` is used when it is there.
            _ if should_read(TOKENIZER) => None,
            _ => files.read(name, count_pieces)?.and_then(last_of),
        };
        last_ids.extend(last.map(|id| (name, id)));
    }
    Ok(last_ids)
}

fn count_pieces(path: &Path) -> Result<usize> {
    match Pieces::decode(&Span::open(path)?.read()?[..]) {
        Ok(model) => Ok(model.pieces.len()),
        Err(cause) => Err(err!(Checkpoint, "{} is not a valid SentencePiece model: {cause}", shown(path))),
    }
}
