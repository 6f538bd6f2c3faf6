//! How a process exits from a job: together with the other hosts if all is well, and never by hanging.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use super::in_flight;
use crate::error::{Result, err};
use crate::job::{Member, member};

/// How long a call into the plugin may continue after the job has failed.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How many times the watchdog checks during the grace period.
const POLLS: u32 = 50;

/// Set once all hosts have left the job. After that, a closed connection is not a failure.
static HAS_LEFT: AtomicBool = AtomicBool::new(false);
/// The id of the process that joined. A forked child inherits the exit handler, but must not leave the job.
static JOINED_PROCESS_ID: AtomicU32 = AtomicU32::new(0);

/// Ends the process without running the plugin's destructors, which would wait for its devices.
fn exit_immediately(status: c_int) -> ! {
    // SAFETY: a null stream stands for all of C's, and `_exit` has no precondition.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// Starts a watchdog thread that ends the process if it is stuck in the plugin after the job has failed.
///
/// A wait for an event is abandoned when the job fails, so the program gets an error. But a call that blocks inside the
/// plugin, as while NCCL connects, cannot be abandoned.
pub(crate) fn end_if_stuck(member: &'static Member) -> Result<()> {
    let watch = move || {
        let (failure, mut busy_polls) = (member.wait_for_failure(), 0);
        while busy_polls < POLLS {
            std::thread::sleep(GRACE_PERIOD / POLLS);
            if HAS_LEFT.load(Ordering::Acquire) {
                return;
            }
            busy_polls = if in_flight::is_working() { busy_polls + 1 } else { 0 };
        }
        let _ = writeln!(
            std::io::stderr(),
            "axtree: {failure}\naxtree: a call into XLA has not returned {GRACE_PERIOD:?} after that, so this host is \
             exiting"
        );
        exit_immediately(1)
    };
    let started = std::thread::Builder::new().name("axtree-watchdog".into()).spawn(watch);
    started.map(drop).map_err(|cause| err!(Job, "cannot start a thread to watch the job: {cause}"))
}

/// The exit handler. It leaves the job, or fails the job if `status` is not 0.
extern "C" fn leave(status: c_int, _: *mut c_void) {
    let Some(member) = member().filter(|_| JOINED_PROCESS_ID.load(Ordering::Acquire) == std::process::id()) else {
        return;
    };
    if status != 0 {
        member.fail(format_args!("exited with status {status}"));
    }
    in_flight::shut_down();
    HAS_LEFT.store(member.leave().is_ok(), Ordering::Release);
    if member.is_running() && member.check().is_err() {
        exit_immediately(status);
    }
}

/// Makes the process wait for the other hosts when it exits. If its exit status is not 0, it fails the job instead.
pub(crate) fn leave_at_exit() {
    JOINED_PROCESS_ID.store(std::process::id(), Ordering::Release);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        // SAFETY: the handler does not unwind, and ignores its argument.
        unsafe { on_exit(leave, std::ptr::null_mut()) };
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    {
        // Only glibc passes the exit status to a handler.
        extern "C" fn leave_with_success() {
            leave(0, std::ptr::null_mut());
        }
        // SAFETY: the handler does not unwind.
        unsafe { libc::atexit(leave_with_success) };
    }
}
