//! GPT-2, Llama and ResNet, written with the library's public API. The examples, tests and benchmarks share them.

// Each program uses only some of these items.
#![allow(dead_code, unused_imports)]

mod cache;
mod config;
mod decoder;
mod gpt2;
mod greedy;
mod llama;
mod platform;
mod resnet;
mod rope;

use axtree::cast_floats;
use axtree::nn::{self, Embedding};
use axtree::prelude::*;

pub use cache::Cache;
pub use config::Config;
pub use decoder::{DecodeOptions, Decoder, STEPS_PER_CALL};
pub use gpt2::{Gpt2, Gpt2Config};
pub use greedy::Greedy;
pub use llama::{Llama, LlamaConfig};
pub use platform::Storage;
pub use resnet::{ResNet, ResNetConfig};

/// The loss computes the logits in blocks of about this many elements, to bound its memory.
const LOGITS_PER_BLOCK: usize = 1 << 25;

/// A causal language model. Token ids have a `position` axis. Any other axes, such as `batch`, are carried through.
pub trait LanguageModel: Tree + Clone {
    /// The embeddings of `ids`, along `embed`. Replace some of them to make a soft prompt.
    fn embed(&self, ids: &NamedArray) -> Result<NamedArray>;

    /// The final hidden states for the input embeddings. With a cache, the inputs continue the cached text, and their
    /// keys and values are appended to the cache.
    fn hidden(&self, inputs: &NamedArray, cache: Option<&mut Cache>) -> Result<NamedArray>;

    /// The LM head: the embedding table that turns hidden states into logits.
    fn output(&self) -> &Embedding;

    /// The same model, with separate arrays for each layer instead of a stack.
    fn separate_layers(self) -> Result<Self>;

    /// An empty KV cache for `capacity` positions.
    fn cache(&self, capacity: usize) -> Result<Cache>;

    /// The same model, with the dtype and the form of layers that `storage` specifies.
    fn stored_as(&self, storage: Storage) -> Result<Self> {
        let model = cast_floats(self, storage.dtype)?;
        if storage.is_separate { model.separate_layers() } else { Ok(model) }
    }

    /// The logits of hidden states, along `vocab`.
    fn unembed(&self, hidden: &NamedArray) -> Result<NamedArray> {
        self.output().unembed(hidden)
    }

    /// The next-token logits at every position of `ids`.
    fn logits(&self, ids: &NamedArray) -> Result<NamedArray> {
        self.unembed(&self.hidden(&self.embed(ids)?, None)?)
    }

    /// The next-token logits after the last of `ids`, in f32. `ids` continue the cached text, and are appended to
    /// `cache`.
    fn next_logits(&self, ids: &NamedArray, cache: &mut Cache) -> Result<NamedArray> {
        let last = ids.axis("position")?.size().saturating_sub(1);
        let hidden = self.hidden(&self.embed(ids)?, Some(cache))?.take("position", last)?;
        // Compute the logits in f32: GPT-2's are near -100, where bf16 values are 0.5 apart.
        hidden.dot_as(&self.output().weight, "embed", DType::F32)
    }

    /// The mean cross-entropy of predicting each token, except the first, from the tokens before it.
    fn loss(&self, ids: &NamedArray) -> Result<NamedArray> {
        let last = ids.axis("position")?.size().saturating_sub(1);
        let hidden = self.hidden(&self.embed(&ids.slice("position", ..last)?)?, None)?;
        let targets = ids.slice("position", 1..)?;
        let block = ("vocab", (LOGITS_PER_BLOCK / targets.size().max(1)).max(1024));
        nn::blocked_cross_entropy(&hidden, &self.output().weight, block, &targets)?.mean(..)
    }
}
