//! Formatting names, paths and lists for messages.

use std::fmt::{self, Write};

/// Displays untrusted text, escaping the control and bidirectional characters that could manipulate a terminal.
pub(crate) struct Plain<'a>(pub &'a str);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// An untrusted name, escaped and in backticks.
pub(crate) fn quoted(name: impl AsRef<str>) -> String {
    format!("`{}`", Plain(name.as_ref()))
}

/// A path, escaped because part of it may come from an untrusted file.
pub(crate) fn shown(path: &std::path::Path) -> String {
    Plain(&path.to_string_lossy()).to_string()
}

/// Lists the first few `items`, followed by the number that were left out.
pub(crate) fn some(items: impl IntoIterator<Item = String>) -> String {
    const MOST: usize = 8;
    let mut items = items.into_iter();
    let first = crate::error::list(items.by_ref().take(MOST));
    match items.count() {
        0 => first,
        others => format!("{first} and {others} more"),
    }
}
