//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::io;

use minijinja::value::Kwargs;
use minijinja::{Environment, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::error::{Error, Result, err};

const NAME: &str = "chat template";

/// A compiled chat template, which renders a text as a single user message.
#[derive(Clone)]
pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    content: MessageFormat,
}

/// The form in which a template expects a message's content.
#[derive(Clone, Copy)]
enum MessageFormat {
    String,
    /// A list of typed parts, as multimodal models use.
    Parts,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`.
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = python_environment();
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.as_str());
        }
        environment.add_template_owned(NAME, plain_jinja(source)).map_err(failure)?;
        let mut template = Self { environment, content: MessageFormat::String };

        // A template that expects parts may iterate over a string without an error, so we test its output with a probe.
        let probe = "8071945263";
        let printed_part = part(probe).to_string();
        let shows = |content| {
            template.render_as(content, probe).is_ok_and(|text| text.contains(probe) && !text.contains(&printed_part))
        };
        if !shows(MessageFormat::String) && shows(MessageFormat::Parts) {
            template.content = MessageFormat::Parts;
        }
        Ok(template)
    }

    pub fn render(&self, text: &str) -> Result<String> {
        self.render_as(self.content, text).map_err(failure)
    }

    fn render_as(&self, content: MessageFormat, text: &str) -> Result<String, minijinja::Error> {
        let content = match content {
            MessageFormat::String => Value::from(text),
            MessageFormat::Parts => Value::from(vec![part(text)]),
        };
        self.environment.get_template(NAME)?.render(context! {
            messages => vec![context! { role => "user", content }],
            add_generation_prompt => true,
            tools => (),
            documents => (),
        })
    }
}

/// A text part of a message.
fn part(text: &str) -> Value {
    context! { type => "text", text }
}

fn failure(cause: minijinja::Error) -> Error {
    err!(Tokenizer, "the chat template failed: {cause}").caused_by(cause)
}

/// An environment with the settings, functions and Python methods that published templates rely on.
fn python_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message.to_string())
}

/// Normalizes line endings, as Jinja does. It also turns transformers' `generation` blocks, which only mark the
/// assistant's text, into blocks that have no effect.
fn plain_jinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let pieces = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

/// A `tojson` filter that matches Python's `json.dumps`. The built-in one escapes `<` and `>`, which most triggers
/// contain.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    fn write(value: &Value, formatter: impl Formatter) -> Result<String, minijinja::Error> {
        let mut bytes = Vec::new();
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).map_err(invalid)?;
        String::from_utf8(bytes).map_err(invalid)
    }
    let json = match options.get::<Option<u8>>("indent")? {
        Some(width) => write(value, PrettyFormatter::with_indent(&vec![b' '; width.into()]))?,
        None => write(value, PythonJsonFormatter)?,
    };
    let ascii_only = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    if !ascii_only {
        return Ok(json);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(json.encode_utf16().map(escape).collect())
}

/// Formats JSON on one line, with a space after each comma and colon.
struct PythonJsonFormatter;

impl Formatter for PythonJsonFormatter {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
