//! The files that duplicate a tokenizer's vocabulary in other formats, such as `vocab.json` and `merges.txt`.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::model::{TokenizerKind, Vocabulary};
use crate::error::Result;
use crate::folder::tokenizer::TokenizerFiles;
use crate::store::weights::names_in;

/// Formats that we cannot write: Mistral's, fairseq's, OpenAI's original one, and a bare model of the `tokenizers`
/// library.
const OTHER_FORMATS: [&str; 6] = ["tekken.json", "dict.txt", "bpe.codes", "encoder.json", "vocab.bpe", "unigram.json"];

/// What happens to those files when the vocabulary changes.
#[derive(Default)]
pub(crate) struct CompanionFiles {
    /// The name and new text of each file that can be rewritten.
    pub rewritten: Vec<(String, String)>,
    /// The files that would be stale, including SentencePiece models.
    pub stale: Vec<String>,
}

impl CompanionFiles {
    /// Rewrites the files in `folder`, whose vocabulary is `old`, for the vocabulary `new`.
    pub fn of(folder: &Path, old: &Vocabulary, new: &Vocabulary) -> Result<Self> {
        let (files, mut companions) = (TokenizerFiles::new(folder), Self::default());
        for name in Self::names(folder)? {
            let text = match (name.as_str(), new.kind) {
                ("vocab.json", _) if vocab_json_matches(&files, old) => Some(new.table().to_string()),
                ("vocab.txt", TokenizerKind::WordPiece) => lines(new.pieces.iter().cloned()),
                ("merges.txt", TokenizerKind::Bpe)
                    if !new.merged_pieces().flatten().any(|piece| piece.contains(' ')) =>
                {
                    // Some readers always skip the first line.
                    lines(["#version: 0.2".into()].into_iter().chain(new.merged_pieces().map(|pair| pair.join(" "))))
                }
                _ => None,
            };
            match text {
                Some(text) => companions.rewritten.push((name, text)),
                None => companions.stale.push(name),
            }
        }
        Ok(companions)
    }

    /// The names of all such files in `folder`.
    pub fn names(folder: &Path) -> Result<Vec<String>> {
        let is_companion = |name: &String| {
            ["vocab.json", "vocab.txt", "merges.txt"].iter().chain(&OTHER_FORMATS).any(|known| known == name)
                || [".model", ".spm", ".tiktoken", ".tokenizer"].iter().any(|extension| name.ends_with(extension))
                || (name.starts_with("tokenizer.") && name != "tokenizer.json")
        };
        let (names, _) = names_in(folder)?;
        let names = names.into_iter().filter(is_companion);
        Ok(names.filter(|name| !name.starts_with('.') && folder.join(name).is_file()).collect())
    }

    /// The warning for the stale files, which are left out.
    pub fn warning(&self) -> Option<String> {
        let names = crate::error::list(&self.stale);
        (!names.is_empty()).then(|| {
            format!(
                "left out {names}, which cannot be updated to match the new tokenizer; transformers reads \
                 tokenizer.json instead, but a program that needs the other format cannot load the output"
            )
        })
    }
}

/// Whether `vocab.json` has the same ids as `model`. Some tokenizers number the pieces differently there.
fn vocab_json_matches(files: &TokenizerFiles, model: &Vocabulary) -> bool {
    let table = files.json("vocab.json").ok().flatten().and_then(|file| file.get::<HashMap<String, u32>>(&[]));
    table
        .is_some_and(|table| table.iter().all(|(piece, &id)| model.id(piece) == Some(id) || id as usize >= model.len()))
}

/// Joins the items as lines, or returns `None` if an item contains a newline.
fn lines(items: impl Iterator<Item = String>) -> Option<String> {
    items.map(|item| (!item.contains('\n')).then(|| item + "\n")).collect()
}

/// The ids of the tokens that a post-processor adds around a text.
pub(crate) fn processor_ids(processor: &mut Value) -> Vec<&mut Value> {
    let mut ids = Vec::new();
    for (key, value) in processor.as_object_mut().into_iter().flatten() {
        match (key.as_str(), value) {
            ("processors", Value::Array(steps)) => ids.extend(steps.iter_mut().flat_map(processor_ids)),
            ("cls" | "sep", token) => ids.extend(token.get_mut(1)),
            ("special_tokens", Value::Object(tokens)) => {
                ids.extend(tokens.values_mut().filter_map(|token| token.get_mut("ids")?.as_array_mut()).flatten());
            }
            _ => {}
        }
    }
    ids
}
