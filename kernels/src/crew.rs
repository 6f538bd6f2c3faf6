//! A parallel loop for jobs that take only microseconds, and come hundreds of times in a row.
//!
//! Waking a thread takes as long as such a job. So the calling thread starts at once, and helper threads from the pool
//! join it when they can. After a job they spin for a while, waiting for the next one, before they go back to sleep.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use crate::threads::pool;

/// How long a helper spins while it waits for another job. This is longer than the elementwise work that XLA does
/// between two matrix products of a layer.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// A helper leaves after this long however busy it is, since other kernels may be waiting for its thread.
const LONGEST_STAY: Duration = Duration::from_millis(10);

type Job<'a> = &'a (dyn Fn() + Sync);

/// The current job. A helper holds the read lock while it works.
static JOB: RwLock<Option<Job>> = RwLock::new(None);
/// Whether a caller currently owns `JOB`.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);
/// How many jobs have been posted. Helpers watch this, and so do not contend for the lock.
static POSTED: AtomicUsize = AtomicUsize::new(0);
static HELPERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread is running a task. Work that a task shares out stays on the task's thread.
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// How many threads can work on a job that this thread starts.
pub fn thread_count() -> usize {
    if IS_IN_TASK.get() {
        return 1;
    }
    pool().map_or(1, |pool| pool.current_num_threads())
}

/// Calls `work` for each of `tasks`, on this thread and on any helpers that arrive in time.
pub fn share<T>(tasks: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let threads = thread_count().min(tasks.len());
    if threads < 2 {
        return tasks.for_each(work);
    }
    let (tasks, has_failed) = (Mutex::new(tasks), AtomicBool::new(false));
    let next = || tasks.lock().ok()?.next();
    let job = || {
        IS_IN_TASK.set(true);
        if catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(next).for_each(&work))).is_err() {
            has_failed.store(true, Ordering::Relaxed);
        }
        IS_IN_TASK.set(false);
    };
    let posting = Posting::new(&job);
    recruit(threads - 1);
    job();
    drop(posting);
    assert!(!has_failed.into_inner(), "a task failed");
}

/// A job that helpers can see. Dropping it waits for the helpers that are still working on it.
struct Posting<'a>(std::marker::PhantomData<Job<'a>>);

impl<'a> Posting<'a> {
    fn new(job: Job<'a>) -> Self {
        // XLA runs independent products at once. The second caller helps with the first job, and then posts its own.
        while IS_TAKEN.swap(true, Ordering::Acquire) {
            help();
            std::thread::yield_now();
        }
        // SAFETY: the job is reached only under the read lock, and `drop` takes it away under the write lock
        // before 'a ends. `share`, the only user, never leaks the posting.
        replace_job(Some(unsafe { std::mem::transmute::<Job<'a>, Job<'static>>(job) }));
        POSTED.fetch_add(1, Ordering::Release);
        Self(std::marker::PhantomData)
    }
}

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        replace_job(None);
        IS_TAKEN.store(false, Ordering::Release);
    }
}

fn replace_job(job: Option<Job<'static>>) {
    // A helper's last task ends sooner than a sleeping thread would wake, unless that helper has lost its core.
    let start = Instant::now();
    let mut slot = loop {
        match JOB.try_write() {
            Ok(slot) => break slot,
            Err(_) if start.elapsed() < SPIN_TIME => std::hint::spin_loop(),
            Err(_) => break JOB.write().unwrap_or_else(|poisoned| poisoned.into_inner()),
        }
    };
    *slot = job;
}

fn help() {
    if let Ok(slot) = JOB.try_read()
        && let Some(job) = *slot
    {
        job();
    }
}

/// Wakes helpers until there are `wanted`.
fn recruit(wanted: usize) {
    let Some(pool) = pool() else { return };
    for _ in HELPERS.fetch_max(wanted, Ordering::Relaxed)..wanted {
        pool.spawn(|| {
            let arrival = Instant::now();
            let (mut seen, mut idle_since) = (None, arrival);
            while idle_since.elapsed() < SPIN_TIME && arrival.elapsed() < LONGEST_STAY {
                let posted = Some(POSTED.load(Ordering::Acquire));
                if posted == seen {
                    // XLA's own threads may need this core.
                    std::thread::yield_now();
                } else {
                    help();
                    (seen, idle_since) = (posted, Instant::now());
                }
            }
            HELPERS.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_at_the_same_time_each_have_every_task_done_once() {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let mut counts = [0; 50];
                    (0..200).for_each(|_| share(counts.iter_mut(), |count| *count += 1));
                    assert_eq!(counts, [200; 50]);
                });
            }
        });
    }

    #[test]
    fn a_task_that_panics_fails_its_own_job_only() {
        assert!(catch_unwind(|| share(0..50, |task| assert_ne!(task, 31))).is_err());
        let mut done = [false; 50];
        share(done.iter_mut(), |done| *done = true);
        assert_eq!(done, [true; 50]);
    }
}
