//! Finding the token ids and prompts in a model's config files, and renumbering the ids.

use std::path::Path;

use serde_json::{Map, Value};

use crate::axis_map::model::Model;
use crate::error::Result;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::folder::tokenizer::{
    ADDED, ADDED_TOKENS, CONFIG, DECODER, GENERATION_CONFIG, Listings, TokenizerFiles, ids_in, ids_in_mut,
};
use crate::store::json::{JsonFile, whole};
use crate::tokens::vocabulary::processor_ids;

/// The files whose settings may hold ids or prompts.
const CONFIGS: [&str; 7] = [
    crate::folder::CONFIG,
    GENERATION_CONFIG,
    CONFIG,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "config_sentence_transformers.json",
];

/// A file name, the keys that lead to a value in that file, and the value.
type JsonSetting = (String, Vec<String>, Value);

/// Maps each old id to its new id, or to `None` if the token is dropped.
pub(super) struct NewIds(Vec<Option<u32>>);

impl NewIds {
    /// Numbers the ids in `kept` in that order. `count` is the number of old ids.
    pub fn new(kept: &[u32], count: usize) -> Self {
        let mut new_ids = vec![None; count];
        kept.iter().zip(0..).for_each(|(&old, new)| new_ids[old as usize] = Some(new));
        Self(new_ids)
    }

    pub fn get(&self, old: u32) -> Option<u32> {
        *self.0.get(old as usize)?
    }

    /// Whether `old` was the id of a token that is not kept.
    fn is_dropped(&self, old: usize) -> bool {
        self.0.get(old) == Some(&None)
    }

    /// Renumbers an id in place. An id that belonged to no token is left unchanged, and still belongs to none.
    fn renumber(&self, id: &mut Value) {
        if let Some(new) = whole(id).and_then(|old| self.0.get(old)?.filter(|&new| new as usize != old)) {
            *id = new.into();
        }
    }
}

/// The token ids and prompts that the config files refer to.
#[derive(Default)]
pub(super) struct Mentions {
    settings: Vec<JsonSetting>,
    /// Text that users put before their inputs: T5's task prefixes, and sentence-transformers' prompts.
    pub prompts: Vec<String>,
}

impl Mentions {
    pub fn read(model: &Model, folder: &Path, rows: usize) -> Result<Self> {
        let (files, mut mentions) = (TokenizerFiles::new(folder), Self::default());
        for name in CONFIGS {
            let config = files.json(name)?.as_ref().map(ModelConfig::of).unwrap_or_default();
            mentions.find(name, &[], config.object(&ConfigScope::default()).unwrap_or(&Map::new()), rows);
        }
        // For fields that the config omits, the model's class has default ids, which must be renumbered too.
        for (key, value) in model.map.defaults.values() {
            let (scope, last) = ConfigScope::of(&key);
            let is_main = model.map.main_scope.outward().any(|outer| outer == scope);
            if is_main && model.settings.get(&key).is_none() && !ids_in(last, value).is_empty() {
                let keys = key.split('.').map(String::from).collect();
                mentions.settings.push((crate::folder::CONFIG.into(), keys, value.clone()));
            }
        }
        Ok(mentions)
    }

    /// Collects the ids and prompts in `object`, which is under the keys `outer` in `file`.
    fn find(&mut self, file: &str, outer: &[String], object: &Map<String, Value>, rows: usize) {
        for (key, value) in object.iter().filter(|(key, _)| ![DECODER, "label2id"].contains(&key.as_str())) {
            let keys = || [outer, std::slice::from_ref(key)].concat();
            match value {
                _ if !ids_in(key, value).is_empty() => self.settings.push((file.into(), keys(), value.clone())),
                Value::String(text) if key == "prefix" || outer == ["prompts"] => self.prompts.push(text.clone()),
                // A component whose vocabulary has a different size, such as an audio codebook, has unrelated ids.
                Value::Object(inner) if inner.get("vocab_size").and_then(whole).is_none_or(|size| size == rows) => {
                    self.find(file, &keys(), inner, rows);
                }
                _ => {}
            }
        }
    }

