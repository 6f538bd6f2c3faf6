//! The intermediate representation (IR) of all computation. It plays the role of JAX's jaxpr.
//!
//! A [`Graph`] is a list of [`Equation`]s, each of which applies a [`Primitive`] to earlier variables. Control-flow
//! primitives contain subgraphs. Primitives refer to axes by name, and only lowering deals with their positions.
//!
//! Start with `primitive.rs` for the data types, and `shape.rs` for the rules that validate operands and infer result
//! types. Nothing in this module executes a graph.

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
