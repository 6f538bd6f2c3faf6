//! Changes that an axis plan cannot describe, such as a merged LoRA or a resampled grid of positions.
//!
//! They are applied to the opened source checkpoint in memory. The rewrite then copies them to the output.

use std::collections::HashSet;

use serde_json::Value;

use super::edits::Edits;
use super::report::ResizeReport;
use crate::error::Result;
use crate::store::header::StoredTensor;
use crate::store::weights::Weights;

/// The file edits and report entries that such changes leave for the rewrite.
#[derive(Default)]
pub(super) struct Amendments {
    pub edits: Edits,
    /// The changes that the rewrite cannot report, because it only sees the amended source.
    pub report: ResizeReport,
}

impl Amendments {
    /// Adds or replaces a tensor of the source, and records that in the report.
    pub fn set_tensor(&mut self, weights: &mut Weights, tensor: StoredTensor) {
        match weights.get(&tensor.entry.name) {
            None => self.report.added.push(tensor.entry.name.clone()),
            Some(old) if old.data.is_same(&tensor.data) => {}
            Some(_) => self.report.changed.push(tensor.entry.name.clone()),
        }
        weights.set_tensor(tensor);
    }

    /// Sets a value in a JSON file, if the file exists. Dots in `key` separate nested keys.
    pub fn set(&mut self, file: &str, key: &str, value: impl Into<Value>) {
        self.edits.tokens.settings.push((file.into(), key.split('.').map(String::from).collect(), value.into()));
    }

    /// Writes a file unchanged. This counts as an edit, so the rewrite runs even if no axis changes.
    pub fn keep(&mut self, file: &str, text: &str) {
        self.edits.files.push((file.into(), text.into()));
    }

    /// Runs `rewrite` with the edits, and adds the amendments to the report that it returns.
    pub fn reported(self, rewrite: impl FnOnce(Edits) -> Result<ResizeReport>) -> Result<ResizeReport> {
        let (amended, mut report) = (self.report, rewrite(self.edits)?);
        let mut listed: HashSet<String> = report.changed.iter().chain(&amended.added).cloned().collect();
        report.changed.extend(amended.changed.into_iter().filter(|name| listed.insert(name.clone())));
        report.added.extend(amended.added);
        report.axes.splice(..0, amended.axes);
        report.notes.extend(amended.notes);
        report.warnings.extend(amended.warnings);
        report.impacts.extend(amended.impacts);
        Ok(report)
    }
}
