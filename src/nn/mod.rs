//! Small building blocks of neural networks.

mod activation;
mod norm;

pub use activation::{gelu, gelu_tanh, relu, silu};
pub use norm::{rms_normalize, standardize};
