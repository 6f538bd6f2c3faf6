//! New tokens for a model, and trigger words that stand for learned vectors.
//!
//! [`add_tokens`] writes a model whose tokenizer and weights both have new tokens.
//! A [`Trigger`] gives one word several slots in a prompt, as textual inversion and soft prompts
//! need, and leaves the model and its tokenizer as they are.

mod add;
mod chat;
mod tokenizer;
mod trigger;

pub use add::{AddTokens, AddTokensReport, Init, NewToken, SkipReason, Skipped, add_tokens, parse_list};
pub use tokenizer::Tokenizer;
pub use trigger::{Batch, Caption, Placeholder, Prompt, Trigger, TriggerOptions};
