//! [`NamedArray`], the only leaf type, and the kinds of data that it can hold.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::innermost::{TraceId, innermost};
use crate::axis::Type;
use crate::error::{Error, Result, err};
use crate::exec::{self, ArrayData};
use crate::runtime::{Placement, Storage};

/// An array with named axes, stored in device memory that XLA manages.
///
/// Operations match axes by name, regardless of their order. Arrays are immutable, so cloning one only increments a
/// reference count. Dispatch is asynchronous, as in JAX: an operation returns immediately, and reading the result waits
/// for it.
///
/// ```
/// use axtree::prelude::*;
///
/// let x = NamedArray::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [("vocab", 2), ("embed", 2)])?;
/// let centered = (&x - x.mean("vocab"))?;
/// assert_eq!(centered.to_vec::<f32>()?, [-1.0, -1.0, 1.0, 1.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct NamedArray {
    pub(super) ty: Type,
    pub(super) data: Data,
    /// The innermost trace when this handle was created. It distinguishes a traced function's local variables from
    /// state that will outlive the trace.
    made_in: TraceId,
}

impl Clone for NamedArray {
    #[inline]
    fn clone(&self) -> NamedArray {
        Self::new(self.ty.clone(), self.data.clone())
    }
}

/// The contents of an array.
#[derive(Clone)]
pub(super) enum Data {
    Device(Arc<Storage>),
    /// The bits of a scalar that is still on the host.
    Scalar(u64),
    /// A tracer: the variable `var` of the trace with this id.
    Traced {
        trace: TraceId,
        var: u32,
        made_at: Option<&'static Location<'static>>,
    },
    /// A shape and dtype without values, like `jax.ShapeDtypeStruct`, and the placement that the values would have.
    Placeholder(Option<Placement>),
    /// The gap that `partition` leaves where a leaf went to the other part.
    Hole,
}

/// A key that is equal for two handles to the same value.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Identity {
    Device(usize, Type),
    Traced(TraceId, u32, Type),
}

impl NamedArray {
    #[inline]
    pub(super) fn new(ty: Type, data: Data) -> Self {
        Self { ty, data, made_in: innermost() }
    }

    /// A host scalar with these bits.
    pub(crate) fn from_bits(dtype: crate::dtype::DType, bits: u64) -> Self {
        Self::new(Type::scalar(dtype), Data::Scalar(bits))
    }

    /// A placeholder of this type.
    #[inline]
    pub(crate) fn from_type(ty: Type) -> Self {
        Self::new(ty, Data::Placeholder(None))
    }

    pub(crate) fn hole(ty: Type) -> Self {
        Self::new(ty, Data::Hole)
    }

    pub(crate) fn ty(&self) -> &Type {
        &self.ty
    }

    #[inline]
    pub(crate) fn is_hole(&self) -> bool {
        matches!(self.data, Data::Hole)
    }

    /// Whether this array has only a shape and dtype, and no values.
    ///
    /// That is true for the results of [`eval_shape`](crate::eval_shape), and for the holes that `partition` leaves.
    pub fn is_placeholder(&self) -> bool {
        matches!(self.data, Data::Placeholder(_) | Data::Hole)
    }

    /// Whether both arrays refer to the same device buffers, as an array and its clone do.
    ///
    /// ```
    /// use axtree::prelude::*;
    ///
    /// let x = NamedArray::from_slice(&[1.0f32, 2.0], [("i", 2)])?;
    /// assert!(x.shares_memory(&x.clone()));
    /// assert!(!x.shares_memory(&(&x + 1.0)?));
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn shares_memory(&self, other: &Self) -> bool {
        matches!((&self.data, &other.data), (Data::Device(a), Data::Device(b)) if Arc::ptr_eq(a, b))
    }

    /// The array's devices and sharding. `None` if it is on the first device, or if its placement is unknown.
    pub(crate) fn placement(&self) -> Option<Placement> {
        match &self.data {
            Data::Device(storage) => storage.placement,
            Data::Placeholder(placement) => *placement,
            _ => None,
        }
    }

    pub(crate) fn storage(&self) -> Option<&Storage> {
        if let Data::Device(storage) = &self.data { Some(storage) } else { None }
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        match &self.data {
            Data::Device(storage) => Some(Identity::Device(Arc::as_ptr(storage).addr(), self.ty.clone())),
            &Data::Traced { trace, var, .. } => Some(Identity::Traced(trace, var, self.ty.clone())),
            Data::Scalar(_) | Data::Placeholder(_) | Data::Hole => None,
        }
    }

    pub(crate) fn made_in(&self) -> TraceId {
        self.made_in
    }

    /// The trace that this array is a tracer of, if any.
    pub(crate) fn traced_by(&self) -> Option<TraceId> {
        if let Data::Traced { trace, .. } = self.data { Some(trace) } else { None }
    }

    /// Releases the values, and turns this array into a placeholder with the same type and placement.
    pub(crate) fn forget_values(&mut self) {
        self.data = Data::Placeholder(self.placement());
    }

    /// Waits for the elements, and copies them out in row-major order.
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        match &self.data {
            Data::Device(storage) => storage.read(&self.ty),
            Data::Scalar(bits) => Ok(bits.to_le_bytes()[..self.ty.bytes()].to_vec()),
            _ => Err(self.no_values()),
        }
    }

    /// Waits until the elements are computed.
    pub(crate) fn wait(&self) -> Result<()> {
        match &self.data {
            Data::Device(storage) => storage.wait(),
            Data::Traced { .. } => Err(self.no_values()),
            _ => Ok(()),
        }
    }

    /// The error for reading or computing with an array that has no values: a tracer, a hole or a placeholder.
    pub(super) fn no_values(&self) -> Error {
        let ty = &self.ty;
        match self.data {
            Data::Traced { made_at, .. } => err!(
                NoValues,
                "{ty} is a traced value (a tracer){}. Its elements cannot be read inside `jit`, `vmap`, `grad` or \
                 another transform, and it cannot be used on another thread or after it has escaped from the \
                 transform. Return it from the traced function instead",
                made_at.map(|location| format!(", made at {location}")).unwrap_or_default()
            ),
            Data::Hole => err!(NoValues, "{ty} is a hole left by `partition`; `combine` the parts first"),
            _ => err!(NoValues, "{ty} is a placeholder, which has a shape but no values; load or compute it first"),
        }
    }
}

impl exec::Array for NamedArray {
    fn ty(&self) -> &Type {
        &self.ty
    }

    fn placement(&self) -> Option<Placement> {
        self.placement()
    }

    fn contents(&self) -> Result<ArrayData<'_>> {
        match &self.data {
            Data::Device(storage) => Ok(ArrayData::Device(storage)),
            Data::Scalar(bits) => Ok(ArrayData::Scalar(*bits)),
            Data::Traced { .. } | Data::Placeholder(_) | Data::Hole => Err(self.no_values()),
        }
    }

    fn stored(ty: Type, storage: Arc<Storage>) -> Self {
        Self::new(ty, Data::Device(storage))
    }

    fn relabeled(&self, ty: Type) -> Self {
        Self::new(ty, self.data.clone())
    }
}

impl fmt::Debug for NamedArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.data {
            Data::Device(_) | Data::Scalar(_) => "",
            Data::Traced { .. } => " (traced)",
            Data::Placeholder(_) => " (shape only)",
            Data::Hole => " (hole)",
        };
        write!(f, "{}{state}", self.ty)
    }
}
