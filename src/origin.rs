//! Tracks the line of user code that called the library, for error messages and for XLA's profiles and dumps.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::panic::Location;

/// Where an operation comes from: the line of user code, and the scopes that enclose it.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Origin {
    pub location: Option<&'static Location<'static>>,
    /// The names of the enclosing `named_scope`s, outermost first, joined by slashes.
    pub scope: Option<&'static str>,
    /// The name of the operation that the user called on that line.
    pub operation: Option<&'static str>,
    /// Whether this is part of the backward pass of that operation.
    pub is_backward: bool,
    /// The checks that an enclosing `with_checks` selected, if any.
    pub checks: Option<Checks>,
}

/// The run-time checks that [`with_checks`](crate::debug::with_checks) or the environment variable `AXTREE_CHECK` turns
/// on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Checks {
    /// No checks.
    #[default]
    Off,
    /// Reports a NaN or an infinity that reaches a result, and names the operation that produced it.
    Floats,
    /// Reports an index that is out of range.
    Indices,
    /// Checks both floats and indices.
    All,
}

impl Checks {
    pub(crate) fn floats(self) -> bool {
        matches!(self, Self::Floats | Self::All)
    }

    pub(crate) fn indices(self) -> bool {
        matches!(self, Self::Indices | Self::All)
    }
}

// All origins compare equal, which keeps them out of cache keys. The same computation then compiles to one program,
// whichever line it is written on.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

thread_local! {
    static CURRENT: Cell<Origin> = const {
        Cell::new(Origin { location: None, scope: None, operation: None, is_backward: false, checks: None })
    };
}

/// A guard that restores the previous origin when it is dropped.
pub(crate) struct OriginGuard(Origin);

impl Drop for OriginGuard {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl Origin {
    #[inline]
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Makes this the origin of the equations and errors that this thread creates, until the guard is dropped.
    #[inline]
    pub fn enter(self) -> OriginGuard {
        OriginGuard(CURRENT.replace(self))
    }

    /// Makes the caller's line the current origin. If the caller is inside this library, the user's line is already
    /// recorded and is kept. Every function between the user's code and this one must have `#[track_caller]`.
    #[inline]
    #[track_caller]
    pub fn enter_caller() -> OriginGuard {
        Self::of_caller().enter()
    }

    /// Like [`Self::enter_caller`], and also records the name of the operation. The outermost name wins, since it is
    /// the one that the user wrote.
    #[inline]
    #[track_caller]
    pub fn enter_operation(name: &'static str) -> OriginGuard {
        let origin = Self::of_caller();
        Self { operation: origin.operation.or(Some(name)), ..origin }.enter()
    }

    #[inline]
    #[track_caller]
    fn of_caller() -> Self {
        const LIBRARY_FOLDER: &str = file!().split_at(file!().len() - "origin.rs".len()).0;
        let (caller, current) = (Location::caller(), Self::current());
        // A function that is passed as a value, as in `tree_map(x, NamedArray::sin)`, is called from `core`.
        let is_internal =
            caller.file().starts_with(LIBRARY_FOLDER) || caller.file().ends_with("core/src/ops/function.rs");
        if is_internal { current } else { Self { location: Some(caller), operation: None, ..current } }
    }
}
