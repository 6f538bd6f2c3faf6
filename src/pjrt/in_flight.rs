//! The launches that have not finished, and waiting for them when the process exits.

use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::event::Event;
use super::queue::{Launch, LaunchQueue};
use crate::error::Result;
use crate::job::member;

static QUEUE: LaunchQueue<SmallVec<[Event; 1]>> = LaunchQueue::new();

/// Read-locked while a thread compiles or launches, and write-locked permanently at exit.
static RUNNING: RwLock<()> = RwLock::new(());

/// Returns a guard that delays the exit of the process, which would destroy the plugin's statics while they are in use.
pub(crate) fn working() -> RwLockReadGuard<'static, ()> {
    RUNNING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Whether some thread is compiling, launching or exiting right now.
pub(super) fn is_working() -> bool {
    RUNNING.try_write().is_err()
}

/// A launch has one event for each device.
impl Launch for SmallVec<[Event; 1]> {
    fn is_ready(&self) -> bool {
        self.iter().all(Event::is_ready)
    }

    fn wait(&self) {
        // A failure is reported later, to whoever reads the launch's outputs.
        self.iter().for_each(|event| drop(event.wait_unless_job_fails()));
    }
}

/// Calls `start` when there is room for one more launch, and records the launch.
pub(super) fn launch(devices: usize, start: impl FnOnce() -> Result<SmallVec<[Event; 1]>>) -> Result<()> {
    let _working = working();
    let start_unless_job_failed = || member().map_or(Ok(()), |member| member.check()).and_then(|()| start());
    let is_still_running = QUEUE.launch(devices > 1, start_unless_job_failed)?;
    if is_still_running {
        drain_when_thread_ends();
    }
    Ok(())
}

/// Blocks all new work permanently, and waits for the launches in flight.
pub(super) extern "C" fn shut_down() {
    static SHUT: Once = Once::new();
    SHUT.call_once(|| {
        std::mem::forget(RUNNING.write());
        QUEUE.drain();
    });
}

/// A thread-local guard that waits for the launches in flight when its thread ends or calls `exit`.
///
/// An exit handler would run too late. A matrix product generates code into statics when it first runs. Their
/// destructors are registered after our handler, so they would run before it and unmap that code. Thread-local
/// destructors run before all of those.
struct DrainOnExit;

impl Drop for DrainOnExit {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        // SAFETY: neither call has a precondition.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) } {
            // The main thread ends only with the process.
            return shut_down();
        }
        QUEUE.drain();
    }
}

extern "C" fn drain_when_thread_ends() {
    thread_local!(static GUARD: DrainOnExit = const { DrainOnExit });
    let _ = GUARD.try_with(|_| ());
}

/// The main thread may return without ever launching anything, so its guard is created before `main`.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing that `main` sets up.
#[unsafe(link_section = ".init_array")]
static DRAIN_WHEN_MAIN_ENDS: extern "C" fn() = drain_when_thread_ends;

/// Registers an exit handler, as the best remaining option for when a thread without a [`DrainOnExit`] calls `exit`.
///
/// Exit handlers run in reverse order of registration. So this is called after the plugin has built its first
/// executable, by which time it has created most of the statics that a running program needs.
pub(super) fn drain_at_exit() {
    static REGISTERED: Once = Once::new();
    // SAFETY: `shut_down` takes no arguments and does not unwind.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(shut_down);
    });
}
