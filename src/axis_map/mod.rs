//! Axis maps: their format, the built-in maps, and using them to name a checkpoint's dimensions.
//!
//! `source` parses a map's text into sections. `resolve` merges the sections into the rules for one config. `model`
//! applies those rules to a checkpoint's tensors.

mod axis_rule;
mod check;
mod dimension;
mod draft;
mod entry;
mod folding;
mod format1;
pub(crate) mod formula;
pub(crate) mod inspect;
mod library;
mod map;
pub(crate) mod model;
mod nearest;
pub(crate) mod outline;
pub(crate) mod pattern;
mod resolve;
mod rules;
mod setting_rule;
mod size_keys;
mod source;
mod tensor_rule;

pub(crate) use axis_rule::{AxisRule, Filling, Role, Sinusoid};
pub(crate) use dimension::SizedFactor;
pub use map::AxisMap;
pub(crate) use rules::{AxisSizes, FormulaInputs};
pub(crate) use setting_rule::{Indexes, Invariant, SettingKind, SettingRule};
pub(crate) use tensor_rule::{Epsilon, FixedTensor, Norm, NormKind, NormPlace, Tie};
