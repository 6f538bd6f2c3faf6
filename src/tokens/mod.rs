//! New tokens for a model, and trigger words that stand for learned vectors.
//!
//! A [`Trigger`] gives one word several slots in a prompt, as textual inversion and soft prompts
//! need, and leaves the model and its tokenizer as they are.

mod chat;
mod listings;
mod tokenizer;
mod trigger;

pub use tokenizer::Tokenizer;
pub use trigger::{Batch, Caption, Placeholder, Prompt, Trigger, TriggerOptions};
