//! GPT-2 and Llama, written as a user of the library would write them. The examples and the
//! benchmarks share them.

// Each program uses only a part.
#![allow(dead_code, unused_imports)]

mod cache;
mod config;
mod gpt2;
mod greedy;
mod llama;

use axtree::nn;
use axtree::prelude::*;

pub use cache::Cache;
pub use config::Config;
pub use gpt2::{Gpt2, Gpt2Config};
pub use greedy::Greedy;
pub use llama::{Llama, LlamaConfig};

/// A causal language model. Ids have the axis `position`; any other axes, such as `batch`, pass through.
pub trait LanguageModel: Tree + Clone {
    /// The vectors of `ids`, along `embed`. Change some of them to make a soft prompt.
    fn embed(&self, ids: &NamedArray) -> Result<NamedArray>;

    /// The last hidden states for these input vectors. With a cache they follow what it holds, and are added to it.
    fn hidden(&self, inputs: &NamedArray, cache: Option<&mut Cache>) -> Result<NamedArray>;

    /// The logits of hidden states, along `vocab`.
    fn unembed(&self, hidden: &NamedArray) -> Result<NamedArray>;

    /// An empty cache with room for `capacity` positions.
    fn cache(&self, capacity: usize) -> Result<Cache>;

    /// The logits of the token after each of `ids`.
    fn logits(&self, ids: &NamedArray) -> Result<NamedArray> {
        self.unembed(&self.hidden(&self.embed(ids)?, None)?)
    }

    /// The mean cross-entropy of each token but the first, given those before it.
    fn loss(&self, ids: &NamedArray) -> Result<NamedArray> {
        let last = ids.axis("position")?.size().saturating_sub(1);
        let logits = self.logits(&ids.slice("position", ..last)?)?;
        nn::cross_entropy(&logits, "vocab", &ids.slice("position", 1..)?)?.mean(..)
    }
}
