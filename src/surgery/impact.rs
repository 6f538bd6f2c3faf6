//! How much a change affects a model's outputs, and how certain that is.

use std::fmt;

/// How much the outputs change, before any further training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// The change is hardly larger than rounding error.
    Negligible,
    /// The model still works, but less well. A language model's perplexity at most about triples.
    Small,
    /// The model is much worse until it is trained again.
    Large,
    /// The model is of no use until it is trained again.
    Ruinous,
    /// Only running the model can tell.
    Unknown,
}

/// The evidence for a [`Severity`]. axtree never runs the model to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Certainty {
    /// The severity follows from the model's mathematics.
    Certain,
    /// The severity is estimated from this checkpoint's weights.
    Estimated,
    /// The severity is what such a change usually does to a trained model.
    Typical,
}

/// A warning about the model's outputs, with its severity.
///
/// It prints as the severity in brackets and then the warning: `[small in most models] interpolating …`. See the
/// example of [`Resize`](super::Resize).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Impact {
    /// How much the outputs change.
    pub severity: Severity,
    /// The evidence for the severity.
    pub certainty: Certainty,
    /// The text of the warning, which is also in [`ResizeReport::warnings`](super::ResizeReport::warnings).
    pub warning: String,
}

impl Impact {
    pub(crate) fn new(severity: Severity, certainty: Certainty, warning: impl Into<String>) -> Self {
        Self { severity, certainty, warning: warning.into() }
    }

    /// A warning for a change whose severity cannot be estimated.
    pub(crate) fn unknown(warning: impl Into<String>) -> Self {
        Self::new(Severity::Unknown, Certainty::Typical, warning)
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Negligible => "negligible",
            Self::Small => "small",
            Self::Large => "large",
            Self::Ruinous => "ruinous",
            Self::Unknown => "unknown",
        })
    }
}

impl fmt::Display for Certainty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Certain => "certain",
            Self::Estimated => "estimated",
            Self::Typical => "typical",
        })
    }
}

impl fmt::Display for Impact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, certainty, warning } = self;
        match (severity, certainty) {
            (Severity::Unknown, _) => write!(f, "[size unknown] {warning}"),
            (_, Certainty::Certain) => write!(f, "[{severity}] {warning}"),
            (_, Certainty::Estimated) => write!(f, "[{severity}, estimated from the weights] {warning}"),
            (_, Certainty::Typical) => write!(f, "[{severity} in most models] {warning}"),
        }
    }
}
