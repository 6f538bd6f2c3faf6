//! More or fewer tokens for a model, and trigger words that stand for learned vectors.
//!
//! [`add_tokens`] writes a model whose tokenizer and weights both have new tokens, and [`trim()`] one that has only
//! the tokens that a corpus uses.
//! A [`Trigger`] gives one word several slots in a prompt, as textual inversion and soft prompts
//! need, and leaves the model and its tokenizer as they are.

pub(crate) mod add;
mod chat;
mod tokenizer;
mod trigger;
mod trim;
mod vocabulary;

pub use add::{
    AddTokens, AddTokensReport, Init, NewToken, RoundTripFailure, SkipReason, Skipped, TokenRole, add_tokens,
    parse_list,
};
pub use tokenizer::Tokenizer;
pub use trigger::{Batch, Caption, Placeholder, Prompt, Trigger, TriggerOptions};
pub use trim::{CorpusLength, Trim, TrimReport, trim};
