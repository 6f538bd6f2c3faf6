//! The operations of [`NamedArray`], composed from the primitives of the IR.

mod chain;
mod convolve;
mod create;
mod elementwise;
mod index;
mod operand;
mod operators;
mod order;
mod reduce;
mod reshape;
mod scatter;
mod window;

pub use chain::Chain;
pub use operand::Operand;
pub(crate) use operand::Resolved;
pub use window::{PerAxis, WindowOptions};

use crate::error::Result;
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

/// Runs `work`, which may use many primitives, as one fused program. An error is labelled with `name`.
#[track_caller]
pub(crate) fn operation(name: &'static str, work: impl FnOnce() -> Result<NamedArray>) -> Result<NamedArray> {
    let _origin = Origin::enter_operation(name);
    fused(work).map_err(|error| error.during(name))
}
