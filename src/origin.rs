//! Where in the user's code the library was called: for errors, and for XLA's profiles and dumps.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::panic::Location;

/// The user's line, and the scopes around it.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Origin {
    pub location: Option<&'static Location<'static>>,
    /// The names of the scopes, outermost first, joined by slashes.
    pub scope: Option<&'static str>,
}

// All origins are equal, so that they stay out of cache keys: one computation is one program, wherever
// it is written.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

thread_local! {
    static CURRENT: Cell<Origin> = const { Cell::new(Origin { location: None, scope: None }) };
}

/// Puts the earlier origin back when it is dropped.
pub(crate) struct Entered(Origin);

impl Drop for Entered {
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

    /// Makes this the origin of what is recorded, and of what fails, on this thread.
    #[inline]
    pub fn enter(self) -> Entered {
        Entered(CURRENT.replace(self))
    }

    /// Enters the line of the caller, unless that is in this library: then the user's line is known
    /// already. Every function between the user's and this one must have `#[track_caller]`.
    #[inline]
    #[track_caller]
    pub fn enter_caller() -> Entered {
        const OUR_SOURCES: &str = file!().split_at(file!().len() - "origin.rs".len()).0;
        let (caller, current) = (Location::caller(), Self::current());
        // A function that is passed as a value, as in `tree_map(x, NamedArray::sin)`, is called from `core`.
        let is_ours = caller.file().starts_with(OUR_SOURCES) || caller.file().ends_with("core/src/ops/function.rs");
        let location = if is_ours { current.location } else { Some(caller) };
        Self { location, ..current }.enter()
    }
}
