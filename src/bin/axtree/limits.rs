//! Explaining the abort that XLA or the allocator causes when the process reaches a limit on its memory.

use std::sync::OnceLock;

use axtree::ErrorKind;
use rustix::process::{Resource, getrlimit};

use crate::failure::CommandFailure;
use crate::terminal::ReportFormat;

/// The text to write to each file descriptor. It is prepared in advance, because a signal handler cannot allocate.
static ABORT_OUTPUT: OnceLock<Vec<(libc::c_int, String)>> = OnceLock::new();

/// Under `ulimit -v` or `ulimit -d`, turns an abort into an error message and the exit code 1.
pub fn explain_aborts(format: ReportFormat) {
    let limits = [(Resource::As, "-v"), (Resource::Data, "-d")];
    let limit_in_mebibytes = |(resource, flag)| Some((getrlimit(resource).current? >> 20, flag));
    let Some((mebibytes, flag)) = limits.into_iter().filter_map(limit_in_mebibytes).min() else { return };

    let message =
        format!("aborted, probably because memory is limited to {mebibytes} MiB; raise the limit with `ulimit {flag}`");
    let mut output = vec![(libc::STDERR_FILENO, format!("error: {message}\n"))];
    if format == ReportFormat::Json {
        let mut report = CommandFailure::new(ErrorKind::OutOfMemory, message).into_json();
        report["warnings"] = serde_json::json!([]);
        output.push((libc::STDOUT_FILENO, format!("{report:#}\n")));
    }
    ABORT_OUTPUT.get_or_init(|| output);
    // SAFETY: the handler only reads strings that no longer change, and calls only async-signal-safe functions.
    unsafe { libc::signal(libc::SIGABRT, on_abort as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}

extern "C" fn on_abort(_signal: libc::c_int) {
    for (descriptor, text) in ABORT_OUTPUT.get().into_iter().flatten() {
        // SAFETY: the pointer and the length are those of a string that lives as long as the process.
        unsafe { libc::write(*descriptor, text.as_ptr().cast(), text.len()) };
    }
    // SAFETY: `_exit` is async-signal-safe, and runs no destructors.
    unsafe { libc::_exit(1) }
}
