//! Optimizers, for any tree or [`Part`](crate::Part).
//!
//! [`Sgd`] and [`Adam`] are settings. Their `init` gives an [`Optimizer`], which is a tree.
//!
//! ```
//! use axtree::optim::{Adam, Optimizer};
//! use axtree::prelude::*;
//!
//! let mut weights = NamedArray::ones([("embed", 4)], DType::F32)?;
//! let mut optimizer = Adam::new(0.1).weight_decay(0.01).clip_norm(1.0).init(&weights)?;
//! let step = jit(|weights: &mut NamedArray, optimizer: &mut Optimizer| {
//!     let (loss, grads) = value_and_grad(&*weights, |w| w.square()?.sum(..))?;
//!     optimizer.update(weights, &grads)?;
//!     Ok(loss)
//! });
//! let first = step.call(&mut weights, &mut optimizer)?.item::<f32>()?;
//! optimizer.set_learning_rate(0.05)?;
//! assert!(step.call(&mut weights, &mut optimizer)?.item::<f32>()? < first);
//! assert_eq!(step.traces(), 1);
//! # Ok::<(), axtree::Error>(())
//! ```

mod clip;
mod common;
mod rule;
mod settings;
mod state;

pub use clip::{clip_by_global_norm, global_norm};
pub use settings::{Adam, Sgd};
pub use state::Optimizer;
