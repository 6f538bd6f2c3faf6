//! The environment variables that plugins read as they load. They take these settings in no other way.
//!
//! The environment may be written only while the process has one thread, so that is done before `main`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::hardware::Hardware;
use super::settings::variable;
use crate::pjrt::set_variables_if_alone;

/// Without it, libtpu calls a cloud's metadata server.
const SKIP_METADATA_QUERY: &str = "TPU_SKIP_MDS_QUERY";

// SAFETY: the section lists functions for the loader to call before `main`. This one ignores the
// arguments that it is passed, and needs nothing that Rust's runtime sets up.
#[cfg(target_os = "linux")]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = set_defaults;

extern "C" fn set_defaults() {
    let mut variables = Vec::new();
    variables.extend(variable("TF_CPP_MIN_LOG_LEVEL").is_none().then_some(("TF_CPP_MIN_LOG_LEVEL", "1")));
    if !Hardware::detect().tpu {
        variables.extend((!skips_metadata_query()).then_some((SKIP_METADATA_QUERY, "1")));
        variables.extend(variable("TPU_LOG_DIR").is_none().then_some(("TPU_LOG_DIR", "disabled")));
    }
    set_variables_if_alone(&variables);
}

fn skips_metadata_query() -> bool {
    variable(SKIP_METADATA_QUERY).is_some_and(|value| value == "1")
}

/// Makes the environment ready for `library`, or says why it must not be loaded.
///
/// There is work left only if the program has changed the variables, or had threads before this code
/// was loaded, as the host of a shared library may.
pub(super) fn prepare_for(library: &Path) -> Result<(), String> {
    set_defaults();
    // Any library may be libtpu under another name, so it is told by the variable that it reads.
    if skips_metadata_query() || Hardware::detect().tpu || !contains(library, SKIP_METADATA_QUERY).unwrap_or(true) {
        return Ok(());
    }
    Err(format!(
        "with no TPU here, it would call a cloud's metadata server; start the program with {SKIP_METADATA_QUERY}=1, \
         which axtree cannot set while other threads run"
    ))
}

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