    /// The ids that must be kept, which may include some that belong to no token. A token that is only listed in
    /// `suppress_tokens` can be dropped.
    pub fn ids(&self, tokenizer: &JsonFile) -> Vec<usize> {
        let needed = self.settings.iter().filter(|(_, keys, _)| !is_suppression(keys));
        let mut ids: Vec<usize> = needed.flat_map(|(_, keys, value)| ids_in(last(keys), value)).collect();
        let mut processor = tokenizer.get(&["post_processor"]).unwrap_or_default();
        ids.extend(processor_ids(&mut processor).into_iter().filter_map(|id| whole(id)));
        ids.extend(tokenizer.get::<usize>(&["padding", "pad_id"]));
        ids
    }

    /// The settings that change, with their new values.
    pub fn renumbered(self, new_ids: &NewIds) -> Vec<JsonSetting> {
        let renumber = |(file, keys, old): JsonSetting| {
            let mut new = old.clone();
            if let Some(ids) = new.as_array_mut().filter(|_| is_suppression(&keys)) {
                ids.retain(|id| whole(id).is_none_or(|id| !new_ids.is_dropped(id)));
            }
            ids_in_mut(last(&keys), &mut new).into_iter().for_each(|id| new_ids.renumber(id));
            (new != old).then_some((file, keys, new))
        };
        self.settings.into_iter().filter_map(renumber).collect()
    }
}

fn last(keys: &[String]) -> &str {
    keys.last().map_or("", String::as_str)
}

fn is_suppression(keys: &[String]) -> bool {
    last(keys).ends_with("suppress_tokens")
}

/// Applies `change` to the value under `key`, if there is one. The file is touched only if the value changes.
fn edit(file: &mut JsonFile, key: &str, change: impl FnOnce(&mut Value)) {
    let Some(old) = file.get::<Value>(&[key]) else { return };
    let mut new = old.clone();
    change(&mut new);
    if new != old {
        file.set(&[key], &new);
    }
}

/// Renumbers the ids in `tokenizer.json`, except those in its `model` section.
pub(super) fn renumber_tokenizer(file: &mut JsonFile, new_ids: &NewIds) {
    edit(file, ADDED_TOKENS, |tokens| {
        let ids = tokens.as_array_mut().into_iter().flatten().filter_map(|token| token.get_mut("id"));
        ids.for_each(|id| new_ids.renumber(id));
    });
    edit(file, "post_processor", |processor| processor_ids(processor).into_iter().for_each(|id| new_ids.renumber(id)));
    edit(file, "padding", |padding| padding.get_mut("pad_id").into_iter().for_each(|id| new_ids.renumber(id)));
}

/// Renumbers the other files that list added tokens, and returns the name and new text of each that changes.
pub(super) fn renumber_listings(listings: &Listings, new_ids: &NewIds) -> Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    let moves = |id: &u32| new_ids.get(*id) != Some(*id);
    if let Some(mut file) = listings.file(CONFIG)?.filter(|_| listings.decoder.keys().any(moves)) {
        edit(&mut file, DECODER, |decoder| {
            let entries = decoder.as_object().into_iter().flatten();
            let moved = entries.filter_map(|(id, entry)| Some((new_ids.get(id.parse().ok()?)?, entry.clone())));
            *decoder = moved.map(|(id, entry)| (id.to_string(), entry)).collect();
        });
        files.push((CONFIG.into(), file.text().into()));
    }
    if listings.added.values().any(moves) {
        let ids: Value = listings.added.iter().map(|(token, &id)| (token.clone(), new_ids.get(id))).collect();
        files.push((ADDED.into(), format!("{ids:#}\n")));
    }
    Ok(files)
}
