//! A bound on the launches that have not finished. No shared lock is held while one is waited for.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::Result;

/// From 32 queued launches on, those with collectives deadlock the CPU plugin.
const LIMIT: usize = 28;
/// The launches left running when a call returns. The bound keeps a fast loop from allocating
/// outputs far ahead of the device.
const AHEAD: usize = 16;

pub(super) trait Launch {
    fn is_ready(&self) -> bool;
    fn wait(&self);
}

/// A launch stays in the queue until it has finished, so that an exit sees it. Its own lock is held by
/// the one thread that waits for its events.
type Slot<L> = Arc<Mutex<L>>;

pub(super) struct LaunchQueue<L> {
    /// The launches that some thread is making, and those in `pending`.
    count: AtomicUsize,
    /// Oldest first.
    pending: Mutex<VecDeque<Slot<L>>>,
    /// Devices that queued two programs with collectives in different orders would wait for each other.
    collective: Mutex<()>,
}

impl<L: Launch> LaunchQueue<L> {
    pub const fn new() -> Self {
        Self { count: AtomicUsize::new(0), pending: Mutex::new(VecDeque::new()), collective: Mutex::new(()) }
    }

    fn pending(&self) -> MutexGuard<'_, VecDeque<Slot<L>>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `start` when there is room, and tells whether its launch was left running.
    pub fn launch(&self, is_collective: bool, start: impl FnOnce() -> Result<L>) -> Result<bool> {
        let one_more = |count| (count < LIMIT).then_some(count + 1);
        while self.count.fetch_update(Ordering::AcqRel, Ordering::Acquire, one_more).is_err() {
            let oldest = self.pending().front().cloned();
            oldest.map_or_else(|| std::thread::sleep(Duration::from_micros(50)), |oldest| self.finish(&oldest));
        }
        let started = {
            let _in_order = is_collective.then(|| self.collective.lock());
            start()
        };
        match started {
            Ok(launch) if !launch.is_ready() => self.pending().push_back(Arc::new(Mutex::new(launch))),
            over => {
                self.count.fetch_sub(1, Ordering::AcqRel);
                return over.map(|_| false);
            }
        }
        while let Some(oldest) = self.overdue() {
            self.finish(&oldest);
        }
        Ok(true)
    }

    /// The oldest launch, if it has finished or there are too many.
    fn overdue(&self) -> Option<Slot<L>> {
        let pending = self.pending();
        let is_ready = |slot: &Slot<L>| slot.try_lock().is_ok_and(|launch| launch.is_ready());
        pending.front().filter(|oldest| pending.len() >= AHEAD || is_ready(oldest)).cloned()
    }

    /// Waits for a launch that was at the front, and removes it unless another thread has.
    fn finish(&self, oldest: &Slot<L>) {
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

    /// A launch that says when it is waited for, and runs until the other end of `finished` is dropped.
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
            scope
                .spawn(|| (1..AHEAD).for_each(|_| assert!(queue.launch(true, || launch(false, channel().1)).unwrap())));
            is_awaited.recv().unwrap();
            let are_free = queue.pending.try_lock().is_ok() && queue.collective.try_lock().is_ok();
            let has_launched = are_free && queue.launch(true, || launch(true, channel().1)).is_ok();
            let in_flight = queue.count.load(Ordering::Acquire);
            drop(finish);
            assert!(has_launched && in_flight == AHEAD);
        });
        queue.drain();
        assert_eq!((queue.count.into_inner(), queue.pending.into_inner().unwrap().len()), (0, 0));
    }
}
