//! [`NamedArray`], tracing, and the transforms that work on graphs.
//!
//! Every array operation ends in `stack::apply`. If a [`Trace`] is open on this thread, `apply` records an equation in
//! it and returns tracers. Otherwise, it runs a graph of that one equation immediately (`eager.rs`). Unlike in JAX, the
//! open trace records every operation, and only the innermost trace sees it.
//!
//! Transforms work in two stages. They first trace the user's function to a graph. Then they replay that graph into the
//! enclosing trace, applying a rule to each equation: a batching rule for `vmap` (`batch.rs`), or a VJP rule for
//! derivatives (`grad/`).

mod batch;
mod batch_control;
mod build;
mod control;
mod eager;
mod effect;
mod grad;
mod innermost;
mod matrix;
mod moving;
mod precision;
mod stack;
mod value;

pub(crate) use batch::batch;
pub(crate) use build::{barrier, concatenate, constant, iota};
pub(crate) use control::{attention, custom_vjp, on_lists, remat, scan, switch, traced, types_of, while_loop};
pub(crate) use eager::{run_program, run_watched};
pub(crate) use effect::effect;
pub(crate) use grad::{Backward, pull_back, push_forward};
pub(crate) use innermost::{innermost, is_tracing};
pub(crate) use precision::current_precision;
pub use precision::with_precision;
pub use stack::Arrays;
pub(crate) use stack::{Closure, Nesting, Trace, fused, only_shapes_matter, producer};
pub use value::NamedArray;
