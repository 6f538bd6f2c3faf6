//! Creating arrays from the user's memory, and reading an array's memory, without copies.

use std::any::Any;
use std::borrow::Cow;

use super::with_error_label;
use crate::axis::{Axes, Type};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::host::{as_elements, check_element, check_values, type_of};
use crate::runtime::Storage;
use crate::trace::NamedArray;

impl NamedArray {
    /// Creates an array that takes ownership of row-major `data`. On the CPU the vector's memory becomes the array's
    /// buffer, so no second buffer is allocated. See the example of [`view`](Self::view).
    ///
    /// XLA needs an address that is a multiple of 64. If the vector is not aligned like that, its elements are shifted
    /// within the vector.
    ///
    /// # Errors
    /// The same as for [`from_slice`](Self::from_slice).
    #[track_caller]
    pub fn from_vec<T: Element>(data: Vec<T>, axes: impl Axes) -> Result<Self> {
        with_error_label("from_vec", || Self::from_owned_vec(type_of(&data, axes)?, data))
    }

    /// An array of type `ty` that takes over the memory of `data`. A scalar is copied instead.
    pub(super) fn from_owned_vec<T: Element>(ty: Type, data: Vec<T>) -> Result<Self> {
        match ty.axes().is_empty() {
            true => Self::uploaded(ty, bytemuck::cast_slice(&data)),
            false => Storage::from_vec(&ty, data).map(|storage| Self::from_storage(ty, storage)),
        }
    }

    /// Creates an array of any `dtype` from row-major, little-endian `bytes`. It takes ownership of whatever holds the
    /// bytes, such as a `Vec<u8>`, a memory-mapped file or an `Arc<[u8]>`.
    ///
    /// A `Vec<u8>` is taken over as in [`from_vec`](Self::from_vec). With any other owner, the CPU reads the bytes in
    /// place if their address is a multiple of 64. It never writes to them, and drops the owner once they are no longer
    /// needed.
    ///
    /// ```
    /// use axtree::prelude::*;
    ///
    /// let x = NamedArray::from_bytes(vec![0x80, 0x3f, 0x00, 0x40], [("i", 2)], DType::BF16)?;
    /// assert_eq!(x.cast(DType::F32)?.to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the number of bytes does not match `axes` and `dtype`, or a name is empty
    ///   or repeated.
    /// - [`DType`](crate::ErrorKind::DType) if `dtype` is `Bool` and a byte is neither 0 nor 1.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the array does not fit on the device.
    #[track_caller]
    pub fn from_bytes(mut bytes: impl AsRef<[u8]> + Send + 'static, axes: impl Axes, dtype: DType) -> Result<Self> {
        with_error_label("from_bytes", || {
            let (ty, data) = (Type::new(axes.into_list(), dtype)?, bytes.as_ref());
            ensure!(data.len() == ty.bytes(), Axis, "{ty} has {} bytes, but {} were given", ty.bytes(), data.len());
            check_values(data, dtype)?;
            match (&mut bytes as &mut dyn Any).downcast_mut::<Vec<u8>>() {
                Some(vector) => Self::from_owned_vec(ty, std::mem::take(vector)),
                None => Self::from_shared_bytes(ty, bytes),
            }
        })
    }

    /// An array of type `ty` that reads the bytes of `owner` in place where it can. A scalar is copied instead.
    pub(super) fn from_shared_bytes(ty: Type, owner: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        match ty.axes().is_empty() {
            true => Self::uploaded(ty, owner.as_ref()),
            false => Storage::from_shared(&ty, owner).map(|storage| Self::from_storage(ty, storage)),
        }
    }

    /// Waits until the array is computed, and returns its elements in row-major order, without a copy if possible.
    ///
    /// On the CPU the elements are borrowed from the array. They are copied if the array is on an accelerator or is
    /// sharded.
    ///
    /// ```
    /// use axtree::prelude::*;
    ///
    /// let x = NamedArray::from_vec(vec![1.0f32, 2.0, 3.0], [("i", 3)])?;
    /// assert_eq!(x.square()?.view::<f32>()?.iter().sum::<f32>(), 14.0);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// The same as for [`to_vec`](Self::to_vec).
    #[track_caller]
    pub fn view<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        with_error_label("view", || {
            check_element::<T>(self.ty())?;
            let bytes = self.storage().map_or(Ok(None), |storage| storage.in_place(self.ty()))?;
            match bytes.map_or(Ok(None), as_elements)? {
                Some(elements) => Ok(Cow::Borrowed(elements)),
                None => self.to_vec().map(Cow::Owned),
            }
        })
    }
}
