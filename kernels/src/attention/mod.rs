//! Flash attention: it holds only one tile of scores at a time, and skips the tiles that are masked for every query.
//!
//! Each SIMD lane holds a different query. So the softmax needs no reduction across lanes, and the keys and values
//! need no packing.

mod backward;
mod block;
mod forward;
#[cfg(test)]
mod tests;

pub use backward::{Gradients, Saved, backward};
pub use block::{Attention, FEATURE_STEP};
pub use forward::forward;
