//! The format of axis maps, the maps that are built in, and naming a checkpoint's dimensions by them.

mod draft;
mod formula;
pub(crate) mod inspect;
mod map;
pub(crate) mod model;
pub(crate) mod pattern;
mod rules;

pub use map::AxisMap;
pub(crate) use rules::{AxisRule, Buffer, Factor, Filling, Rule};
