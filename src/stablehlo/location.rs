//! Source locations, which XLA shows in its profiles and dumps.

use crate::origin::Origin;

/// The text that starts the location, at the end of an operation's last line.
const MARK: &str = " loc(";

/// The location suffix for the operation `name`, which the user's code at `origin` created.
pub(super) fn location(name: &str, origin: Origin) -> String {
    let place = origin.location.map(|place| format!("{}:{}:{}", quoted(place.file()), place.line(), place.column()));
    match (origin.scope.map(|scope| quoted(&format!("{scope}/{name}"))), place) {
        (Some(name), Some(place)) => format!("{MARK}{name}({place}))"),
        (Some(either), None) | (None, Some(either)) => format!("{MARK}{either})"),
        (None, None) => String::new(),
    }
}

/// Strips the locations from `text`. A program is identified by the stripped text, so moving code does not recompile
/// it.
pub(crate) fn without_locations(text: &str) -> String {
    text.lines().flat_map(|line| [line.split_once(MARK).map_or(line, |(operation, _)| operation), "\n"]).collect()
}

/// An MLIR string literal.
fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}
