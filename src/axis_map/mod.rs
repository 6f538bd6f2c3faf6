//! The format of axis maps, the maps that are built in, and naming a checkpoint's dimensions by them.
//!
//! A map's text becomes sections (`source`), those become the rules for one config (`resolve`), and the rules name
//! the tensors of a `model`.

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
