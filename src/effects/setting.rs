//! Which automatic checks are enabled.

use std::sync::LazyLock;

use crate::error::{Result, err};
use crate::origin::{Checks, Origin};

const VARIABLE: &str = "AXTREE_CHECK";

/// The checks for an operation from `origin`: those of the enclosing `with_checks`, or else those of `AXTREE_CHECK`.
pub(super) fn checks_at(origin: &Origin) -> Result<Checks> {
    static FROM_ENVIRONMENT: LazyLock<Result<Checks, String>> = LazyLock::new(|| {
        let value = std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
        match value.to_ascii_lowercase().as_str() {
            "" | "0" | "false" | "no" | "off" => Ok(Checks::Off),
            "1" | "true" | "yes" | "on" | "all" => Ok(Checks::All),
            "floats" => Ok(Checks::Floats),
            "indices" => Ok(Checks::Indices),
            _ => Err(value),
        }
    });
    match (origin.checks, &*FROM_ENVIRONMENT) {
        (Some(checks), _) | (None, &Ok(checks)) => Ok(checks),
        (None, Err(value)) => {
            Err(err!(InvalidArgument, "{VARIABLE} must be all, floats, indices or off, not {value:?}"))
        }
    }
}

pub(crate) fn current_checks() -> Result<Checks> {
    checks_at(&Origin::current())
}
