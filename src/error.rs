//! The error type of the whole crate, the macros that create it, and warnings.

use std::fmt;
use std::io::Write;
use std::panic::Location;
use std::path::Path;

use crate::origin::Origin;

/// The result of every fallible operation in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for callers that handle some failures differently from others. The error's message has
/// the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The shapes do not fit the operation: an axis is missing, is named twice, or has the wrong size.
    Axis,
    /// The operation does not support an array's dtype, two dtypes that must match differ, or a number does not fit the
    /// dtype.
    DType,
    /// An argument other than a shape or a dtype is invalid, such as an index that is out of range or a stride of zero.
    InvalidArgument,
    /// A tree does not have the expected structure: for example, two trees that must match have different fields,
    /// lengths or static values, or a path does not exist.
    Structure,
    /// The values of an array were needed, but it has none: it is a tracer inside a transform such as `jit`, a tracer
    /// that escaped from one, or a placeholder.
    NoValues,
    /// The placement is invalid: arrays that are used together are on different devices, or a mesh does not fit the
    /// available devices.
    Device,
    /// XLA's PJRT plugin could not be found, installed or loaded.
    Plugin,
    /// XLA failed to compile or run a program.
    Xla,
    /// The host or a device ran out of memory, or an array would be too large for any device.
    OutOfMemory,
    /// A checkpoint or another file of arrays is corrupt, has an unsupported format, or does not fit what was requested
    /// of it.
    Checkpoint,
    /// A tokenizer or its chat template is missing or corrupt, or does not support the requested change.
    Tokenizer,
    /// Two tokenizers that were required to be equivalent differ.
    TokenizerParity,
    /// The options or the batch of a trigger word are invalid, in a way that the other `Trigger` kinds do not cover:
    /// for example, there are zero slots or no texts.
    TriggerBinding,
    /// A caption does not contain the placeholder that the trigger word should replace, or the placeholder or the
    /// trigger word is empty.
    TriggerPlaceholder,
    /// A text does not contain the trigger word, or the trigger word is empty.
    TriggerNotFound,
    /// The trigger word would occur where it should not: a caption already contains it, or a chat template adds, drops
    /// or changes it.
    TriggerConflict,
    /// Truncating a text to the maximum length would cut off its trigger word.
    TriggerTruncation,
    /// The trigger word does not encode to exactly one known token, or has no token id inside the embedding table.
    TriggerAtomicity,
    /// Reading or writing a file failed.
    Io,
    /// An error from the caller's code, wrapped by [`Error::other`].
    Other,
    /// The condition of a [`debug::check`](crate::debug::check) was false.
    CheckFailed,
    /// A NaN or an infinity reached a result while [float checks](crate::debug::Checks::Floats) were on.
    NotFinite,
    /// A multi-host job could not be joined, or has failed because a host died, timed out, or ran a different program.
    Job,
}

/// An option with which the caller can avoid an error. The message names the library's method for it; a program such as
/// the `axtree` command can name its own flag instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Allow an existing checkpoint to be replaced.
    Force,
    /// Allow tokens that are in use to be removed.
    CutTokens,
    /// Provide an axis map.
    AxisMap,
    /// Route each token to fewer experts.
    TopK,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Force => "use `Resize::force` to replace an earlier checkpoint",
            Self::CutTokens => "use `Resize::cut_tokens` to remove tokens that are in use",
            Self::TopK => "use `Resize::top_k` to route each token to fewer experts",
            Self::AxisMap => "draft an axis map with `Summary::draft_map`, complete it, and pass it to `Resize::map`",
        })
    }
}

/// The error type of this crate. Its message names the operation, the path in the tree, the cause, and the line of your
/// code that made the call, as far as each is known.
///
/// ```
/// use axtree::{ErrorKind, prelude::*};
///
/// let x = NamedArray::placeholder([("vocab", 4)], DType::F32)?;
/// let error = x.sum("vocb").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Axis);
/// assert!(error.to_string().starts_with("sum: no axis `vocb` in f32[vocab=4]"));
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Error(Box<ErrorDetails>);

