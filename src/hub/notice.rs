//! Notices for the user, on standard error.

use std::fmt;
use std::io::Write;

/// Tells the user why a command is waiting, or why it may be using an outdated model.
pub(super) fn notify(message: fmt::Arguments) {
    tracing::warn!("{message}");
    let _ = writeln!(std::io::stderr(), "axtree: {message}");
}
