//! The process's launches that have not finished, and an exit that waits for them.

use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::event::Event;
use super::queue::{Launch, LaunchQueue};
use crate::error::Result;
use crate::job::member;

static QUEUE: LaunchQueue<SmallVec<[Event; 1]>> = LaunchQueue::new();

/// Read-locked while a thread compiles or launches, and write-locked for good at exit.
static RUNNING: RwLock<()> = RwLock::new(());

/// Holds off the end of the process, which would destroy the plugin's statics under our feet.
pub(crate) fn working() -> RwLockReadGuard<'static, ()> {
    RUNNING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Whether some thread compiles, launches or exits at this moment.
pub(super) fn is_working() -> bool {
    RUNNING.try_write().is_err()
}

/// A launch has one event for each device.
impl Launch for SmallVec<[Event; 1]> {
    fn is_ready(&self) -> bool {
        self.iter().all(Event::is_ready)
    }

    fn wait(&self) {
        // A failure is reported by the launch's outputs, to whoever reads them.
        self.iter().for_each(|event| drop(event.wait_while_job_lasts()));
    }
}

/// Calls `start` when there is room for one more launch, and records the launch.
pub(super) fn launch(devices: usize, start: impl FnOnce() -> Result<SmallVec<[Event; 1]>>) -> Result<()> {
    let _working = working();
    if QUEUE.launch(devices > 1, || member().map_or(Ok(()), |member| member.check()).and_then(|()| start()))? {
        arm_this_thread();
    }
    Ok(())
}

/// Refuses new work for good, and waits for the launches in flight.
pub(super) extern "C" fn shut_down() {
    static SHUT: Once = Once::new();
    SHUT.call_once(|| {
        std::mem::forget(RUNNING.write());
        QUEUE.drain();
    });
}

/// Waits for the launches in flight when its thread ends, or calls `exit`.
///
/// An exit handler comes too late: a matrix product generates code into statics as it first runs,
/// and their destructors, being younger, would unmap it first. A thread's own destructors run
/// before all of those.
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

extern "C" fn arm_this_thread() {
    thread_local!(static GUARD: DrainOnExit = const { DrainOnExit });
    let _ = GUARD.try_with(|_| ());
}

/// The main thread may return without ever having launched anything, so it is armed at the start.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing that `main` sets up.
#[unsafe(link_section = ".init_array")]
static ARM_MAIN_THREAD: extern "C" fn() = arm_this_thread;

/// Does what can still be done when a thread with no [`Guard`] calls `exit`.
///
/// Exit handlers run last-in first-out, so this is called after the plugin has built its first
/// executable, and with it most statics that a running program needs.
pub(super) fn drain_at_exit() {
    static REGISTERED: Once = Once::new();
    // SAFETY: `shut_down` takes no arguments and does not unwind.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(shut_down);
    });
}
