//! Launches that have not finished: their number is bounded, and exit waits for them.

use std::collections::VecDeque;
use std::sync::{Mutex, Once, PoisonError, RwLock, RwLockReadGuard};

use super::event::Event;

/// About 36 queued launches with collectives deadlock the CPU plugin. The bound also keeps a fast
/// loop from allocating outputs far ahead of the device.
const LIMIT: usize = 16;

static PENDING: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());

/// Read-locked while a thread compiles or launches, and write-locked for good at exit.
static RUNNING: RwLock<()> = RwLock::new(());

/// Holds off the end of the process, which would destroy the plugin's statics under our feet.
pub(super) fn working() -> RwLockReadGuard<'static, ()> {
    RUNNING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Records a launch, and waits for the oldest ones if there are too many.
pub(super) fn track(done: Event) {
    if done.is_ready() {
        return;
    }
    let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
    pending.push_back(done);
    while let Some(oldest) = pending.front()
        && (pending.len() >= LIMIT || oldest.is_ready())
    {
        // A failure is reported by the launch's outputs, to whoever reads them.
        let _ = oldest.wait();
        pending.pop_front();
    }
}

/// Makes the process drain its launches when it exits.
///
/// Exit handlers run last-in first-out, so this is called after the plugin has built its first
/// executable, and with it the statics that a running program needs.
pub(super) fn drain_at_exit() {
    extern "C" fn drain() {
        std::mem::forget(RUNNING.write());
        for launch in PENDING.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            let _ = launch.wait();
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: `drain` takes no arguments and does not unwind.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(drain);
    });
}
