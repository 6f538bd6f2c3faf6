//! Source locations, which XLA shows in its profiles and dumps.

use crate::origin::Origin;

/// What begins the location at the end of an operation's last line.
const MARK: &str = " loc(";

/// The text that follows the operation `name`, which came from `origin`.
pub(super) fn location(name: &str, origin: Origin) -> String {
    let place = origin.location.map(|place| format!("{}:{}:{}", quoted(place.file()), place.line(), place.column()));
    match (origin.scope.map(|scope| quoted(&format!("{scope}/{name}"))), place) {
        (Some(name), Some(place)) => format!("{MARK}{name}({place}))"),
        (Some(either), None) | (None, Some(either)) => format!("{MARK}{either})"),
        (None, None) => String::new(),
    }
}

/// `text` as it would be with no locations. That is what identifies a program.
pub(crate) fn without_locations(text: &str) -> String {
    text.lines().flat_map(|line| [line.split_once(MARK).map_or(line, |(operation, _)| operation), "\n"]).collect()
}

fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}
