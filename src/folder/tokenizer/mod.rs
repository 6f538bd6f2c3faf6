//! The files of a model folder that make up its tokenizer.

mod config_ids;
mod files;
mod ids;
#[cfg(feature = "tokens")]
mod listings;

#[cfg(feature = "tokens")]
pub(crate) use config_ids::ids_in_mut;
pub(crate) use config_ids::{GENERATION_CONFIG, ids_in};
pub(crate) use files::TokenizerFiles;
#[cfg(feature = "tokens")]
pub(crate) use files::{ADDED, ADDED_TOKENS, DECODER};
#[cfg(feature = "tokens")]
pub(crate) use listings::{AddedTokenEntry, Listings, SPECIAL_LISTS, SPECIAL_MAP, damaged};
pub(crate) use {
    files::{CONFIG, TOKENIZER},
    ids::last_ids,
};
