//! A lock for each signature that is being traced, so that threads that call a `Jit` with the same new signature trace
//! it only once.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::tree::Signature;

/// The signatures that threads are tracing right now.
///
/// The mutex is not held during a trace, because the traced function may query its own `Jit`, or wait for a thread that
/// calls it with other arguments.
#[derive(Default)]
pub(super) struct TraceLocks {
    in_progress: Mutex<Vec<Arc<Signature>>>,
    released: Condvar,
}

/// Unlocks its signature when it is dropped.
pub(super) struct TraceLockGuard<'c> {
    locks: &'c TraceLocks,
    signature: Arc<Signature>,
}

impl TraceLocks {
    /// Waits until no other thread is tracing `signature`, and then locks it for this thread.
    pub fn lock(&self, signature: &Arc<Signature>) -> TraceLockGuard<'_> {
        let in_progress = self.in_progress.lock().unwrap_or_else(PoisonError::into_inner);
        let unlocked = self.released.wait_while(in_progress, |in_progress| in_progress.contains(signature));
        unlocked.unwrap_or_else(PoisonError::into_inner).push(signature.clone());
        TraceLockGuard { locks: self, signature: signature.clone() }
    }
}

impl Drop for TraceLockGuard<'_> {
    fn drop(&mut self) {
        let mut in_progress = self.locks.in_progress.lock().unwrap_or_else(PoisonError::into_inner);
        in_progress.retain(|signature| !Arc::ptr_eq(signature, &self.signature));
        self.locks.released.notify_all();
    }
}
