//! Changes that are no plan for an axis. They are made to the open source, which the rewrite then copies.

use std::collections::HashSet;

use serde_json::Value;

use super::edits::Edits;
use super::report::ResizeReport;
use crate::error::Result;
use crate::store::header::StoredTensor;
use crate::store::weights::Weights;

#[derive(Default)]
pub(super) struct Amendments {
    pub edits: Edits,
    /// What the rewrite cannot tell.
    pub report: ResizeReport,
}

impl Amendments {
    pub fn set_tensor(&mut self, weights: &mut Weights, tensor: StoredTensor) {
        match weights.get(&tensor.entry.name) {
            None => self.report.added.push(tensor.entry.name.clone()),
            Some(old) if old.data.is_same(&tensor.data) => {}
            Some(_) => self.report.changed.push(tensor.entry.name.clone()),
        }
        weights.set_tensor(tensor);
    }

    /// Sets a value in a JSON file, if the file is there. Dots in `key` lead into objects.
    pub fn set(&mut self, file: &str, key: &str, value: impl Into<Value>) {
        self.edits.tokens.settings.push((file.into(), key.split('.').map(String::from).collect(), value.into()));
    }

    /// Has a file written as it is, so that there is an output even if nothing else changes.
    pub fn keep(&mut self, file: &str, text: &str) {
        self.edits.files.push((file.into(), text.into()));
    }

    /// The report of the `rewrite` that makes the edits, with these changes in it.
    pub fn reported(self, rewrite: impl FnOnce(Edits) -> Result<ResizeReport>) -> Result<ResizeReport> {
        let (own, mut report) = (self.report, rewrite(self.edits)?);
        let mut listed: HashSet<String> = report.changed.iter().chain(&own.added).cloned().collect();
        report.changed.extend(own.changed.into_iter().filter(|name| listed.insert(name.clone())));
        report.added.extend(own.added);
        report.axes.splice(..0, own.axes);
        report.notes.extend(own.notes);
        report.warnings.extend(own.warnings);
        report.impacts.extend(own.impacts);
        Ok(report)
    }
}
