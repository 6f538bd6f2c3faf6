//! Putting a trigger into a caption.

use std::ops::Range;

use crate::error::{Result, ensure};

/// The mark in a caption that stands for the trigger: `[trigger]` by default.
///
/// ```
/// use axtree::tokens::Placeholder;
///
/// let caption = Placeholder::default().replace("é [trigger] at dusk", "<dog>")?;
/// assert_eq!(caption.text(), "é <dog> at dusk");
/// assert_eq!(caption.spans(), [3..8]);
/// assert_eq!(caption.char_spans(), [2..7]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Placeholder {
    mark: String,
    required: bool,
    rejects_conflicts: bool,
}

impl Default for Placeholder {
    fn default() -> Self {
        Self::new("[trigger]")
    }
}

impl Placeholder {
    /// A placeholder with another spelling, such as `{}`.
    pub fn new(mark: impl Into<String>) -> Self {
        Self { mark: mark.into(), required: true, rejects_conflicts: true }
    }

    /// Accepts a caption that has no placeholder.
    pub fn optional(mut self) -> Self {
        self.required = false;
        self
    }

    /// Accepts a caption that already holds the trigger. Those occurrences get no span.
    pub fn allow_conflicts(mut self) -> Self {
        self.rejects_conflicts = false;
        self
    }

    /// Replaces every placeholder in `caption` by `trigger`.
    ///
    /// It fails with [`TriggerPlaceholder`](crate::ErrorKind::TriggerPlaceholder) if there is none,
    /// and with [`TriggerConflict`](crate::ErrorKind::TriggerConflict) if the trigger would also
    /// stand anywhere else.
    pub fn replace(&self, caption: &str, trigger: &str) -> Result<Caption> {
        ensure!(!self.mark.is_empty(), TriggerPlaceholder, "the placeholder is empty");
        ensure!(!trigger.is_empty(), TriggerPlaceholder, "the trigger is empty");
        let mut result = Caption { text: String::new(), spans: Vec::new() };
        for (index, piece) in caption.split(&self.mark).enumerate() {
            if index > 0 {
                result.spans.push(result.text.len()..result.text.len() + trigger.len());
                result.text.push_str(trigger);
            }
            result.text.push_str(piece);
        }
        ensure!(
            !self.rejects_conflicts || occurrences(&result.text, trigger) == result.spans,
            TriggerConflict,
            "{caption:?} already holds the trigger `{trigger}`; write `{}` there, or use `allow_conflicts`",
            self.mark
        );
        ensure!(
            !self.required || !result.spans.is_empty(),
            TriggerPlaceholder,
            "{caption:?} has no placeholder `{}`; add one, or use `optional`",
            self.mark
        );
        Ok(result)
    }
}

/// A text, and where the trigger stands in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caption {
    text: String,
    spans: Vec<Range<usize>>,
}

impl Caption {
    pub(super) fn find(text: String, trigger: &str) -> Self {
        Self { spans: occurrences(&text, trigger), text }
    }

    /// The whole text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Each occurrence, in bytes.
    pub fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// Each occurrence, in Unicode code points, as Python counts.
    pub fn char_spans(&self) -> Vec<Range<usize>> {
        let (mut bytes, mut chars) = (0, 0);
        let mut advance = |to: usize| {
            chars += self.text[std::mem::replace(&mut bytes, to)..to].chars().count();
            chars
        };
        self.spans.iter().map(|span| advance(span.start)..advance(span.end)).collect()
    }
}

impl AsRef<str> for Caption {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

fn occurrences(text: &str, trigger: &str) -> Vec<Range<usize>> {
    text.match_indices(trigger).map(|(start, _)| start..start + trigger.len()).collect()
}
