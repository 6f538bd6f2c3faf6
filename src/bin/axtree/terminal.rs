//! Printing to standard output and standard error. All subcommands print through this module.

use std::fmt::Display;
use std::io::{self, Write};

/// The form of the report on standard output. Progress, warnings and errors go to standard error in both forms.
#[derive(Clone, Copy, PartialEq)]
pub enum ReportFormat {
    /// A summary for people, in which long lists are shortened.
    Text,
    /// One JSON object, and nothing else.
    Json,
}

/// Escapes the control characters in `text`, so that a name read from a file cannot send commands to the terminal.
fn escape_controls(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Prints `text` and a newline to standard output. It is not an error if the reader closes the pipe, as `head` does.
pub fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", escape_controls(text)) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(io::Error::new(cause.kind(), format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Prints `text` and a newline to standard error.
pub fn print_to_stderr(text: impl Display) {
    // If this fails, there is nowhere left to report it.
    let _ = writeln!(io::stderr(), "{}", escape_controls(text));
}
