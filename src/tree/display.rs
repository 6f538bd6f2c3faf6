//! A tree as a table.

use std::fmt;

use super::flatten::tree_leaves_with_paths;
use super::visit::TreeDisplay;

/// A byte count in binary units.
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
        let [paths, types, sizes] =
            [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for [path, ty, size] in &rows {
            writeln!(f, "{path:paths$}  {ty:types$}  {size:>sizes$}")?;
        }
        let total = |of: fn(&crate::axis::Type) -> usize| {
            leaves.iter().fold(0, |sum: u64, (_, leaf)| sum.saturating_add(of(leaf.ty()) as u64))
        };
        let noun = if rows.len() == 1 { "leaf" } else { "leaves" };
        write!(f, "{} {noun}, {} elements, {}", rows.len(), total(|ty| ty.len()), human_bytes(total(|ty| ty.bytes())))
    }
}
