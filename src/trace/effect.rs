//! Recording prints and checks.

use std::sync::Arc;

use super::stack::apply;
use super::value::NamedArray;
use crate::axis::Axis;
use crate::effects::current_checks;
use crate::error::Result;
use crate::ir::{Action, Effect, Primitive};

/// Records a print or a check of `values`, or runs it immediately if no trace is open.
pub(crate) fn effect(action: Action, values: &[&NamedArray]) -> Result<()> {
    apply(Primitive::Effect(Arc::new(Effect { action, mapped: Vec::new() })), values).map(drop)
}

impl NamedArray {
    /// If index checks are enabled, checks that `start..start + len` is within `axis` for every element `start` of this
    /// array.
    pub(crate) fn check_in_range(&self, axis: Axis, len: usize) -> Result<()> {
        if current_checks()?.indices() { effect(Action::InRange { axis, len }, &[self]) } else { Ok(()) }
    }
}
