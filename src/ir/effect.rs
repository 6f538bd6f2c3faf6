//! Effects: equations that print or check their operands, and have no results.

use crate::axis::{Axis, Name};

/// A print or a check.
///
/// Its operands are the values to print or check, followed by any number of boolean guards. Under `vmap`, a branch or
/// loop body runs for the whole batch, and a guard is false for the batch entries that should not have run it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Effect {
    pub action: Action,
    /// For each enclosing `vmap`, innermost first: the private name of its axis, and the name that the user gave.
    pub mapped: Vec<(Name, Name)>,
}

/// What an effect does with its values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// Prints each value under its label. If there are no values, prints only the `title`.
    Print { title: String, labels: Vec<String> },
    /// Fails with this message unless every element of the value is true.
    Check(String),
    /// Fails unless `start..start + len` is within `axis` for every element `start` of the value.
    InRange { axis: Axis, len: usize },
}

impl Effect {
    /// The number of value operands, which come before the guards.
    pub fn values(&self) -> usize {
        match &self.action {
            Action::Print { labels, .. } => labels.len(),
            Action::Check(_) | Action::InRange { .. } => 1,
        }
    }

    /// The user's name for an axis, which differs from `name` only for the private axis of a `vmap`.
    pub fn public_name(&self, name: Name) -> Name {
        self.mapped.iter().rev().find(|&&(private, _)| private == name).map_or(name, |&(_, public)| public)
    }
}
