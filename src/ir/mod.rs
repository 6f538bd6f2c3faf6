//! The small language in which all computation is written down: graphs, primitives and shape rules.
//!
//! Its primitives speak axis names; only lowering knows positions. Nothing here runs.

mod graph;
mod names;
mod primitive;
mod shape;

pub use names::all_primitives;
pub(crate) use primitive::{
    Binary, Compare, Control, Graph, Loop, Primitive, Reduction, Scan, ScatterMode, Step, Unary,
};
pub(crate) use shape::replaced;
