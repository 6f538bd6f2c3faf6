//! How a failure is reported: a message on standard error, an exit code, and with `--json` an object for scripts.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use axtree::__private::Remedy;
use axtree::{Error, ErrorKind};
use serde_json::{Value, json};

use crate::terminal::{self, ReportFormat};
use crate::{json, progress};

pub type CommandResult<T = ()> = Result<T, CommandFailure>;

const USAGE: &str = "usage";

/// Why a subcommand failed.
pub struct CommandFailure {
    /// The value of `error_kind` in the JSON object. `docs/json.md` lists them.
    kind: &'static str,
    message: String,
    /// The flag that would get past the error, if there is one.
    remedy: Option<&'static str>,
    /// The JSON object to which the error's keys are added.
    partial_report: Box<Value>,
}

impl CommandFailure {
    fn with_kind_name(kind: &'static str, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), remedy: None, partial_report: Box::new(json!({})) }
    }

    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self::with_kind_name(kind_name(kind), message)
    }

    /// A mistake in the arguments, for which the exit code is 2.
    pub fn usage(message: impl Display) -> Self {
        Self::with_kind_name(USAGE, message)
    }

    pub fn cannot_read(path: &Path, cause: &io::Error) -> Self {
        Self::new(ErrorKind::Io, format_args!("cannot read {}: {cause}", path.display()))
    }

    /// Puts `context` in front of the message.
    pub fn context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Keeps what the subcommand found before it failed, so that the JSON object has those keys too.
    pub fn with_partial_report(self, partial_report: Value) -> Self {
        Self { partial_report: Box::new(partial_report), ..self }
    }

    pub fn into_json(self) -> Value {
        json::merge(
            *self.partial_report,
            json!({ "error": self.message, "error_kind": self.kind, "remedy": self.remedy }),
        )
    }

    /// Prints the failure and returns the exit code for it.
    pub fn report(self, format: ReportFormat) -> ExitCode {
        let exit_code = if self.kind == USAGE { ExitCode::from(2) } else { ExitCode::FAILURE };
        terminal::print_to_stderr(format_args!("error: {}", self.message));
        if format == ReportFormat::Json {
            // The exit code and standard error tell of the failure even if this cannot be printed.
            let _ = json::print(self.into_json());
        }
        exit_code
    }
}

impl From<io::Error> for CommandFailure {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

impl From<Error> for CommandFailure {
    /// The library's message may end by naming a method to call. That part is replaced by the matching flag.
    fn from(error: Error) -> Self {
        if progress::was_interrupted() {
            return Self::with_kind_name("interrupted", error);
        }
        let mut failure = Self::new(error.kind(), &error);
        if let Some(remedy) = error.remedy()
            && let Some((flag, advice)) = flag_and_advice(remedy)
        {
            let cause = failure.message.trim_end_matches(&remedy.to_string());
            failure.message = format!("{cause}{advice}");
            failure.remedy = Some(flag);
        }
        failure
    }
}

fn flag_and_advice(remedy: Remedy) -> Option<(&'static str, &'static str)> {
    Some(match remedy {
        Remedy::Force => ("--force", "pass --force to replace an earlier checkpoint"),
        Remedy::CutTokens => (
            "--mend-tokenizer",
            "pass --mend-tokenizer to update those files, or --cut-tokens to go ahead and leave them unchanged",
        ),
        Remedy::TopK => ("--top-k", "pass --top-k to route each token to fewer experts"),
        Remedy::AxisMap => (
            "--map",
            "`axtree inspect SRC --draft-map` prints a draft of an axis map: complete it, and pass it with --map",
        ),
        _ => return None,
    })
}

/// The name of `kind` in JSON. The kinds that no subcommand is expected to meet are all `other`.
fn kind_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Axis => "axis",
        ErrorKind::DType => "dtype",
        ErrorKind::InvalidArgument => "invalid_argument",
        ErrorKind::Checkpoint => "checkpoint",
        ErrorKind::Tokenizer => "tokenizer",
        ErrorKind::Io => "io",
        ErrorKind::Plugin => "plugin",
        ErrorKind::Device => "device",
        ErrorKind::Xla => "xla",
        ErrorKind::OutOfMemory => "out_of_memory",
        _ => "other",
    }
}
