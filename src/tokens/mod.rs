//! Adding tokens to a model, trimming its vocabulary, and binding trigger words to learned vectors.
//!
//! [`add_tokens`] writes a copy of a model with new tokens in both the tokenizer and the weights. [`trim()`] writes a
//! copy that has only the tokens that a corpus uses.
//!
//! A [`Trigger`] expands one word to several slots in a prompt, as textual inversion and soft prompts need. It does not
//! change the model or its tokenizer.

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
