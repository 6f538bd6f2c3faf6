//! Small building blocks of neural networks.
//!
//! Layers are trees. Each knows the names of the axes that it works on and passes all others
//! through, so none needs to be told about batches or positions. None holds a size, so all follow
//! [`resize_axis`](crate::resize_axis).

mod activation;
mod attention;
mod blocked_loss;
mod dropout;
mod embedding;
mod linear;
mod loss;
mod norm;
mod rotary;

pub use activation::{gelu, gelu_tanh, relu, silu};
pub use attention::{Attention, causal_mask};
pub use blocked_loss::blocked_cross_entropy;
pub use dropout::dropout;
pub use embedding::Embedding;
pub use linear::Linear;
pub use loss::cross_entropy;
pub use norm::{LayerNorm, RmsNorm, rms_normalize, standardize};
pub use rotary::Rotary;
