//! A tokenizer's base vocabulary (the `model` section of `tokenizer.json`), as data that can be trimmed and extended.
//! Its entries are called pieces, to distinguish them from added tokens.
//!
//! The `tokenizers` crate cannot modify a model or report which merges a word went through, and it takes over a second
//! to load a large one. We therefore read the model ourselves, and leave all the steps before and after it to the
//! crate.

mod files;
mod model;
mod sentencepiece;
mod split;

pub(super) use files::{CompanionFiles, processor_ids};
pub(super) use model::{TokenizerKind, Vocabulary};
pub(super) use sentencepiece::SentencePiece;
