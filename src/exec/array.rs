//! The interface through which a launch reads its arguments and builds its results.

use std::sync::Arc;

use crate::axis::Type;
use crate::error::Result;
use crate::runtime::{Placement, Storage};

/// Where the elements of an argument are.
#[derive(Clone, Copy)]
pub(crate) enum ArrayData<'a> {
    Device(&'a Arc<Storage>),
    /// The bits of a scalar that is still on the host.
    Scalar(u64),
}

/// An argument or a result of a program. This is a trait because `NamedArray` is defined in a higher module.
pub(crate) trait Array: Sized {
    fn ty(&self) -> &Type;

    /// The devices and sharding of the array. `None` means the first device.
    fn placement(&self) -> Option<Placement>;

    /// The elements, or an error that explains why the array has none.
    fn contents(&self) -> Result<ArrayData<'_>>;

    /// Wraps the buffers of a result.
    fn stored(ty: Type, storage: Arc<Storage>) -> Self;

    /// The same elements under the axis names of `ty`.
    fn relabeled(&self, ty: Type) -> Self;
}
