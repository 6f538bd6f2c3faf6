//! Running the pieces of a transfer on a few threads.
//!
//! The threads are started for each transfer. They block on disks and devices, so they cannot come from a pool that
//! also runs kernels.

use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use crate::error::Result;
use crate::pjrt::Staging;

/// Copying fewer bytes than this does not repay the cost of starting a thread.
const MIN_BYTES_PER_THREAD: usize = 4 << 20;

/// Calls `work` on each of `tasks`, which transfer `bytes` in total. After an error, no further task is started.
pub(super) fn in_parallel<T>(
    tasks: impl Iterator<Item = T> + Send,
    bytes: usize,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    let (tasks, failure) = (Mutex::new(tasks), OnceLock::new());
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let run_tasks = || {
        while failure.get().is_none()
            && let Some(task) = next()
        {
            if let Err(error) = work(task) {
                let _ = failure.set(error);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..(bytes / MIN_BYTES_PER_THREAD).min(Staging::BUFFERS).min(*CORES) {
            // If a thread cannot be started, the other threads do its work.
            let _ = std::thread::Builder::new().name("axtree-transfer".into()).spawn_scoped(scope, run_tasks);
        }
        run_tasks();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Copies `from` to `to` in parallel. For fresh memory the page faults cost more than the copying, and the threads
/// divide those too.
pub(super) fn copy(from: &[u8], to: &mut [u8]) -> Result<()> {
    in_parallel(from.chunks(Staging::BYTES).zip(to.chunks_mut(Staging::BYTES)), from.len(), |(from, to)| {
        to.copy_from_slice(from);
        Ok(())
    })
}
