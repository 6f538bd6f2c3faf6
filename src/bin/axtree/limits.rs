//! Saying why the command ends when a limit on its memory makes XLA or the allocator abort.

use std::sync::OnceLock;

use rustix::process::{Resource, getrlimit};

/// Made beforehand, because nothing can be allocated by then.
static MESSAGE: OnceLock<String> = OnceLock::new();

/// Under `ulimit -v` or `ulimit -d`, turns an abort into a message and the exit code of a failure.
pub fn explain_aborts() {
    let limited = |(resource, flag)| Some((getrlimit(resource).current? >> 20, flag));
    let Some((mebibytes, flag)) = [(Resource::As, "-v"), (Resource::Data, "-d")].into_iter().filter_map(limited).min()
    else {
        return;
    };
    MESSAGE.get_or_init(|| {
        format!(
            "error: aborted, probably because memory is limited to {mebibytes} MiB; raise that with `ulimit {flag}`\n"
        )
    });
    // SAFETY: the handler only reads a finished string, and makes calls that are allowed in a signal handler.
    unsafe { libc::signal(libc::SIGABRT, on_abort as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}

extern "C" fn on_abort(_signal: libc::c_int) {
    let message = MESSAGE.get().map_or("", String::as_str);
    // SAFETY: the pointer and the length are those of a string that lives as long as the process.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1)
    }
}
