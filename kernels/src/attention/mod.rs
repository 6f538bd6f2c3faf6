//! Attention in tiles, which never holds more than one tile of scores, and skips those that no query sees.
//!
//! A block of queries lies across the lanes of the vectors. So the softmax needs no sum within a vector,
//! and the keys and values are read where they are.

mod backward;
mod block;
mod forward;
#[cfg(test)]
mod tests;

pub use backward::{Gradients, Saved, backward};
pub use block::{Attention, FEATURE_STEP};
pub use forward::forward;
