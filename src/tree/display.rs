//! Printing a tree as a table of its leaves.

use std::fmt;

use super::flatten::tree_leaves_with_paths;
use super::visit::TreeDisplay;
use crate::axis::Type;

/// Formats a byte count in binary units, as in `1.5 KiB`.
pub(crate) fn human_bytes(bytes: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power as usize - 1]),
    }
}

impl fmt::Display for TreeDisplay<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leaves = match tree_leaves_with_paths(self.0) {
            Ok(leaves) => leaves,
            Err(error) => return write!(f, "<{error}>"),
        };
        let rows: Vec<[String; 3]> = leaves
            .iter()
            .map(|(path, leaf)| [path.to_string(), leaf.ty().to_string(), human_bytes(leaf.ty().bytes() as u64)])
            .collect();
        let [path_width, type_width, size_width] =
            [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for [path, ty, size] in &rows {
            writeln!(f, "{path:path_width$}  {ty:type_width$}  {size:>size_width$}")?;
        }
        let total = |measure: fn(&Type) -> usize| {
            leaves.iter().fold(0, |sum: u64, (_, leaf)| sum.saturating_add(measure(leaf.ty()) as u64))
        };
        let (elements, bytes) = (total(Type::len), total(Type::bytes));
        let noun = if rows.len() == 1 { "leaf" } else { "leaves" };
        let plural = if elements == 1 { "" } else { "s" };
        write!(f, "{} {noun}, {elements} element{plural}, {}", rows.len(), human_bytes(bytes))
    }
}
