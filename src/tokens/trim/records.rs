//! Extracting the texts from JSON Lines records.

use serde_json::{Map, Value};

use crate::error::{Result, bail, err};
use crate::store::json::JsonFile;
use crate::store::text::{Plain, quoted, some};

/// If none of this many records at the start has any of the fields, the field names are assumed to be misspelled.
const TRIAL_RECORDS: u64 = 100;

/// The fields that hold text, and a tally of which of them the records have had.
pub(super) struct TextFields<'a> {
    pub names: &'a [String],
    /// The fields that no record has had so far.
    unseen: Vec<&'a String>,
    records: u64,
    /// The number of records that had none of the fields, and the message for the first of them.
    skipped: Option<(u64, String)>,
}

impl<'a> TextFields<'a> {
    pub fn new(names: &'a [String]) -> Self {
        Self { names, unseen: names.iter().collect(), records: 0, skipped: None }
    }

    /// The texts of a record. `location` describes where the record is, for messages.
    pub fn texts<'r>(&mut self, record: &'r Value, location: impl Fn() -> String) -> Result<Vec<&'r str>> {
        let (mut texts, mut has_any) = (Vec::new(), false);
        for name in self.names {
            let is_present = collect(record, name, &mut texts);
            if is_present.map_err(|error| error.context(format_args!("{}: in {}", location(), quoted(name))))? {
                self.unseen.retain(|unseen| *unseen != name);
                has_any = true;
            }
        }
        if let Some(record) = record.as_object().filter(|_| !has_any) {
            let message = || {
                format!("{} has no field {}; it has {}", location(), some(self.names.iter().map(quoted)), keys(record))
            };
            let (count, _) = self.skipped.get_or_insert_with(|| (0, message()));
            *count += 1;
        }
        self.records += 1;
        if self.records == TRIAL_RECORDS {
            self.check_not_all_skipped()?;
        }
        Ok(texts)
    }

    fn check_not_all_skipped(&self) -> Result<()> {
        match &self.skipped {
            Some((count, message)) if *count == self.records => bail!(InvalidArgument, "{message}"),
            _ => Ok(()),
        }
    }

    /// Checks, after the last record, that each field occurred at least once. It returns a warning if records were
    /// skipped.
    pub fn finish(&self) -> Result<Option<String>> {
        self.check_not_all_skipped()?;
        if let Some(name) = self.unseen.first().filter(|_| self.records > 0) {
            bail!(InvalidArgument, "no record of the corpus has the field {}; check its spelling", quoted(name));
        }
        let warning =
            |(count, message): &(u64, String)| format!("skipped {count} of {} records: {message}", self.records);
        Ok(self.skipped.as_ref().map(warning))
    }
}

/// Lists a record's keys for a message.
pub(super) fn keys(record: &Map<String, Value>) -> String {
    if record.is_empty() { "no fields".into() } else { some(record.keys().map(quoted)) }
}

pub(super) fn parse(line: &str) -> Result<Value> {
    // Python writes `NaN`, which only the slower parser accepts.
    let record = serde_json::from_str::<Map<_, _>>(line)
        .or_else(|cause| JsonFile::parse(line.into()).ok().and_then(|file| file.get(&[])).ok_or(cause));
    record.map(Value::Object).map_err(|cause| {
        let cause = cause.to_string().replace(" line 1 column ", " column ");
        err!(InvalidArgument, "expected a whole JSON object on each line, as in JSON Lines: {}", Plain(&cause))
    })
}

/// Adds the texts at `path` in `value` to `texts`, and returns whether the path exists. A dot descends into an object,
/// and a list is searched item by item.
fn collect<'a>(value: &'a Value, path: &str, texts: &mut Vec<&'a str>) -> Result<bool> {
    match value {
        Value::Null => Ok(true),
        Value::Array(items) => {
            items.iter().try_fold(items.is_empty(), |is_present, item| Ok(collect(item, path, texts)? || is_present))
        }
        Value::Object(members) if path.is_empty() => {
            bail!(
                InvalidArgument,
                "expected text, found an object with {}; select one of those keys by adding a dot and its name to the \
                 field",
                keys(members)
            )
        }
        Value::Object(members) => {
            let (key, rest) = path.split_once('.').filter(|_| !members.contains_key(path)).unwrap_or((path, ""));
            members.get(key).map_or(Ok(false), |inner| collect(inner, rest, texts))
        }
        _ if !path.is_empty() => Ok(false),
        Value::String(text) => {
            texts.push(text);
            Ok(true)
        }
        other => bail!(InvalidArgument, "expected text, found {other}"),
    }
}
