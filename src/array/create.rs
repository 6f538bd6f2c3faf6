//! Creating arrays, inspecting their shapes, and reading their values back.

use std::fmt;

use super::{Operand, operation};
use crate::axis::{Axes, Axis, Type};
use crate::dtype::{DType, Element, bits_of};
use crate::error::{Result, ensure};
use crate::host::{HostArray, check_element, copied_elements, filled_vec, type_of};
use crate::origin::Origin;
use crate::runtime::{ByteSink, Storage};
use crate::trace::{NamedArray, iota};

impl NamedArray {
    /// Copies row-major `bytes` to the device. A scalar stays on the host.
    pub(crate) fn uploaded(ty: Type, bytes: &[u8]) -> Result<Self> {
        if ty.axes().is_empty() {
            return Ok(Self::from_bits(ty.dtype(), bits_of(bytes)));
        }
        Storage::from_bytes(&ty, bytes).map(|storage| Self::from_storage(ty, storage))
    }

    /// Creates an array by copying row-major `data` to the device.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3, 4, 5, 6], [("row", 2), ("column", 3)])?;
    /// assert_eq!((x.dtype(), x.size(), x.axis("column")?.size()), (DType::I32, 6, 3));
    /// assert_eq!(x.to_vec::<i32>()?, [1, 2, 3, 4, 5, 6]);
    /// assert_eq!(x.to_host()?.to_string(), "i32[row=2, column=3] [[1, 2, 3], [4, 5, 6]]");
    /// assert_eq!(NamedArray::scalar(7).item::<i32>()?, 7);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the length of `data` is not the product of the axes' sizes, a name is
    ///   empty or repeated, or there are more than 32 axes.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the array does not fit on the device.
    #[track_caller]
    pub fn from_slice<T: Element>(data: &[T], axes: impl Axes) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let array = type_of(data, axes).and_then(|ty| Self::uploaded(ty, bytemuck::cast_slice(data)));
        array.map_err(|error| error.during("from_slice"))
    }

    /// Copies a host array to the device.
    #[track_caller]
    pub fn from_host(host: &HostArray) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Self::uploaded(host.ty().clone(), host.as_bytes())
    }

    /// An array with no axes. Passed as an argument to [`jit`](crate::jit), it can take a new value on each call
    /// without causing a recompilation.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_bits(T::DTYPE, bits_of(bytemuck::bytes_of(&value)))
    }

    /// An array filled with `value`, which is either a number or an array of `dtype` that is broadcast to `axes`.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let column = Axis::new("column", 3);
    /// assert_eq!(NamedArray::full([column], DType::I32, 7)?.to_vec::<i32>()?, [7, 7, 7]);
    ///
    /// let row = NamedArray::arange(column, DType::I32)?;
    /// let grid = NamedArray::full([Axis::new("row", 2), column], DType::I32, &row)?;
    /// assert_eq!(grid.to_vec::<i32>()?, [0, 1, 2, 0, 1, 2]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `value` is a number that `dtype` cannot represent, or an array of
    ///   another dtype.
    /// - [`Axis`](crate::ErrorKind::Axis) if `value` has an axis that is not in `axes`, or a name in `axes` is empty or
    ///   repeated.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the array does not fit on the device.
    #[track_caller]
    pub fn full(axes: impl Axes, dtype: DType, value: impl Operand) -> Result<Self> {
        operation("full", || {
            let value = value.resolve()?.into_array(dtype)?;
            ensure!(value.dtype() == dtype, DType, "cannot fill an array of {dtype} with {value:?}; cast it first");
            value.expanded(&axes.into_list())
        })
    }

    /// An array of zeros. See [`full`](Self::full) for the errors.
    #[track_caller]
    pub fn zeros(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Self::full(axes, dtype, 0).map_err(|error| error.during("zeros"))
    }

    /// An array of ones. See [`full`](Self::full) for the errors.
    #[track_caller]
    pub fn ones(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Self::full(axes, dtype, 1).map_err(|error| error.during("ones"))
    }

    /// An array of zeros with this array's axes and dtype, placed on the same devices.
    #[track_caller]
    pub fn zeros_like(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        match self.is_placeholder() {
            true => Ok(self.clone()),
            false => operation("zeros_like", || Self::zeros(self.axes(), self.dtype())?.spread_like(self)),
        }
    }

    /// The numbers 0, 1, 2, … along `axis`. See the example of [`full`](Self::full).
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `dtype` is not a number type, or is an integer type too narrow for the
    ///   last number.
    /// - [`Axis`](crate::ErrorKind::Axis) if the name of the axis is empty.
    #[track_caller]
    pub fn arange(axis: impl Into<Axis>, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_operation("arange");
        iota(axis.into(), dtype).map_err(|error| error.during("arange"))
    }

    /// An array that has a shape and a dtype but no values and no memory, like JAX's `ShapeDtypeStruct`. Operations on
    /// placeholders return placeholders, and [`checkpoint::load`](crate::checkpoint::load) fills a tree of them with
    /// values.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let table = NamedArray::placeholder([("vocab", 50_000), ("embed", 4096)], DType::F32)?;
    /// assert_eq!(table.mean("vocab")?.axes(), [Axis::new("embed", 4096)]);
    /// assert!(table.to_vec::<f32>().is_err());
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a name is empty or repeated, or there are more than 32 axes.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the array would have more than 2⁴⁸ bytes.
    #[track_caller]
    pub fn placeholder(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Type::new(axes.into_list(), dtype).map(Self::from_type)
    }

    /// The axes in row-major order: the last one varies fastest in memory.
    pub fn axes(&self) -> &[Axis] {
        self.ty().axes()
    }

    /// The axis called `name`, or an error if the array has no such axis.
    #[track_caller]
    pub fn axis(&self, name: &str) -> Result<Axis> {
        let _origin = Origin::enter_caller();
        self.ty().axis(name)
    }

    /// Whether there is an axis called `name`.
    pub fn has_axis(&self, name: &str) -> bool {
        self.ty().find(name).is_some()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty().dtype()
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.ty().len()
    }

    /// Waits until the array is computed, and copies it to the host. See the example of
    /// [`from_slice`](Self::from_slice).
    ///
    /// # Errors
    /// - [`NoValues`](crate::ErrorKind::NoValues) if the array is a tracer or a placeholder.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the copy.
    /// - Any error of the program that computes the array, since programs run asynchronously.
    #[track_caller]
    pub fn to_host(&self) -> Result<HostArray> {
        let _origin = Origin::enter_caller();
        Ok(HostArray::from_bytes(self.ty().clone(), self.read()?))
    }

    /// Waits until the array is computed, and returns its elements in row-major order. See the example of
    /// [`from_slice`](Self::from_slice).
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `T` is not the array's element type. Nothing is converted, so
    ///   [`cast`](Self::cast) first.
    /// - The errors of [`to_host`](Self::to_host).
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let _origin = Origin::enter_caller();
        let values = check_element::<T>(self.ty()).and_then(|()| match self.storage() {
            Some(storage) => filled_vec(self.size(), |out| storage.read_into(self.ty(), out)),
            None => copied_elements(&self.read()?),
        });
        values.map_err(|error| error.during("to_vec"))
    }

    /// Waits until the array is computed, and passes its row-major bytes to `sink`.
    pub(crate) fn stream(&self, sink: ByteSink) -> Result<()> {
        self.storage().map_or_else(|| sink(0, &self.read()?), |storage| storage.stream(self.ty(), sink))
    }

    /// The value of an array that has exactly one element. See the example of [`from_slice`](Self::from_slice).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has any other number of elements.
    /// - The errors of [`to_vec`](Self::to_vec).
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        ensure!(
            self.size() == 1,
            Axis,
            "item: {self:?} has {} elements, not one; reduce it first, or read it with `to_vec`",
            self.size()
        );
        self.to_vec().map(|values| values[0]).map_err(|error| error.during("item"))
    }
}

/// Prints the dtype, the axes and the elements, leaving out the middle of long axes. It waits until the array is
/// computed.
impl fmt::Display for NamedArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_host() {
            Ok(host) => host.fmt(f),
            Err(_) => fmt::Debug::fmt(self, f),
        }
    }
}
