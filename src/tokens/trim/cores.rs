//! Distributing a stream of work items over all CPU cores.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Result, err};

/// Each thread holds a few megabytes, and a single reader cannot feed more threads than this.
const MAX_THREADS: usize = 64;

/// The number of threads to use.
pub(super) fn count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// Runs `work` on the items that `next` yields, with one thread for each core, and returns each thread's state. All
/// threads stop when the items run out, on an error, or when `work` returns `false`.
pub(super) fn share<T, S: Default + Send>(
    next: impl FnMut() -> Result<Option<T>> + Send,
    work: impl Fn(&mut S, T) -> Result<bool> + Sync,
) -> Result<Vec<S>> {
    let (next, stopped) = (Mutex::new(next), AtomicBool::new(false));
    let step = |state: &mut S| {
        let item = match next.lock() {
            // A reader that has failed is not called again, so the reported error is the first one in the file.
            Ok(mut next) if !stopped.load(Ordering::Relaxed) => {
                next().inspect_err(|_| stopped.store(true, Ordering::Relaxed))?
            }
            _ => None,
        };
        item.map_or(Ok(false), |item| work(state, item))
    };
    let run = || {
        let mut state = S::default();
        let outcome =
            std::iter::repeat_with(|| step(&mut state)).find(|should_continue| !matches!(should_continue, Ok(true)));
        stopped.store(true, Ordering::Relaxed);
        outcome.transpose().map(|_| state)
    };
    std::thread::scope(|scope| {
        // If a thread cannot be started, the other threads do its share of the work.
        let threads: Vec<_> =
            (1..count()).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, run).ok()).collect();
        let this_thread = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        let outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).chain([this_thread]).collect();
        outcomes
            .into_iter()
            .map(|outcome| outcome.map_err(|_| err!(Tokenizer, "the tokenizer failed on a text of the corpus"))?)
            .collect()
    })
}
