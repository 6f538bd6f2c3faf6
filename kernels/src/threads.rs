//! The kernels' threads.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// The pool is our own: the threads of the global one may all be waiting for this very kernel.
pub fn pool() -> Option<&'static ThreadPool> {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("axtree-{index}")).build().ok());
    POOL.as_ref()
}

/// Runs `work`, whose parallel iterators then use all cores.
pub fn on_all_cores<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    match pool() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}
