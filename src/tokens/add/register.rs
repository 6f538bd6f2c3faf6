//! Writing added tokens into the files that list them.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::error::Result;
use crate::folder::tokenizer::{
    ADDED, ADDED_TOKENS, AddedTokenEntry, CONFIG, DECODER, Listings, SPECIAL_LISTS, SPECIAL_MAP, TOKENIZER,
};
use crate::store::json::JsonFile;
use crate::tokens::Tokenizer;

/// An entry of [`ADDED_TOKENS`].
#[derive(Serialize)]
struct NumberedAddedToken {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

/// The name and new text of each file that changes, now that `tokenizer` has more added tokens.
///
/// `promoted` are the ids of ordinary tokens that have become special. The tokens in `special` are appended to the list
/// of special tokens without a role. Files such as `vocab.json` never change here, because they define how words are
/// split.
pub(super) fn files(
    listings: &Listings,
    tokenizer: &Tokenizer,
    promoted: &[u32],
    special: &[&str],
) -> Result<Vec<(String, String)>> {
    let (lists, mut files) = (AddedTokenLists::new(listings, tokenizer, promoted, special), Vec::new());
    for name in [TOKENIZER, CONFIG, SPECIAL_MAP, ADDED] {
        let Some(old) = listings.file(name)? else { continue };
        let mut new = old.clone();
        lists.write(name, &mut new)?;
        files.extend((new.text() != old.text()).then(|| (name.to_owned(), new.text().to_owned())));
    }
    Ok(files)
}

/// The tokens that the files must list after the addition.
struct AddedTokenLists {
    /// Every token beyond the base vocabulary, including the old ones. If a file lacked one, loading it would shift the
    /// new tokens down into the gap.
    tokens: BTreeMap<u32, AddedToken>,
    /// The special tokens without a role that the files already list, and those to append.
    old_special: Vec<Value>,
    new_special: Vec<Value>,
}

impl AddedTokenLists {
    fn new(listings: &Listings, tokenizer: &Tokenizer, promoted: &[u32], special: &[&str]) -> Self {
        let listed = tokenizer.added().filter(|(id, _)| *id as usize >= tokenizer.base_size() || promoted.contains(id));
        let tokens: BTreeMap<_, _> = listed.map(|(id, token)| (id, token.clone())).collect();
        let new_special = special.iter().map(|&token| token.into()).collect();
        let mut seen = HashSet::new();
        let old_special = listings.extra_special_tokens().filter(|word| seen.insert(*word)).map(Value::from).collect();
        Self { tokens, old_special, new_special }
    }

    /// Lists the tokens in `file`, which is called `name`.
    fn write(&self, name: &str, file: &mut JsonFile) -> Result<()> {
        match name {
            TOKENIZER => self.write_numbered(file),
            ADDED => {
                let entries = self.tokens.iter().map(|(id, token)| (token.content.clone(), json!(id)));
                *file = JsonFile::parse(format!("{:#}\n", extended(file.get(&[]).unwrap_or_default(), entries)))?;
            }
            CONFIG => {
                // If this key is present, transformers ignores the tokens in the other files, so we never create it.
                if let Some(decoder) = file.get(&[DECODER]) {
                    let entry = |(id, token): (&u32, &AddedToken)| {
                        (id.to_string(), json!(AddedTokenEntry::from(token.clone())))
                    };
                    file.set(&[DECODER], &extended(decoder, self.tokens.iter().map(entry)));
                }
                self.write_special(file);
            }
            SPECIAL_MAP => self.write_special(file),
            _ => {}
        }
        Ok(())
    }

    /// Appends the new special tokens to the file's list of special tokens without a role.
    fn write_special(&self, file: &mut JsonFile) {
        if self.new_special.is_empty() {
            return;
        }
        let list = |key| Some((key, file.get::<Vec<Value>>(&[key]).filter(|list| !list.is_empty())?));
        // A new list overrides the list in the other file, so it must start with those tokens.
        let fresh = || (SPECIAL_LISTS[1], self.old_special.clone());
        let (key, list) = SPECIAL_LISTS.into_iter().find_map(list).unwrap_or_else(fresh);
        file.set(&[key], &[&list[..], &self.new_special].concat().into());
    }

    /// Appends the tokens that `added_tokens` in `tokenizer.json` lacks.
    fn write_numbered(&self, file: &mut JsonFile) {
        let mut entries: Vec<Value> = file.get(&[ADDED_TOKENS]).unwrap_or_default();
        let listed: HashSet<u64> = entries.iter().filter_map(|entry| entry["id"].as_u64()).collect();
        let missing = self.tokens.iter().filter(|&(&id, _)| !listed.contains(&id.into()));
        entries.extend(missing.map(|(&id, token)| json!(NumberedAddedToken { id, token: token.clone() })));
        file.set(&[ADDED_TOKENS], &entries.into());
    }
}

/// `object`, extended by the `entries` whose keys it does not have yet.
fn extended(mut object: Map<String, Value>, entries: impl Iterator<Item = (String, Value)>) -> Value {
    for (key, value) in entries {
        object.entry(key).or_insert(value);
    }
    object.into()
}
