//! The files of a model folder other than its weights: the config, the tokenizer and side files.

pub(crate) mod config;
pub(crate) mod contents;
pub(crate) mod files;
pub(crate) mod packing;
pub(crate) mod tokenizer;

pub(crate) const CONFIG: &str = "config.json";
