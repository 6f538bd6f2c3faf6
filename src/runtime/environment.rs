//! The environment variables that plugins read while they load. There is no other way to pass these settings.
//!
//! Writing the environment is safe only while the process has one thread, so it is done before `main`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::hardware::Hardware;
use super::settings::variable;
use crate::pjrt::set_variables_if_alone;

/// Unless this variable is 1, libtpu queries a cloud's metadata server.
const SKIP_METADATA_QUERY: &str = "TPU_SKIP_MDS_QUERY";

const TPU_FLAGS: &str = "LIBTPU_INIT_ARGS";
/// JAX turns this flag on for every TPU, so libtpu is best tested with it.
const LAUNCH_BARRIER: &str = "xla_tpu_use_enhanced_launch_barrier";

// SAFETY: the section lists functions for the loader to call before `main`. This one ignores the
// arguments that it is passed, and needs nothing that Rust's runtime sets up.
#[cfg(target_os = "linux")]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = set_defaults;

extern "C" fn set_defaults() {
    let variables = defaults(Hardware::detect().tpu, variable);
    set_variables_if_alone(&variables.iter().map(|(name, value)| (*name, value.as_str())).collect::<Vec<_>>());
}

/// The variables to set, and their values. `read` returns a variable's current value.
fn defaults(has_tpu: bool, read: impl Fn(&str) -> Option<OsString>) -> Vec<(&'static str, String)> {
    let unless_set = |name: &'static str, value: &str| read(name).is_none().then(|| (name, value.to_owned()));
    let mut variables = Vec::from_iter(unless_set("TF_CPP_MIN_LOG_LEVEL", "1"));
    if has_tpu {
        let flags = read(TPU_FLAGS).unwrap_or_default().into_string().ok();
        let flags_without_barrier = flags.filter(|flags| !flags.contains(LAUNCH_BARRIER));
        variables.extend(flags_without_barrier.map(|flags| (TPU_FLAGS, format!("{flags} --{LAUNCH_BARRIER}=true"))));
    } else {
        let would_query = read(SKIP_METADATA_QUERY).is_none_or(|value| value != "1");
        variables.extend(would_query.then(|| (SKIP_METADATA_QUERY, "1".into())));
        variables.extend(unless_set("TPU_LOG_DIR", "disabled"));
    }
    variables
}

fn skips_metadata_query() -> bool {
    variable(SKIP_METADATA_QUERY).is_some_and(|value| value == "1")
}

/// Prepares the environment for loading `library`, or returns the reason why it must not be loaded.
///
/// The variables are normally set already. They are not if the program has changed them, or if it had threads before
/// this code was loaded, as can happen when axtree is part of a shared library.
pub(super) fn prepare_for(library: &Path) -> Result<(), String> {
    set_defaults();
    // Any library could be a renamed libtpu, so libtpu is recognized by the name of the variable that it reads.
    if skips_metadata_query() || Hardware::detect().tpu || !contains(library, SKIP_METADATA_QUERY).unwrap_or(true) {
        return Ok(());
    }
    Err(format!(
        "this machine has no TPU, so libtpu would query a cloud's metadata server; start the program with \
         {SKIP_METADATA_QUERY}=1, which axtree cannot set while other threads are running"
    ))
}

/// Whether the file contains `text`. It is read a megabyte at a time.
fn contains(path: &Path, text: &str) -> io::Result<bool> {
    let (mut file, mut window) = (File::open(path)?, Vec::new());
    while file.by_ref().take(1 << 20).read_to_end(&mut window)? > 0 {
        if memchr::memmem::find(&window, text.as_bytes()).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(text.len()));
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tpu_gets_the_launch_barrier_after_the_users_flags_unless_they_name_it() {
        let flags = |has_tpu, user_flags: Option<&str>| {
            let variables = defaults(has_tpu, |name| user_flags.filter(|_| name == "LIBTPU_INIT_ARGS").map(Into::into));
            assert_eq!(variables.iter().any(|(name, _)| *name == "TPU_SKIP_MDS_QUERY"), !has_tpu);
            variables.into_iter().find(|(name, _)| *name == "LIBTPU_INIT_ARGS").map(|(_, value)| value)
        };
        assert_eq!(flags(true, None).unwrap().trim(), "--xla_tpu_use_enhanced_launch_barrier=true");
        assert_eq!(flags(true, Some("--a=1")).unwrap(), "--a=1 --xla_tpu_use_enhanced_launch_barrier=true");
        assert_eq!(flags(true, Some("--xla_tpu_use_enhanced_launch_barrier=false")), None);
        assert_eq!(flags(false, None), None);
    }
}
