//! The one error type.

use std::fmt;
use std::panic::Location;
use std::path::Path;

use crate::origin::Origin;

/// The result of every fallible operation in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that react to some failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An axis is missing, repeated, or of the wrong size.
    Axis,
    /// An element type does not suit the operation.
    DType,
    /// An argument is out of range or malformed.
    InvalidArgument,
    /// Trees that must agree do not.
    Structure,
    /// An array has no values here: it is traced, escaped its trace, or is a shape alone.
    NoValues,
    /// Arrays lie on different devices, or a mesh does not fit the devices that there are.
    Device,
    /// No XLA plugin could be found, installed or loaded.
    Plugin,
    /// XLA failed to compile or run a program.
    Xla,
    /// The host or a device has too little memory.
    OutOfMemory,
    /// A checkpoint is damaged, unsupported, or does not fit the request.
    Checkpoint,
    /// A tokenizer or its chat template is missing or damaged, or does not suit the request.
    Tokenizer,
    /// Two tokenizers that must agree do not.
    TokenizerParity,
    /// A trigger's options or batch are unusable, in a way that has no kind of its own.
    TriggerBinding,
    /// A caption has no placeholder, or the placeholder or its replacement is empty.
    TriggerPlaceholder,
    /// A text does not hold the trigger.
    TriggerNotFound,
    /// A caption already holds the trigger, or a chat template adds, drops or changes it.
    TriggerConflict,
    /// A length limit would cut a trigger.
    TriggerTruncation,
    /// A trigger is not one known token, or has no id inside the embedding table.
    TriggerAtomicity,
    /// Reading or writing a file failed.
    Io,
    /// An error of the caller's own, from [`Error::other`].
    Other,
    /// The condition of a [`debug::check`](crate::debug::check) was false.
    CheckFailed,
    /// A NaN or an infinity reached a result while [floats were checked](crate::debug::Checks::Floats).
    NotFinite,
    /// A job of several hosts could not be joined, or has failed: a host is dead or late, or runs another program.
    Job,
}

/// A choice of the caller's that would get past an error. A program with options of its own can name those instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Allowing an earlier checkpoint to be replaced.
    Force,
    /// Allowing tokens that are in use to be cut.
    CutTokens,
    /// Giving an axis map.
    AxisMap,
    /// Routing each token to fewer experts.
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

/// An error whose message names the operation, the tree path, the cause and the caller's line.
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
pub struct Error(Box<Inner>);

struct Inner {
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
        // A message of the user's own stays as it is.
        let location = Origin::current().location.filter(|_| kind != ErrorKind::Other);
        Self(Box::new(Inner {
            kind,
            operation: None,
            message: message.into(),
            path: None,
            remedy: None,
            location,
            source: None,
        }))
    }

    /// Wraps an error or a message of your own, to return it from a closure.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = error.into();
        Self::new(ErrorKind::Other, source.to_string()).caused_by(source)
    }

    /// An I/O failure, read as "cannot {action} {path}: {cause}".
    pub(crate) fn io(action: &str, path: &Path, cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display())).caused_by(cause)
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path of the tree node at fault, if there is one.
    pub fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// What would get past the error, if a choice of the caller's would. The message then ends with `; ` and this.
    #[doc(hidden)]
    pub fn remedy(&self) -> Option<Remedy> {
        self.0.remedy
    }

    pub(crate) fn with_remedy(mut self, remedy: Remedy) -> Self {
        self.0.remedy = Some(remedy);
        self
    }

    /// The place in your code that called the operation that failed, if an operation on arrays or trees did.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.location
    }

    pub(crate) fn caused_by(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.0.source = Some(source.into());
        self
    }

    /// Names the operation. The outermost name wins, since it is the one that the user wrote.
    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        self.0.operation = Some(operation);
        self
    }

    /// Puts `context` in front of the whole message so far.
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

    /// Says at which node of a tree the error arose.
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

// `fn main() -> Result<()>` and `unwrap` print this form, so it is the readable one too.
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

/// Builds an [`Error`] of a kind from a format string.
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] of a kind.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::err!($($error)+)) };
}

/// Returns an [`Error`] of a kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, err};

/// Joins items with commas, for messages.
pub(crate) fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
