//! The kernels' threads.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs `work`, whose parallel iterators then use all cores.
///
/// The pool is our own: the threads of the global one may all be waiting for this very kernel.
pub fn on_all_cores<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("axtree-{index}")).build().ok());
    match &*POOL {
        Some(pool) => pool.install(work),
        None => work(),
    }
}
