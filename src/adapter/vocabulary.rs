//! Finds the adapter tensors that have the vocabulary axis. An adapter has no model config, so this relies on their
//! names.

use super::parts::{Adapter, model_name, split_part};
use crate::axis_map::pattern::is_in_layer;
use crate::error::{Result, ensure};
use crate::store::header::TensorHeader;
use crate::store::text::quoted;

/// The module names of input embeddings. If a model has several, the others are tied to the one that is listed first.
pub(crate) const EMBEDDINGS: [&str; 7] =
    ["shared", "embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings", "token_embedding"];
/// Output heads that consist of a single matrix, and so can be untied from the embedding.
pub(crate) const PLAIN_HEADS: [&str; 2] = ["lm_head", "embed_out"];
const OTHER_HEADS: [&str; 6] =
    ["lm_head.decoder", "predictions.decoder", "predictions", "vocab_projector", "proj_out", "generator_lm_head"];

/// Whether a module is outside the layers, and its name ends with one of `endings` as whole segments.
pub(crate) fn is_named(module: &str, endings: &[&str]) -> bool {
    let ends_with =
        |ending: &&str| module.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    endings.iter().any(ends_with) && !is_in_layer(module)
}

pub(crate) fn is_head(module: &str) -> bool {
    // ModernBERT's output head is just called `decoder`.
    is_named(module, &PLAIN_HEADS) || is_named(module, &OTHER_HEADS) || module == "decoder"
}

/// The name of the module that a tensor belongs to.
pub(crate) fn module_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or("", |(module, _)| module)
}

/// The index of the vocabulary dimension in an adapter's tensor, if it has one.
fn dimension(entry: &TensorHeader) -> Option<usize> {
    let name = model_name(&entry.name);
    let (module, part) = split_part(&name).or_else(|| name.rsplit_once('.'))?;
    let dimension = match part {
        "weight" | "bias" if is_named(module, &EMBEDDINGS) || is_head(module) => 0,
        "lora_embedding_A" if is_named(module, &EMBEDDINGS) => 1,
        _ if is_head(module) && (part.starts_with("lora_B.") || part.starts_with("lora_magnitude_vector")) => 0,
        _ => return None,
    };
    (dimension < entry.shape.len()).then_some(dimension)
}

/// The tensors that have the vocabulary axis, each with the index of that dimension.
pub(crate) fn holders(adapter: &Adapter) -> impl Iterator<Item = (&TensorHeader, usize)> {
    adapter.weights.tensors().filter_map(|stored| Some((&stored.entry, dimension(&stored.entry)?)))
}

/// The size of the vocabulary that the adapter was trained with, if any of its tensors shows it.
pub(crate) fn size(adapter: &Adapter) -> Result<Option<usize>> {
    let mut sizes = holders(adapter).map(|(entry, dimension)| (entry.shape[dimension], &entry.name));
    let Some((size, first)) = sizes.next() else { return Ok(None) };
    for (other_size, other) in sizes {
        ensure!(
            other_size == size,
            Checkpoint,
            "the adapter's tensors disagree about the vocabulary size: {} has {size} tokens, but {} has {other_size}",
            quoted(first),
            quoted(other)
        );
    }
    Ok(Some(size))
}
