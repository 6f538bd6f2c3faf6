//! Optimizers, for any tree or [`Part`](crate::Part) of parameters.
//!
//! [`Sgd`], [`Adam`], [`Lion`], [`Muon`] and [`Adafactor`] hold an optimizer's settings, and [`Settings`] does the same
//! for a custom [`Rule`]. Their `init` method returns an [`Optimizer`], a tree that holds the optimizer state. A
//! [`Recipe`] applies different rules to different [`Group`]s of parameters, and adds gradient accumulation, a moving
//! average of the weights, and loss scaling.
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

mod accumulate;
mod clip;
mod config;
mod descent;
mod guard;
mod plan;
mod recipe;
mod rule;
mod rules;
mod schedule;
mod settings;
mod state;
mod state_trees;

pub use clip::{clip_by_global_norm, global_norm};
pub use recipe::{Group, Recipe};
pub use rule::{Rule, Step};
pub use rules::{Adafactor, Adam, Lion, Muon, Sgd};
pub use schedule::Schedule;
pub use settings::Settings;
pub use state::Optimizer;
