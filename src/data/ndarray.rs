//! Conversions from and to the `ndarray` crate.

use ::ndarray::{ArrayBase, CowArray, Data, Dimension, IxDyn};

use super::naming::named_type;
use super::with_error_label;
use crate::dtype::Element;
use crate::error::{Error, Result};
use crate::trace::NamedArray;

impl NamedArray {
    /// Converts an `ndarray` array or view of any layout. `names` has one axis name for each dimension. An owned array
    /// in the standard layout is taken over as in [`from_vec`](Self::from_vec), and any other array is copied.
    ///
    /// ```
    /// use axtree::prelude::*;
    ///
    /// let x = NamedArray::from_ndarray(ndarray::array![[1, 2, 3], [4, 5, 6]], &["row", "column"])?;
    /// assert_eq!(x.to_ndarray::<i32>(&["column", "row"])?[[2, 0]], 3);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) unless `names` has one distinct, non-empty name for each dimension.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the array does not fit on the device.
    #[track_caller]
    pub fn from_ndarray<T: Element, S: Data<Elem = T>>(
        array: ArrayBase<S, impl Dimension>,
        names: &[&str],
    ) -> Result<Self> {
        with_error_label("from_ndarray", || {
            let ty = named_type(array.shape(), names, T::DTYPE)?;
            if !array.is_standard_layout() {
                return Self::from_owned_vec(ty, array.as_standard_layout().into_owned().into_raw_vec_and_offset().0);
            }
            match array.try_into_owned_nocopy() {
                Ok(owned) => {
                    // An array that was sliced in place still owns the elements outside the slice.
                    let (mut elements, first) = owned.into_raw_vec_and_offset();
                    elements.drain(..first.unwrap_or(0));
                    elements.truncate(ty.len());
                    Self::from_owned_vec(ty, elements)
                }
                Err(view) => Self::uploaded(ty, bytemuck::cast_slice(view.as_slice().unwrap_or_default())),
            }
        })
    }

    /// Converts to an `ndarray` array whose dimensions are the axes `names`, in that order. It borrows the elements
    /// whenever [`view`](Self::view) does; call `into_owned` on the result to copy them. See the example of
    /// [`from_ndarray`](Self::from_ndarray).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) unless `names` lists every axis exactly once.
    /// - The errors of [`to_vec`](Self::to_vec).
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self, names: &[&str]) -> Result<CowArray<'_, T, IxDyn>> {
        with_error_label("to_ndarray", || {
            let (ty, shape) = (self.ty(), self.axes().iter().map(|axis| axis.size).collect::<Vec<_>>());
            named_type(&shape, names, ty.dtype())?;
            let order: Vec<usize> = ty.select(&names)?.into_iter().filter_map(|name| ty.position(name)).collect();
            let array = match self.view()? {
                std::borrow::Cow::Borrowed(elements) => {
                    ::ndarray::ArrayView::from_shape(shape, elements).map(CowArray::from)
                }
                std::borrow::Cow::Owned(elements) => {
                    ::ndarray::Array::from_shape_vec(shape, elements).map(CowArray::from)
                }
            };
            Ok(array.map_err(Error::other)?.permuted_axes(order))
        })
    }
}
