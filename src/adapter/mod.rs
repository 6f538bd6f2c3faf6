//! peft's LoRA adapters: what their files hold, and the tensors that merging or growing one makes.

pub(crate) mod linking;
pub(crate) mod merged;
pub(crate) mod padding;
mod parts;
pub(crate) mod rank;
mod settings;
pub(crate) mod vocabulary;

pub(crate) use parts::{AdaptedTensor, Adapter, SavedTensor};
