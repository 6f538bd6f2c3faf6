//! A queue that bounds the number of unfinished launches. No shared lock is held while a thread waits for a launch.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::Result;

/// The hard limit across all threads. With 32 or more launches queued, those with collectives deadlock the CPU plugin.
const MAX_LAUNCHES: usize = 28;
/// A call that fills the queue to this length waits for the oldest launch. This keeps a fast loop from allocating
/// outputs far ahead of the device.
const MAX_RUNNING_AHEAD: usize = 16;

/// Work that a device has been given. Tests substitute a fake for PJRT's events.
pub(super) trait Launch {
    fn is_ready(&self) -> bool;
    fn wait(&self);
}

/// A launch stays in the queue until it has finished, so that the exit can wait for it. The thread that waits for its
/// events holds its lock.
type QueuedLaunch<L> = Arc<Mutex<L>>;

pub(super) struct LaunchQueue<L> {
    /// The number of launches that are being submitted, plus those in `pending`.
    count: AtomicUsize,
    /// The launches that have been submitted, oldest first.
    pending: Mutex<VecDeque<QueuedLaunch<L>>>,
    /// Held while a launch with collectives is submitted. Devices that queued two such programs in different orders
    /// would deadlock.
    collective: Mutex<()>,
}

impl<L: Launch> LaunchQueue<L> {
    pub const fn new() -> Self {
        Self { count: AtomicUsize::new(0), pending: Mutex::new(VecDeque::new()), collective: Mutex::new(()) }
    }

    fn pending(&self) -> MutexGuard<'_, VecDeque<QueuedLaunch<L>>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `start` once there is room in the queue, and returns whether its launch was left running.
    pub fn launch(&self, is_collective: bool, start: impl FnOnce() -> Result<L>) -> Result<bool> {
        let one_more = |count| (count < MAX_LAUNCHES).then_some(count + 1);
        while self.count.fetch_update(Ordering::AcqRel, Ordering::Acquire, one_more).is_err() {
            let oldest = self.pending().front().cloned();
            match oldest {
                Some(oldest) => self.finish(&oldest),
                // Every slot is taken by a thread that is still submitting its launch.
                None => std::thread::sleep(Duration::from_micros(50)),
            }
        }
        let started = {
            let _in_order = is_collective.then(|| self.collective.lock());
            start()
        };
        match started {
            Ok(launch) if !launch.is_ready() => self.pending().push_back(Arc::new(Mutex::new(launch))),
            finished_or_failed => {
                self.count.fetch_sub(1, Ordering::AcqRel);
                return finished_or_failed.map(|_| false);
            }
        }
        while let Some(oldest) = self.next_to_finish() {
            self.finish(&oldest);
        }
        Ok(true)
    }

    /// The oldest launch, if it has finished or the queue is too long.
    fn next_to_finish(&self) -> Option<QueuedLaunch<L>> {
        let pending = self.pending();
        let is_ready = |slot: &QueuedLaunch<L>| slot.try_lock().is_ok_and(|launch| launch.is_ready());
        pending.front().filter(|oldest| pending.len() >= MAX_RUNNING_AHEAD || is_ready(oldest)).cloned()
    }

    /// Waits for a launch that was at the front of the queue, and removes it unless another thread already has.
    fn finish(&self, oldest: &QueuedLaunch<L>) {
        oldest.lock().unwrap_or_else(PoisonError::into_inner).wait();
        if self.pending().pop_front_if(|front| Arc::ptr_eq(front, oldest)).is_some() {
            self.count.fetch_sub(1, Ordering::AcqRel);
        }
    }

    /// Waits for the launches that are in the queue now.
    pub fn drain(&self) {
        let pending = self.pending().clone();
        pending.iter().for_each(|oldest| self.finish(oldest));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use super::*;

    /// A launch that signals when a thread waits for it, and runs until the sender of `finished` is dropped.
    struct Stalled {
        is_ready: bool,
        awaited: Sender<()>,
        finished: Receiver<()>,
    }

    impl Launch for Stalled {
        fn is_ready(&self) -> bool {
            self.is_ready
        }

        fn wait(&self) {
            let _ = (self.awaited.send(()), self.finished.recv());
        }
    }

    #[test]
    fn a_thread_that_waits_for_a_device_holds_no_shared_lock() {
        let queue = LaunchQueue::new();
        let ((awaited, is_awaited), (finish, finished)) = (channel(), channel());
        let launch = |is_ready, finished| Ok(Stalled { is_ready, awaited: awaited.clone(), finished });
        queue.launch(true, || launch(false, finished)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (1..MAX_RUNNING_AHEAD).for_each(|_| assert!(queue.launch(true, || launch(false, channel().1)).unwrap()))
            });
            is_awaited.recv().unwrap();
            let are_free = queue.pending.try_lock().is_ok() && queue.collective.try_lock().is_ok();
            let has_launched = are_free && queue.launch(true, || launch(true, channel().1)).is_ok();
            let in_flight = queue.count.load(Ordering::Acquire);
            drop(finish);
            assert!(has_launched && in_flight == MAX_RUNNING_AHEAD);
        });
        queue.drain();
        assert_eq!((queue.count.into_inner(), queue.pending.into_inner().unwrap().len()), (0, 0));
    }
}
