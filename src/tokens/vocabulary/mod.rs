//! The model inside a tokenizer, as data that can be cut down and extended.
//!
//! The `tokenizers` crate can neither change a model nor tell which merges a word passed through, and it takes over a
//! second to load a large one. So the model is read here, and the crate does all that comes before and after it.

mod files;
mod model;
mod sentencepiece;
mod split;

pub(super) use files::{Companions, processor_ids};
pub(super) use model::{TokenizerKind, Vocabulary};
pub(super) use sentencepiece::SentencePiece;
