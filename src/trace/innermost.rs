//! The id of the innermost trace on this thread. Every array records it when it is created or cloned.

use std::cell::Cell;

/// Traces are numbered from 1 in the order in which they begin. 0 means that no trace is open.
pub(super) type TraceId = u64;

thread_local! {
    static INNERMOST: Cell<TraceId> = const { Cell::new(0) };
}

#[inline]
pub(crate) fn innermost() -> TraceId {
    INNERMOST.get()
}

pub(super) fn set_innermost(id: TraceId) {
    INNERMOST.set(id);
}

pub(crate) fn is_tracing() -> bool {
    innermost() != 0
}
