//! Launches that have not finished: their number is bounded, and exit waits for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use smallvec::SmallVec;

use super::event::Event;
use crate::error::Result;

/// From 32 queued launches on, those with collectives deadlock the CPU plugin.
const LIMIT: usize = 28;
/// The launches left running when a call returns. The bound keeps a fast loop from allocating
/// outputs far ahead of the device.
const AHEAD: usize = 16;

/// The events of one launch, one for each device.
type Launch = SmallVec<[Event; 1]>;

/// The launches that some thread is making, and those in `PENDING`.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static PENDING: Mutex<VecDeque<Launch>> = Mutex::new(VecDeque::new());
/// Devices that queued two programs with collectives in different orders would wait for each other.
static COLLECTIVE: Mutex<()> = Mutex::new(());

/// Read-locked while a thread compiles or launches, and write-locked for good at exit.
static RUNNING: RwLock<()> = RwLock::new(());

/// Holds off the end of the process, which would destroy the plugin's statics under our feet.
pub(super) fn working() -> RwLockReadGuard<'static, ()> {
    RUNNING.read().unwrap_or_else(PoisonError::into_inner)
}

fn pending() -> MutexGuard<'static, VecDeque<Launch>> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `start` when there is room for one more launch, and records the launch.
pub(super) fn launch(devices: usize, start: impl FnOnce() -> Result<Launch>) -> Result<()> {
    let _working = working();
    let _in_order = (devices > 1).then(|| COLLECTIVE.lock());
    while COUNT.fetch_update(Ordering::AcqRel, Ordering::Acquire, |count| (count < LIMIT).then_some(count + 1)).is_err()
    {
        let oldest = pending().pop_front();
        oldest.map_or_else(|| std::thread::sleep(Duration::from_micros(50)), finish);
    }
    match start() {
        Ok(launch) if !launch.iter().all(Event::is_ready) => {
            arm_this_thread();
            let mut pending = pending();
            pending.push_back(launch);
            while let Some(oldest) = pending.front()
                && (pending.len() >= AHEAD || oldest.iter().all(Event::is_ready))
            {
                pending.pop_front().into_iter().for_each(finish);
            }
            Ok(())
        }
        over => {
            COUNT.fetch_sub(1, Ordering::AcqRel);
            over.map(drop)
        }
    }
}

fn finish(launch: Launch) {
    // A failure is reported by the launch's outputs, to whoever reads them.
    launch.iter().for_each(|event| drop(event.wait()));
    COUNT.fetch_sub(1, Ordering::AcqRel);
}

/// Refuses new work for good, and waits for the launches in flight.
extern "C" fn shut_down() {
    static SHUT: Once = Once::new();
    SHUT.call_once(|| {
        std::mem::forget(RUNNING.write());
        pending().drain(..).for_each(finish);
    });
}

/// Waits for the launches in flight when its thread ends, or calls `exit`.
///
/// An exit handler comes too late: a matrix product generates code into statics as it first runs,
/// and their destructors, being younger, would unmap it first. A thread's own destructors run
/// before all of those.
struct Guard;

impl Drop for Guard {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        // SAFETY: neither call has a precondition.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) } {
            // The main thread ends only with the process.
            return shut_down();
        }
        pending().drain(..).for_each(finish);
    }
}

extern "C" fn arm_this_thread() {
    thread_local!(static GUARD: Guard = const { Guard });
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
