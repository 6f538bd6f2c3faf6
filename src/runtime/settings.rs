//! The environment variables that the runtime reads.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use etcetera::BaseStrategy;

use crate::error::{Result, err};

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn flag(name: &str) -> Option<bool> {
    variable(name).map(|value| !["0", "false", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no)))
}

pub(super) fn plugin() -> Option<PathBuf> {
    variable("AXTREE_PLUGIN").map(PathBuf::from)
}

pub(super) fn offline() -> bool {
    flag("AXTREE_OFFLINE").unwrap_or(false)
}

pub(super) fn disk_cache() -> bool {
    flag("AXTREE_DISK_CACHE").unwrap_or(true)
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    match variable("AXTREE_CACHE_DIR") {
        Some(folder) => Ok(folder.into()),
        None => etcetera::choose_base_strategy()
            .map(|folders| folders.cache_dir().join("axtree"))
            .map_err(|_| err!(Plugin, "there is no home folder to keep the XLA plugin in; set AXTREE_CACHE_DIR")),
    }
}

/// Each live executable costs about 100 KB and three memory maps, and loading fails near 21,000.
pub(super) fn max_executables() -> Result<NonZeroUsize> {
    let name = "AXTREE_MAX_EXECUTABLES";
    let value = variable(name).unwrap_or_else(|| "2048".into());
    let count = value.to_str().and_then(|value| value.parse().ok());
    count.ok_or_else(|| err!(InvalidArgument, "{name} must be a positive number, not {value:?}"))
}
