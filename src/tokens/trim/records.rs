//! Finding the texts in the records of JSON Lines.

use serde_json::{Map, Value};

use crate::error::{Result, bail, err};
use crate::store::json::JsonFile;
use crate::store::text::{Plain, quoted, some};

/// If so many records from the start have none of the fields, those are misspelt.
const TRIAL_RECORDS: u64 = 100;

/// The fields that hold texts, and which records have had them.
pub(super) struct TextFields<'a> {
    pub names: &'a [String],
    unseen: Vec<&'a String>,
    records: u64,
    /// The number of records with none of the fields, and what is wrong with the first.
    lacking: Option<(u64, String)>,
}

impl<'a> TextFields<'a> {
    pub fn new(names: &'a [String]) -> Self {
        Self { names, unseen: names.iter().collect(), records: 0, lacking: None }
    }

    /// The texts of a record, which stands at `place`.
    pub fn texts<'r>(&mut self, record: &'r Value, place: impl Fn() -> String) -> Result<Vec<&'r str>> {
        let (mut texts, mut has_any) = (Vec::new(), false);
        for name in self.names {
            let found = collect(record, name, &mut texts);
            if found.map_err(|error| error.context(format_args!("{}: in {}", place(), quoted(name))))? {
                self.unseen.retain(|other| *other != name);
                has_any = true;
            }
        }
        if let Some(record) = record.as_object().filter(|_| !has_any) {
            let fault =
                || format!("{} has no field {}; it has {}", place(), some(self.names.iter().map(quoted)), keys(record));
            self.lacking.get_or_insert_with(|| (0, fault())).0 += 1;
        }
        self.records += 1;
        if self.records == TRIAL_RECORDS {
            self.check_some_have_them()?;
        }
        Ok(texts)
    }

    fn check_some_have_them(&self) -> Result<()> {
        match &self.lacking {
            Some((count, fault)) if *count == self.records => bail!(InvalidArgument, "{fault}"),
            _ => Ok(()),
        }
    }

    /// After the last record, checks that each field was there, and gives the warning for records that were skipped.
    pub fn finish(&self) -> Result<Option<String>> {
        self.check_some_have_them()?;
        if let Some(name) = self.unseen.first().filter(|_| self.records > 0) {
            bail!(InvalidArgument, "no record of the corpus has the field {}", quoted(name));
        }
        let warning = |(count, fault): &(u64, String)| format!("skipped {count} of {} records: {fault}", self.records);
        Ok(self.lacking.as_ref().map(warning))
    }
}

pub(super) fn keys(record: &Map<String, Value>) -> String {
    if record.is_empty() { "no fields".into() } else { some(record.keys().map(quoted)) }
}

pub(super) fn parse(line: &str) -> Result<Value> {
    // Python writes NaN, which only the slower reader takes.
    let record = serde_json::from_str::<Map<_, _>>(line)
        .or_else(|cause| JsonFile::parse(line.into()).ok().and_then(|file| file.get(&[])).ok_or(cause));
    record.map(Value::Object).map_err(|cause| {
        let cause = cause.to_string().replace(" line 1 column ", " column ");
        err!(InvalidArgument, "expected a whole JSON object on each line, as in JSON Lines: {}", Plain(&cause))
    })
}

/// Adds the texts at `path` in `value`, and says whether the path is there. Dots lead into objects, and through lists.
fn collect<'a>(value: &'a Value, path: &str, texts: &mut Vec<&'a str>) -> Result<bool> {
    match value {
        Value::Null => Ok(true),
        Value::Array(items) => {
            items.iter().try_fold(items.is_empty(), |found, item| Ok(collect(item, path, texts)? || found))
        }
        Value::Object(members) if path.is_empty() => {
            bail!(
                InvalidArgument,
                "expected text, found an object with {}; name one of them after a dot",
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
