//! Layers, losses and other building blocks of neural networks.
//!
//! Every layer is a tree. A layer knows the names of the axes that it works on and passes all other axes through, so it
//! needs no `vmap` over batches or positions. It reads its sizes from its weights, so it keeps working after
//! [`resize_axis`](crate::resize_axis).

mod activation;
mod attention;
mod batch_norm;
mod blocked_loss;
mod conv;
mod dropout;
mod embedding;
mod experts;
mod init;
mod linear;
mod loss;
mod norm;
mod pool;
mod rotary;
mod sampling;

pub use activation::{gelu, gelu_tanh, relu, silu};
pub use attention::{Attention, causal_mask};
pub use batch_norm::BatchNorm;
pub use blocked_loss::blocked_cross_entropy;
pub use conv::{Conv, ConvTranspose};
pub use dropout::dropout;
pub use embedding::Embedding;
pub use experts::{MixtureOfExperts, Routing};
pub use init::Init;
pub use linear::Linear;
pub use loss::cross_entropy;
pub use norm::{GroupNorm, LayerNorm, RmsNorm, rms_normalize, standardize};
pub use pool::Pool;
pub use rotary::Rotary;
pub use sampling::Sampler;
