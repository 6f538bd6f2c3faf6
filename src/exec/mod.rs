//! Turns a graph into a running program.
//!
//! A [`Program`] is a graph without the outputs that merely forward an input (`interface.rs`). For each placement of
//! the inputs, it builds a launch plan (`plan.rs`), which chooses the shardings of the results (`placing.rs`), aliases
//! donated inputs to results, and lowers the graph (`code.rs`). The first launch of a plan compiles it. When a program
//! spans several hosts, they first check that they are all launching the same thing (`announcement.rs`).

mod announcement;
mod array;
mod code;
mod interface;
mod placing;
mod plan;
mod program;

pub(crate) use array::{Array, ArrayData};
pub(crate) use placing::output_placements;
pub(crate) use program::Program;
