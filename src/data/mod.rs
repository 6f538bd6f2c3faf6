//! Moving data in and out of arrays: taking over or sharing the user's memory, and converting the arrays of other
//! libraries.

mod dlpack;
mod memory;
mod naming;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "npy")]
mod npy;

use crate::error::Result;
use crate::origin::Origin;

/// Runs `work`, and labels any error with `name` and the caller's line.
#[track_caller]
fn with_error_label<R>(name: &'static str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    work().map_err(|error| error.during(name))
}
