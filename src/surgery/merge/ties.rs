//! Handles tied weights when an adapter changes the embedding or the output head.
//!
//! peft's merge adds both changes to the one shared tensor, which gives a different model from the one that was
//! trained. Here each gets its own values, and the two stay tied only if those values are equal.

use std::collections::BTreeMap;

use serde_json::Value;

use super::heads::has_language_head;
use crate::adapter::vocabulary::{EMBEDDINGS, PLAIN_HEADS, is_head, is_named, module_of};
use crate::adapter::{AdaptedTensor, Adapter, SavedTensor};
use crate::axis_map::model::Model;
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::config::ConfigScope;
use crate::store::header::StoredTensor;
use crate::store::text::quoted;
use crate::surgery::amendments::Amendments;
use crate::surgery::meter::CHUNK;

const TIED: &str = "tie_word_embeddings";

/// Whether `name` is the weight of a module that has one of the names `modules`.
fn is_weight_of(name: &str, modules: &[&str]) -> bool {
    name.ends_with(".weight") && is_named(module_of(name), modules)
}

fn is_head_weight(name: &str) -> bool {
    name.ends_with(".weight") && is_head(module_of(name))
}

/// Removes the embedding and every tensor tied to it from `targets`, and returns the merged tensors to store for them.
pub(super) fn merge_tied(
    model: &Model,
    adapter: &Adapter,
    targets: &mut BTreeMap<String, AdaptedTensor>,
    merge: impl Fn(&str, &AdaptedTensor, Option<&StoredTensor>) -> Result<StoredTensor>,
    amendments: &mut Amendments,
) -> Result<Vec<StoredTensor>> {
    let stored = || model.weights.tensors().map(|stored| stored.entry.name.as_str());
    let embedding = EMBEDDINGS.iter().find_map(|module| stored().find(|name| is_weight_of(name, &[module])));
    let Some(table) = embedding.and_then(|name| model.weights.get(name)) else { return Ok(Vec::new()) };
    let embedding = table.entry.name.as_str();
    if !targets.keys().any(|name| is_head_weight(name) || is_weight_of(name, &EMBEDDINGS)) {
        return Ok(Vec::new());
    }

    let scopes = model.settings.text_scopes(&ConfigScope::default());
    let says = |tied: bool| scopes.iter().any(|scope| model.settings.get(&scope.key(TIED)) == Some(&Value::Bool(tied)));
    // A vision-language model ties its head if either the outer config or the text config says so.
    let mut is_untied = says(false) && !says(true);
    // A stored head that differs from the embedding is not tied, whatever the config or its defaults say.
    for head in model.weights.tensors().filter(|tensor| is_head_weight(&tensor.entry.name)) {
        is_untied = is_untied || !are_equal(table, head)?;
    }
    let has_head = has_language_head(model, adapter) || targets.keys().any(|name| is_head_weight(name));
    let has_tied_head = has_head && !is_untied;

    // Collect the other names of the embedding. In an encoder-decoder, each stack has one for `shared`.
    let is_shared = is_weight_of(embedding, &["shared"]);
    let is_tied =
        |name: &str| (has_tied_head && is_head_weight(name)) || (is_shared && is_weight_of(name, &EMBEDDINGS));
    let mut tied_names: Vec<String> =
        stored().map(String::from).chain(targets.keys().cloned()).filter(|name| is_tied(name)).collect();
    if has_tied_head && !tied_names.iter().any(|name| is_head_weight(name)) {
        let is_neox = is_weight_of(embedding, &["embed_in"]);
        tied_names.push(format!("{}.weight", PLAIN_HEADS[usize::from(is_neox)]));
    }
    tied_names.sort();
    tied_names.dedup();
    tied_names.retain(|name| name != embedding);
    let names = [embedding].into_iter().chain(tied_names.iter().map(String::as_str));
    let members: Vec<(&str, Option<AdaptedTensor>)> = names.map(|name| (name, targets.remove(name))).collect();
    if members.iter().all(|(_, target)| target.is_none()) {
        return Ok(Vec::new());
    }

    // A change to the shared tensor itself applies under all of its names.
    let member_targets = || members.iter().filter_map(|(_, target)| *target);
    let original =
        SavedTensor { copy: None, original: member_targets().find_map(|target| target.saved?.original.clone()) };
    let tokens = member_targets().find_map(|target| target.module.filter(|module| module.lora.is_none()));
    let mut values = Vec::new();
    for (name, target) in &members {
        let direct = target.unwrap_or_default();
        let saved = direct.saved.or(original.in_use().map(|_| &original));
        let target = AdaptedTensor { saved, module: direct.module.or(tokens), ..direct };
        values.push(merge(name, &target, model.weights.get(name).or(Some(table)))?);
    }

    // If the merged tensors are all equal, they stay tied, and only the names that the base model stores are written.
    let mut differing = None;
    for (number, value) in values.iter().enumerate().skip(1) {
        if differing.is_none() && !are_equal(&values[0], value)? {
            differing = Some(number);
        }
    }
    let Some(differing) = differing else {
        values.retain(|value| model.weights.get(&value.entry.name).is_some());
        return Ok(values);
    };

    // Otherwise the head must be untied.
    let other = values[differing].entry.name.clone();
    let is_masked_lm = stored().any(|name| name.ends_with(".bias") && is_head(module_of(name)));
    ensure!(
        values.len() == 2 && !is_shared && !is_masked_lm && is_weight_of(&other, &PLAIN_HEADS),
        Checkpoint,
        "the adapter gives {} and {} different values, but the model ties these weights, and only the `lm_head` of a \
         decoder-only model can be untied; use this adapter without merging it",
        quoted(embedding),
        quoted(&other)
    );
    // Older vision-language checkpoints store the language model, including its head, under a prefix.
    if embedding.starts_with("language_model.") && model.weights.get(&other).is_none() {
        values[1].entry.name = "language_model.lm_head.weight".into();
    }
    scopes.iter().for_each(|scope| amendments.set(CONFIG, &scope.key(TIED), false));
    amendments.report.notes.push(format!(
        "the adapter makes {} differ from the embedding, so the two are no longer tied",
        quoted(&values[1].entry.name)
    ));
    Ok(values)
}

/// Whether two tensors have the same dtype, shape and bytes.
fn are_equal(first: &StoredTensor, second: &StoredTensor) -> Result<bool> {
    let len = first.data.len();
    if (first.entry.dtype, &first.entry.shape) != (second.entry.dtype, &second.entry.shape) {
        return Ok(false);
    }
    for start in (0..len).step_by(CHUNK as usize) {
        let [ours, theirs] = [first, second].map(|tensor| tensor.data.part(start, CHUNK.min(len - start)).read());
        if ours? != theirs? {
            return Ok(false);
        }
    }
    Ok(true)
}
