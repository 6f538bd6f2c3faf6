//! A graph becomes a program: its results are placed, its inputs are donated, and it is launched.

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
