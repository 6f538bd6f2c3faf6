//! What a model folder holds beside its weights.

pub(crate) mod config;
pub(crate) mod contents;
pub(crate) mod files;
pub(crate) mod packing;
pub(crate) mod tokenizer;

pub(crate) const CONFIG: &str = "config.json";
