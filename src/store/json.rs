//! JSON files that are edited in place, so that everything but the edited values stays the same byte for byte.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use serde::de::{DeserializeOwned, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::span::Span;
use super::text::{Plain, shown};
use crate::error::{Result, ensure, err};

/// The limit on a text file. The largest tokenizers are about a third of this size.
const MAX_TEXT_BYTES: u64 = 100_000_000;
const MAX_DEPTH: usize = 64;

/// Reads a UTF-8 file, and removes its byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let (file, name) = (Span::open(path)?, shown(path));
    ensure!(
        file.len() <= MAX_TEXT_BYTES,
        Checkpoint,
        "{name} has {} bytes, but the limit is {MAX_TEXT_BYTES}",
        file.len()
    );
    let mut text = String::from_utf8(file.read()?).map_err(|cause| {
        let (bytes, valid) = (cause.as_bytes(), cause.utf8_error().valid_up_to());
        let problem = match bytes {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "is UTF-16".into(),
            _ => format!(
                "is not valid UTF-8 in line {}",
                1 + bytes[..valid].iter().filter(|&&byte| byte == b'\n').count()
            ),
        };
        err!(Checkpoint, "{name} {problem}; save it with UTF-8 encoding")
    })?;
    let is_lfs_pointer = text.starts_with("version https://git-lfs");
    ensure!(
        !is_lfs_pointer,
        Checkpoint,
        "{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
    );
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// The keys of a JSON object in order, each with the source text of its value. It fails if there are more than `limit`.
pub(crate) fn members(text: &str, limit: usize) -> serde_json::Result<Vec<(String, &str)>> {
    struct Members(usize);
    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(String, &'de str)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut members = Vec::new();
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                if members.len() == self.0 {
                    return Err(A::Error::custom(format_args!(
                        "the object has more entries than the limit, {}",
                        self.0
                    )));
                }
                members.push((key, value.get()));
            }
            Ok(members)
        }
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    let members = parser.deserialize_map(Members(limit))?;
    parser.end().map(|()| members)
}

/// Reads a size or an id as a whole number. It also accepts `8.0` and `"8"`, which some tools write.
pub(crate) fn whole(value: &Value) -> Option<usize> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    let from_float_or_string = || {
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        Some(number.filter(is_whole)? as u64)
    };
    value.as_u64().or_else(from_float_or_string)?.try_into().ok()
}

/// The text of a JSON object.
#[derive(Clone, Debug)]
pub(crate) struct JsonFile {
    text: String,
    /// Python writes `NaN` and `Infinity`, which are not JSON. If the text has any, this is a copy with plain numbers
    /// of the same length in their place.
    strict: Option<String>,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(read_text(path)?).map_err(|error| error.context(shown(path)))
    }

    pub fn parse(text: String) -> Result<Self> {
        let file = Self { strict: made_strict(&text)?, text };
        members(file.strict(), usize::MAX).map_err(|cause| {
            err!(Checkpoint, "the file is not a JSON object: {}", Plain(&explained(&file.text, &cause)))
        })?;
        Ok(file)
    }

    fn strict(&self) -> &str {
        self.strict.as_ref().unwrap_or(&self.text)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The byte range of the value under these nested keys. If a key is repeated, the last one counts, as in Python.
    fn find(&self, keys: &[&str]) -> Option<Range<usize>> {
        let text = self.strict();
        let value = keys.iter().try_fold(text.trim(), |object, key| {
            let (_, value) = members(object, usize::MAX).ok()?.into_iter().rfind(|(name, _)| name == key)?;
            Some(value)
        })?;
        let start = value.as_ptr().addr() - text.as_ptr().addr();
        Some(start..start + value.len())
    }

    /// The value under these nested keys, if it is a `T`. With no keys it is the whole object.
    pub fn get<T: DeserializeOwned>(&self, keys: &[&str]) -> Option<T> {
        serde_json::from_str(&self.strict()[self.find(keys)?]).ok()
    }

    /// Replaces a value, or appends it to its object, keeping the file's indentation and line endings.
    pub fn set(&mut self, keys: &[&str], value: &Value) {
        let Some((key, parent_keys)) = keys.split_last() else { return };
        let (range, text) = match (self.find(keys), self.find(parent_keys)) {
            (Some(old), _) => (old.clone(), self.laid_out(value, old.start)),
            (None, Some(object)) if self.text[object.clone()].starts_with('{') => {
                let inside = &self.text[object.start + 1..object.end - 1];
                let leading_space = &inside[..inside.len() - inside.trim_start().len()];
                let end = object.start + 1 + inside.trim_end().len();
                let comma = if inside.trim().is_empty() { "" } else { "," };
                let value = self.laid_out(value, object.start + 1 + leading_space.len());
                (end..end, format!("{comma}{leading_space}{}: {value}", Value::from(*key)))
            }
            _ => return self.set(parent_keys, &serde_json::json!({ *key: value })),
        };
        self.strict.iter_mut().chain([&mut self.text]).for_each(|copy| copy.replace_range(range.clone(), &text));
    }

    /// Formats `value` with the indentation and the line ending of the line at `position`.
    fn laid_out(&self, value: &Value, position: usize) -> String {
        let Some((above, line)) = self.text[..position].rsplit_once('\n') else { return value.to_string() };
        let indent = &line[..line.len() - line.trim_start().len()];
        let newline = if above.ends_with('\r') { "\r\n" } else { "\n" };
        format!("{value:#}").replace('\n', &format!("{newline}{indent}"))
    }
}

/// The parser's error message, or a plainer one if the mistake is a common one.
fn explained(text: &str, cause: &serde_json::Error) -> String {
    let line = cause.line();
    let from_error =
        text.split('\n').nth(line.saturating_sub(1)).and_then(|line| line.get(cause.column().saturating_sub(1)..));
    match from_error.unwrap_or_default() {
        _ if text.trim().is_empty() => "the file is empty".into(),
        found_text if found_text.starts_with(['/', '#']) => {
            format!("line {line} has a comment, which JSON does not allow; remove it")
        }
        found_text if found_text.starts_with("```") => format!("line {line} is a Markdown code fence; remove it"),
        found_text if found_text.starts_with(['\'', '“', '”']) => {
            format!("line {line} has a string that is not in straight double quotes, which JSON requires")
        }
        found_text if found_text.starts_with("<<<<<<<") => format!("line {line} begins a merge conflict; resolve it"),
        found_text if found_text.starts_with('<') && line == 1 => {
            "it looks like a web page; download the raw file instead".into()
        }
        _ => cause.to_string(),
    }
}

/// Checks the nesting depth. If the text has `NaN` or `Infinity`, returns a copy with numbers of the same length
/// instead.
fn made_strict(text: &str) -> Result<Option<String>> {
    let (mut strict, mut depth, mut in_string, mut escaped) = (None, 0usize, false, false);
    for (offset, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' => {
                depth += 1;
                ensure!(depth <= MAX_DEPTH, Checkpoint, "the JSON is nested deeper than the limit, {MAX_DEPTH}");
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'N' | b'I' => {
                // Neither replacement may be mistaken for a size or an id.
                for (word, replacement) in [("NaN", "0.5"), ("Infinity", "1.0e+308")] {
                    if text[offset..].starts_with(word) {
                        strict
                            .get_or_insert_with(|| text.to_owned())
                            .replace_range(offset..offset + word.len(), replacement);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(strict)
}
