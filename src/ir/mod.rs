//! The small language in which all computation is written down.
//!
//! Its primitives speak axis names; only lowering knows positions. An operation is recorded if a
//! trace is open on this thread, and is otherwise run as a graph of one step.

mod batch;
mod build;
mod eager;
mod grad;
mod graph;
mod lower;
mod placing;
mod plan;
mod primitive;
mod program;
mod shape;
mod trace;
mod value;

pub(crate) use batch::batch;
pub(crate) use build::{concatenate, constant, iota, remat, scan};
pub(crate) use grad::pull_back;
pub(crate) use primitive::{Binary, Compare, Loop, Reduction, ScatterMode, Unary};
pub(crate) use program::Program;
pub use trace::Arrays;
pub(crate) use trace::{Closure, Trace, fused, is_tracing};
pub use value::NamedArray;
