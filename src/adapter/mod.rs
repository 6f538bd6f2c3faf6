//! peft's LoRA adapters: reading their files, and computing the tensors for merging or growing one.

pub(crate) mod linking;
pub(crate) mod merged;
pub(crate) mod padding;
mod parts;
pub(crate) mod rank;
mod settings;
pub(crate) mod vocabulary;

pub(crate) use parts::{AdaptedTensor, Adapter, SavedTensor};
