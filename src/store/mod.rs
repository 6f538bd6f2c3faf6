//! Bytes on disk: safetensors, shards, JSON that is edited in place, and atomic output.

pub(crate) mod format;
mod handle;
pub(crate) mod header;
pub(crate) mod json;
pub(crate) mod native;
pub(crate) mod output;
pub(crate) mod replace;
pub(crate) mod span;
pub(crate) mod stamp;
pub(crate) mod text;
pub(crate) mod weights;
