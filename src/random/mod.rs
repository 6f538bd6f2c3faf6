//! Random arrays from explicit keys, computed on the device. A key gives the numbers that it gives
//! in JAX.
//!
//! ```
//! use axtree::prelude::*;
//!
//! let [weights, dropout] = Key::new(0).split()?;
//! let w = random::normal(&weights, [("in", 3), ("out", 2)], DType::F32)?;
//! let keep = random::bernoulli(&dropout, [("out", 2)], 0.9)?;
//! # Ok::<(), axtree::Error>(())
//! ```
//!
//! A key with axes is one key for each of their entries, and its samples have those axes first.

mod key;
mod sample;
mod threefry;

pub use key::Key;
pub use sample::{bernoulli, bits, categorical, normal, permutation, randint, truncated_normal, uniform};
