//! Parsing token lists, in the encodings and line endings that editors and shells produce.

use serde_json::Value;

use crate::error::{Result, bail, ensure, err};

/// Parses a file that has one token on each line.
///
/// The text must be UTF-8, or UTF-16 with a byte order mark, and lines may end in LF, CRLF or CR. Whitespace around a
/// token is removed. Blank lines are kept, so that [`add_tokens`](super::add_tokens) can report them. If the file is a
/// JSON array of strings, those strings are returned unchanged.
///
/// ```
/// let tokens = axtree::tokens::parse_list(b"\xef\xbb\xbf<a> \r\n\r\nNew York\r\n")?;
/// assert_eq!(tokens, ["<a>", "", "New York"]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// It fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the bytes are not text in one of these
/// encodings, or if they are a JSON object, or a JSON array that is malformed or mixes strings with other values.
pub fn parse_list(bytes: &[u8]) -> Result<Vec<String>> {
    Ok(match read(bytes)? {
        TokenList::Json(tokens) => tokens,
        TokenList::Lines(lines) => lines.iter().map(|line| trim(line).into()).collect(),
    })
}

/// Like [`parse_list`], but a token may be followed by a tab and a text to [initialize it
/// from](super::AddTokens::like). A space at the start of that text is kept, because many tokenizers use different
/// tokens after a space.
pub fn parse_list_with_texts(bytes: &[u8]) -> Result<Vec<(String, Option<String>)>> {
    let entry = |(number, line): (usize, &String)| {
        let line = trim(line);
        let (token, text) = line.split_once('\t').map_or((line, None), |(token, text)| (token, Some(text)));
        let text = text.map(|text| text.trim_start_matches('\t'));
        ensure!(
            !text.is_some_and(|text| text.contains('\t')),
            InvalidArgument,
            "line {number} has more than two columns; expected a token, optionally followed by a tab and the text to \
             initialize it from"
        );
        Ok((trim(token).into(), text.map(String::from)))
    };
    match read(bytes)? {
        TokenList::Json(tokens) => Ok(tokens.into_iter().map(|token| (token, None)).collect()),
        TokenList::Lines(lines) => (1..).zip(&lines).map(entry).collect(),
    }
}

/// The entries of a list file, in either of its two formats.
enum TokenList {
    Json(Vec<String>),
    Lines(Vec<String>),
}

/// Removes whitespace and byte order marks. Concatenated files have a byte order mark at the start of later lines too.
fn trim(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn read(bytes: &[u8]) -> Result<TokenList> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    ensure!(
        !text.contains('\0'),
        InvalidArgument,
        "the list contains NUL bytes, so it is not plain text; save it as UTF-8 text"
    );
    // Reading JSON line by line would give tokens with quotes and commas in them. `[]` and `{}` count as tokens.
    let json = text.trim_start_matches('\u{feff}');
    match serde_json::from_str(json) {
        Ok(Value::Array(items)) if items.iter().any(Value::is_string) => {
            let tokens = items.iter().map(|item| item.as_str().map(String::from)).collect::<Option<_>>();
            return tokens.map(TokenList::Json).ok_or_else(|| {
                err!(InvalidArgument, "the list is a JSON array, but not all of its items are strings")
            });
        }
        Ok(Value::Object(members)) if !members.is_empty() => {
            bail!(InvalidArgument, "the list is a JSON object; give one token on each line, or a JSON array of strings")
        }
        Err(cause) if starts_like_an_array(json) => bail!(
            InvalidArgument,
            "the list starts like a JSON array, but is not valid JSON: {cause}; correct it, or give one token on each line"
        ),
        _ => {}
    }
    Ok(TokenList::Lines(text.replace("\r\n", "\n").split_terminator(['\n', '\r']).map(String::from).collect()))
}

/// Whether `text` starts with a bracket, a quoted string and a comma. Python prints a list with single quotes.
fn starts_like_an_array(text: &str) -> bool {
    let Some(items) = text.trim_start().strip_prefix('[') else { return false };
    let first_line = items.trim_start().lines().next().unwrap_or_default();
    ['"', '\''].into_iter().any(|quote| {
        let string_and_rest = first_line.strip_prefix(quote).and_then(|rest| rest.split_once(quote));
        string_and_rest.is_some_and(|(_, rest)| rest.trim_start().starts_with(','))
    })
}

fn utf8(bytes: &[u8]) -> Result<String> {
    match std::str::from_utf8(bytes) {
        Ok(text) => Ok(text.to_owned()),
        Err(cause) => {
            let line = 1 + bytes[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            bail!(InvalidArgument, "line {line} is not valid UTF-8; save the list with UTF-8 encoding")
        }
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(unit)).collect() {
        Ok(text) if odd_byte.is_empty() => Ok(text),
        _ => bail!(
            InvalidArgument,
            "the list starts with a UTF-16 byte order mark, but is not valid UTF-16; save it with UTF-8 encoding"
        ),
    }
}
