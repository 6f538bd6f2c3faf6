//! What a launch needs to know of the arrays that it takes and gives.

use std::sync::Arc;

use crate::axis::Type;
use crate::error::Result;
use crate::runtime::{Placement, Storage};

/// The elements of an argument.
#[derive(Clone, Copy)]
pub(crate) enum ArrayData<'a> {
    Device(&'a Arc<Storage>),
    /// The bits of a scalar that is still on the host.
    Scalar(u64),
}

/// An argument or a result of a program.
pub(crate) trait Array: Sized {
    fn ty(&self) -> &Type;

    /// `None` is the first device.
    fn placement(&self) -> Option<Placement>;

    /// The elements, or an error that says why there are none.
    fn contents(&self) -> Result<ArrayData<'_>>;

    fn stored(ty: Type, storage: Arc<Storage>) -> Self;

    /// The same elements under the axis names of `ty`.
    fn relabeled(&self, ty: Type) -> Self;
}
