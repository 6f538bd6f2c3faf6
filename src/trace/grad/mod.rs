//! Automatic differentiation.
//!
//! Reverse mode (`reverse.rs`) replays a graph, and then applies each equation's VJP rule (`rules.rs`) from last to
//! first. The cotangents that are given for the graph's outputs are called seeds. Forward mode (`forward.rs`)
//! transposes the same rules, so each primitive needs only one.
//!
//! The rules emit ordinary primitives, so a derivative can be batched, compiled or differentiated again.

mod cotangents;
mod forward;
mod linalg;
mod loops;
mod reverse;
mod rules;
mod selecting;
mod split;
mod windows;

pub(crate) use forward::push_forward;
pub(crate) use reverse::pull_back;
pub(crate) use split::Backward;
