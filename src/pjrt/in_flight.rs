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

/// Makes the process drain its launches when it exits.
///
/// Exit handlers run last-in first-out, so this is called after the plugin has built its first
/// executable, and with it the statics that a running program needs.
pub(super) fn drain_at_exit() {
    extern "C" fn drain() {
        std::mem::forget(RUNNING.write());
        pending().drain(..).for_each(finish);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: `drain` takes no arguments and does not unwind.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(drain);
    });
}
