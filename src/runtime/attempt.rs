//! The record of one attempt to find and load a plugin, as errors, logs and `axtree doctor` show it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// How an attempt to use a plugin ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum AttemptOutcome {
    Loaded,
    Absent,
    MissingDependency,
    WrongApiVersion,
    NoDevice,
    /// Another process is using the device.
    Busy,
    WrongPlatform,
    Broken,
    /// A limit on the process's memory leaves no room for the plugin.
    OutOfMemory,
    /// The plugin was not loaded, because loading it would not be safe.
    Refused,
}

impl fmt::Display for AttemptOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loaded => "loaded",
            Self::Absent => "absent",
            Self::MissingDependency => "missing dependency",
            Self::WrongApiVersion => "wrong C API version",
            Self::NoDevice => "no device",
            Self::Busy => "busy",
            Self::WrongPlatform => "wrong platform",
            Self::Broken => "broken",
            Self::OutOfMemory => "out of memory",
            Self::Refused => "refused",
        })
    }
}

/// One plugin that was looked for or tried.
#[derive(Clone, Serialize)]
pub(crate) struct Attempt {
    /// The name of the plugin's wheel, or `None` if the user gave the path of the library.
    pub(super) package: Option<&'static str>,
    /// The library that was tried, or `None` if no copy of the package was found.
    #[serde(serialize_with = "serialize_lossy_path")]
    pub(super) library: Option<PathBuf>,
    pub(super) outcome: AttemptOutcome,
    /// Why the attempt failed. It is empty for a plugin that loaded.
    pub(super) detail: String,
}

/// Serde's own impl for paths fails on a path that is not UTF-8.
fn serialize_lossy_path<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.library {
            Some(library) => write!(f, "{}: {}", library.display(), self.outcome)?,
            None => write!(f, "{}: {}", self.package.unwrap_or_default(), self.outcome)?,
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, " ({})", self.detail) }
    }
}
