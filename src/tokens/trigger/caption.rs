//! Substituting a trigger for a placeholder in a caption.

use std::ops::Range;

use crate::error::{Result, ensure};

/// The marker in a caption that is replaced by the trigger. The default is `[trigger]`.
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
    /// A placeholder with a custom marker, such as `{}`.
    pub fn new(mark: impl Into<String>) -> Self {
        Self { mark: mark.into(), required: true, rejects_conflicts: true }
    }

    /// Accepts a caption that has no placeholder.
    pub fn optional(mut self) -> Self {
        self.required = false;
        self
    }

    /// Accepts a caption that already contains the trigger. Those occurrences are not included in the spans.
    pub fn allow_conflicts(mut self) -> Self {
        self.rejects_conflicts = false;
        self
    }

    /// Replaces every placeholder in `caption` with `trigger`. See the example of [`Placeholder`].
    ///
    /// # Errors
    ///
    /// - [`TriggerPlaceholder`](crate::ErrorKind::TriggerPlaceholder) if the caption has no placeholder, or if the
    ///   placeholder or the trigger is empty.
    /// - [`TriggerConflict`](crate::ErrorKind::TriggerConflict) if the trigger would also appear anywhere else.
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
            "{caption:?} already contains the trigger `{trigger}`; write the placeholder `{}` there instead, or use \
             `Placeholder::allow_conflicts`",
            self.mark
        );
        ensure!(
            !self.required || !result.spans.is_empty(),
            TriggerPlaceholder,
            "{caption:?} has no placeholder `{}`; add one, or use `Placeholder::optional`",
            self.mark
        );
        Ok(result)
    }
}

/// A text, and the positions of the trigger in it. See the example of [`Placeholder`].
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

    /// The byte range of each occurrence of the trigger.
    pub fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// The range of each occurrence in Unicode code points, which is how Python indexes strings.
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
