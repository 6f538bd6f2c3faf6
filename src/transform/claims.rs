//! The signatures that some thread is tracing, so that threads with one signature trace it once.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::tree::Signature;

/// No lock is held during a trace: the traced function may ask about its `Jit`, or wait for a thread
/// that calls it with other arguments.
#[derive(Default)]
pub(super) struct Claims {
    tracing: Mutex<Vec<Arc<Signature>>>,
    released: Condvar,
}

pub(super) struct Claim<'c> {
    claims: &'c Claims,
    signature: Arc<Signature>,
}

impl Claims {
    /// Waits until no other thread is tracing `signature`, and claims it.
    pub fn claim(&self, signature: &Arc<Signature>) -> Claim<'_> {
        let tracing = self.tracing.lock().unwrap_or_else(PoisonError::into_inner);
        let free = self.released.wait_while(tracing, |tracing| tracing.contains(signature));
        free.unwrap_or_else(PoisonError::into_inner).push(signature.clone());
        Claim { claims: self, signature: signature.clone() }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut tracing = self.claims.tracing.lock().unwrap_or_else(PoisonError::into_inner);
        tracing.retain(|signature| !Arc::ptr_eq(signature, &self.signature));
        self.claims.released.notify_all();
    }
}
