//! Applies a request's changes to an axis that has only a size and no entries to select, such as `rank` or `image`.

use super::request::{Change, Resize};
use crate::error::{Result, bail, ensure};

impl Resize {
    /// Removes and returns the changes of the axis that goes under any of these `names`.
    pub(super) fn take_changes(&mut self, names: &[&str]) -> Vec<Change> {
        self.changes.extract_if(.., |(axis, _)| names.contains(&axis.as_str())).map(|(_, change)| change).collect()
    }
}

impl Change {
    /// The size of an axis after `changes`, given its `old` size.
    pub(super) fn size_after(changes: &[Self], axis: &str, old: usize) -> Result<usize> {
        let (multiples, sizes): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| matches!(change, Self::MultipleOf(_)));
        ensure!(
            multiples.len() <= 1 && sizes.len() <= 1,
            InvalidArgument,
            "`{axis}` is given more than one size; give it only one"
        );
        let mut size = old;
        for change in sizes.into_iter().chain(multiples) {
            size = match *change {
                Self::To(size) => size,
                Self::Grow(more) => size.saturating_add(more),
                Self::Shrink(fewer) => size.saturating_sub(fewer),
                Self::MultipleOf(0) => {
                    bail!(InvalidArgument, "`{axis}` cannot be padded to a multiple of 0; give a positive number")
                }
                Self::MultipleOf(unit) => size.checked_next_multiple_of(unit).unwrap_or(usize::MAX),
                _ => {
                    bail!(InvalidArgument, "entries of `{axis}` cannot be selected or inserted; give it a size instead")
                }
            };
        }
        Ok(size)
    }
}
