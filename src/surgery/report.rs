//! The report of what a resize changed.

use std::fmt;

use super::impact::Impact;
use crate::store::text::{Plain, some};

/// An axis that the request named, or that had to change together with one that it named.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisChange {
    /// The name of the axis.
    pub name: String,
    /// The size before the resize, not counting reserved entries such as RoBERTa's first two positions.
    pub old: usize,
    /// The size after the resize, not counting reserved entries.
    pub new: usize,
    /// Whether any entry was added, dropped or moved.
    pub changed: bool,
}

/// A changed value in `config.json` or another JSON file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingChange {
    /// The file's path inside the folder.
    pub file: String,
    /// The key, with dots between nested ones.
    pub key: String,
    /// The old value as JSON text, or `None` if the key was absent.
    pub old: Option<String>,
    /// The new value as JSON text, or `None` if the key is now absent.
    pub new: Option<String>,
}

impl fmt::Display for SettingChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARS: usize = 60;
        let values = [&self.old, &self.new].map(|value| value.as_deref().unwrap_or("(absent)"));
        let common_prefix = values[0].chars().zip(values[1].chars()).take_while(|(old, new)| old == new).count();
        // Long values are shown from shortly before their first difference.
        let is_long = values.iter().any(|value| value.chars().count() > MAX_CHARS);
        let skipped = if is_long { common_prefix.saturating_sub(MAX_CHARS / 4) } else { 0 };
        let [old, new] = values.map(|value| {
            let mut rest = value.chars().skip(skipped);
            let part: String = rest.by_ref().take(MAX_CHARS).collect();
            let cut = |is_cut: bool| if is_cut { "…" } else { "" };
            format!("{}{part}{}", cut(skipped > 0), cut(rest.next().is_some()))
        });
        Plain(&format!("{}: {} {old} -> {new}", self.file, self.key)).fmt(f)
    }
}

/// The changes that [`resize`](super::resize) made. It prints as the text that the command shows.
///
/// See the example of [`Resize`](super::Resize).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ResizeReport {
    /// The axes that the request named, and those that changed with them.
    pub axes: Vec<AxisChange>,
    /// The tensors that kept their name but have new values or a new shape.
    pub changed: Vec<String>,
    /// The tensors that are in the output but not in the source.
    pub added: Vec<String>,
    /// The tensors that are in the source but not in the output.
    pub removed: Vec<String>,
    /// The values that were updated in `config.json` and other JSON files.
    pub settings: Vec<SettingChange>,
    /// The files that were not copied, such as weights in other formats.
    pub left_out: Vec<String>,
    /// Each way in which the result may behave differently from the source.
    pub warnings: Vec<String>,
    /// The warnings that are about the model's outputs, each with its severity.
    pub impacts: Vec<Impact>,
    /// Further information, such as what was deliberately left unchanged, and what to do next.
    pub notes: Vec<String>,
    /// The total size of the output, in bytes.
    pub bytes: u64,
}

impl ResizeReport {
    /// Adds a warning together with its severity.
    pub(crate) fn warn(&mut self, impact: Impact) {
        self.warnings.push(impact.warning.clone());
        self.impacts.push(impact);
    }
}

impl fmt::Display for ResizeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for AxisChange { name, old, new, changed } in &self.axes {
            lines.push(match changed {
                true => format!("{name}: {old} -> {new}"),
                false => format!("{name}: {old}, unchanged"),
            });
        }
        for (verb, names) in [("changed", &self.changed), ("added", &self.added), ("removed", &self.removed)] {
            match &names[..] {
                [] => {}
                [only] => lines.push(format!("{verb} 1 tensor: {only}")),
                [a, b] => lines.push(format!("{verb} 2 tensors: {a}, {b}")),
                [first, ..] => lines.push(format!("{verb} {} tensors: {first}, …", names.len())),
            }
        }
        lines.extend(self.settings.iter().map(SettingChange::to_string));
        if !self.left_out.is_empty() {
            lines.push(format!("left out: {}", some(self.left_out.iter().cloned())));
        }
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines.extend(self.warnings.iter().map(|warning| {
            match self.impacts.iter().find(|impact| impact.warning == *warning) {
                Some(impact) => format!("warning: {impact}"),
                None => format!("warning: {warning}"),
            }
        }));
        f.write_str(&lines.iter().map(|line| Plain(line).to_string()).collect::<Vec<_>>().join("\n"))
    }
}