/// The content of an [`Error`]. It is boxed to keep every `Result` small.
struct ErrorDetails {
    kind: ErrorKind,
    operation: Option<&'static str>,
    message: String,
    path: Option<String>,
    remedy: Option<Remedy>,
    location: Option<&'static Location<'static>>,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        // No location is appended to a message that the user wrote.
        let location = Origin::current().location.filter(|_| kind != ErrorKind::Other);
        Self(Box::new(ErrorDetails {
            kind,
            operation: None,
            message: message.into(),
            path: None,
            remedy: None,
            location,
            source: None,
        }))
    }

    /// Wraps your own error or message, so that you can return it from a closure that this crate calls.
    ///
    /// ```
    /// # use axtree::{Error, ErrorKind, prelude::*};
    /// let error = tree_map(&NamedArray::scalar(1), |_| Err(Error::other("not today"))).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Other);
    /// assert_eq!(error.to_string(), "not today");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = error.into();
        Self::new(ErrorKind::Other, source.to_string()).caused_by(source)
    }

    /// An I/O error with the message "cannot {action} {path}: {cause}".
    pub(crate) fn io(action: &str, path: &Path, cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display())).caused_by(cause)
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path of the tree node that caused the error, if the error concerns a node.
    pub fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// The option that would avoid this error, if there is one. The message then ends with `; ` and the remedy's text.
    #[doc(hidden)]
    pub fn remedy(&self) -> Option<Remedy> {
        self.0.remedy
    }

    pub(crate) fn with_remedy(mut self, remedy: Remedy) -> Self {
        self.0.remedy = Some(remedy);
        self
    }

    /// The place in your code that called the failing operation. It is recorded only for operations on arrays and
    /// trees.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.location
    }

    pub(crate) fn caused_by(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.0.source = Some(source.into());
        self
    }

    /// Labels the error with the name of an operation. The outermost name wins, since it is the one that the user
    /// wrote.
    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        self.0.operation = Some(operation);
        self
    }

    /// Prefixes the message, including any operation name, with `context`.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = match self.0.operation.take() {
            Some(operation) => format!("{context}: {operation}: {}", self.0.message),
            None => format!("{context}: {}", self.0.message),
        };
        self
    }

    /// Replaces some text throughout the message.
    #[cfg(feature = "hub")]
    pub(crate) fn replacing(mut self, old: &str, new: &str) -> Self {
        self.0.message = self.0.message.replace(old, new);
        self
    }

    /// Records the tree path at which the error occurred, in front of any path that is already recorded.
    pub(crate) fn at(mut self, path: impl fmt::Display) -> Self {
        let path = path.to_string();
        if path.is_empty() {
            return self;
        }
        self = self.context(format_args!("at `{path}`"));
        self.0.path = Some(match self.0.path.take() {
            Some(inner) => format!("{path}.{inner}"),
            None => path,
        });
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(operation) = self.0.operation {
            write!(f, "{operation}: ")?;
        }
        f.write_str(&self.0.message)?;
        self.0.location.iter().try_for_each(|location| write!(f, " (at {location})"))?;
        self.0.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

// `fn main() -> Result<()>` and `unwrap` print the `Debug` form, so it must be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Builds an [`Error`] from an [`ErrorKind`] variant and a format string.
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with an [`Error`], built as by `err!`.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::err!($($error)+)) };
}

/// Returns early with an [`Error`], built as by `err!`, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, err};

/// Tells the user of a problem that is not an error, on standard error and as a `tracing` warning.
pub(crate) fn warn(message: impl fmt::Display) {
    tracing::warn!("{message}");
    let _ = writeln!(std::io::stderr(), "axtree: warning: {message}");
}

/// Joins items with commas, for messages.
pub(crate) fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
