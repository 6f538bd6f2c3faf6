//! What all subcommands print through.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use axtree::__private::Remedy;
use axtree::{Error, Result};

/// `text` with nothing in it that could steer a terminal.
fn plain(text: impl Display) -> String {
    let mut plain = String::new();
    for c in text.to_string().chars() {
        if c.is_control() && !matches!(c, '\n' | '\t') { plain.extend(c.escape_default()) } else { plain.push(c) }
    }
    plain
}

/// Prints `text` and a newline. A reader that has left, as `head` does, is no failure.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", plain(text)) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::other(format!("cannot print: {cause}"))),
        _ => Ok(()),
    }
}

/// Prints `value` as JSON. That escapes only ASCII's controls, so the others are escaped here.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    let escape = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", c as u32) } else { c.into() };
    print(format!("{value:#}").chars().map(escape).collect::<String>())
}

/// The message of `error`, with the command's flags in place of the library's methods.
fn with_flags(error: &Error) -> String {
    let message = error.to_string();
    let Some(remedy) = error.remedy() else { return message };
    let flags = match remedy {
        Remedy::Force => "--force replaces an earlier checkpoint",
        Remedy::CutTokens => "--cut-tokens allows it, and --mend-tokenizer makes those files follow",
        Remedy::TopK => "--top-k lowers that number",
        Remedy::AxisMap => {
            "`axtree inspect SRC --draft-map` prints a draft of an axis map: complete it, and pass it with --map"
        }
        _ => return message,
    };
    format!("{}{flags}", message.trim_end_matches(&remedy.to_string()))
}

/// Reports `error`, and gives the exit code for it.
pub fn fail(error: &Error) -> ExitCode {
    // With no standard error there is nowhere to say so.
    let _ = writeln!(io::stderr(), "error: {}", plain(with_flags(error)));
    ExitCode::FAILURE
}
