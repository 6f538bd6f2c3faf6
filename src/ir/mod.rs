//! The small language in which all computation is written down: graphs, primitives and shape rules.
//!
//! Its primitives speak axis names; only lowering knows positions. Nothing here runs.

mod attention;
mod effect;
mod effectful;
mod flops;
mod graph;
mod linalg;
mod names;
mod primitive;
mod product;
mod shape;
mod window;

pub(crate) use attention::{Attend, AttentionOperands};
pub(crate) use effect::{Action, Effect};
pub use linalg::Triangle;
pub(crate) use linalg::{Linalg, Matrix};
pub use names::all_primitives;
pub use primitive::RematPolicy;
pub(crate) use primitive::{
    Binary, Compare, Control, CustomVjp, Equation, Graph, ListOperation, Primitive, Reduction, Scan, ScanSettings,
    ScatterMode, Unary, While,
};
pub use product::Precision;
pub(crate) use product::Product;
pub(crate) use shape::{check_factors, replaced};
pub(crate) use window::{Convolution, Margin, PoolWindow, Pooling, Slide, extent};
