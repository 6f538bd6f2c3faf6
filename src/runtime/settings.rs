//! The environment variables that the runtime reads.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use etcetera::BaseStrategy;

use crate::error::{Result, err};

/// The value of an environment variable. An empty value counts as unset.
pub(super) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A boolean variable. Every value other than `0`, `false`, `no` and `off` is true.
pub(super) fn flag(name: &str) -> Option<bool> {
    variable(name).map(|value| !["0", "false", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no)))
}

/// Parses a variable, if it is set. `expected` describes the valid values, for the error.
pub(super) fn parsed<T: FromStr>(name: &str, expected: &str) -> Result<Option<T>> {
    let parse = |value: OsString| {
        let parsed = value.to_str().and_then(|value| value.parse().ok());
        parsed.ok_or_else(|| err!(InvalidArgument, "{name} must be {expected}, not {value:?}"))
    };
    variable(name).map(parse).transpose()
}

pub(super) fn plugin_folders() -> Vec<PathBuf> {
    let folders = variable("AXTREE_PLUGIN_PATH").unwrap_or_default();
    std::env::split_paths(&folders).filter(|folder| !folder.as_os_str().is_empty()).collect()
}

pub(crate) fn plugin_cache() -> Result<PathBuf> {
    Ok(cache_folder()?.join("plugins"))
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

pub(super) fn fused_kernels() -> bool {
    flag("AXTREE_FUSED_KERNELS").unwrap_or(true)
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    match variable("AXTREE_CACHE_DIR") {
        Some(folder) => Ok(folder.into()),
        None => etcetera::choose_base_strategy().map(|folders| folders.cache_dir().join("axtree")).map_err(|_| {
            err!(Plugin, "cannot find a home folder for the cache of XLA's plugins; set AXTREE_CACHE_DIR")
        }),
    }
}

/// How many executables stay loaded. Each costs about 100 KB and three memory mappings, and loading fails near 21,000.
pub(super) fn max_executables() -> Result<NonZeroUsize> {
    const DEFAULT: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
    Ok(parsed("AXTREE_MAX_EXECUTABLES", "a positive number")?.unwrap_or(DEFAULT))
}
