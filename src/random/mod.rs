//! Random arrays, computed on the device from explicit keys. The same key gives the same numbers as in JAX.
//!
//! ```
//! # use axtree::prelude::*;
//! let [weights_key, dropout_key] = Key::new(0).split()?;
//! let weights = random::normal(&weights_key, [("in", 3), ("out", 2)], DType::F32)?;
//! let keep = random::bernoulli(&dropout_key, [("out", 2)], 0.9)?;
//! assert_eq!(format!("{weights:?} {keep:?}"), "f32[in=3, out=2] bool[out=2]");
//!
//! // Drawing again with the same key repeats the numbers.
//! assert_eq!(random::normal(&weights_key, weights.axes(), DType::F32)?.to_host()?, weights.to_host()?);
//! # Ok::<(), axtree::Error>(())
//! ```
//!
//! A key with axes holds one key for each of their entries, and a sample drawn from it has those axes first.
//!
//! Every function here that takes axes returns an [`Axis`](crate::ErrorKind::Axis) error if a name is repeated, or is
//! also an axis of the key.

mod key;
mod sample;
mod threefry;

pub use key::Key;
pub use sample::{bernoulli, bits, categorical, normal, permutation, randint, truncated_normal, uniform};
