//! Process-wide state that plugins depend on: the environment, the threads and the allocator.

/// A field of `/proc/self/status`.
pub(crate) fn status(field: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// Sets environment variables if the process has only one thread, and otherwise does nothing. C code reads the
/// environment without a lock, so a write could crash any other thread.
pub(crate) fn set_variables_if_alone(variables: &[(&str, &str)]) {
    if !variables.is_empty() && status("Threads").is_some_and(|count| count == "1") {
        for (name, value) in variables {
            // SAFETY: there is no other thread, and only this one could start another.
            unsafe { std::env::set_var(name, value) };
        }
    }
}

/// Makes new threads share one heap. By default, glibc reserves 64 MiB of address space for each thread's heap, until
/// the address space runs out.
pub(crate) fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes no pointers, and locks the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
