//! The files of a model folder that make up its tokenizer.

mod files;
mod ids;
#[cfg(feature = "tokens")]
mod listings;

pub(crate) use files::TokenizerFiles;
#[cfg(feature = "tokens")]
pub(crate) use files::{ADDED, ADDED_TOKENS, DECODER};
#[cfg(feature = "tokens")]
pub(crate) use listings::{Entry, Listings, SPECIAL_LISTS, SPECIAL_MAP, damaged};
pub(crate) use {
    files::{CONFIG, TOKENIZER},
    ids::last_ids,
};
