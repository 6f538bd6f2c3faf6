//! Making arrays, describing them, and reading them back.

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
    pub(crate) fn uploaded(ty: Type, bytes: &[u8]) -> Result<Self> {
        if ty.axes().is_empty() {
            return Ok(Self::from_bits(ty.dtype(), bits_of(bytes)));
        }
        Storage::from_bytes(&ty, bytes).map(|storage| Self::from_storage(ty, storage))
    }

    /// Copies row-major `data` to the device.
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

    /// An array with no axes. As an argument of [`jit`](crate::jit), its value can change without
    /// compiling again.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_bits(T::DTYPE, bits_of(bytemuck::bytes_of(&value)))
    }

    /// An array filled with `value`: a number, or an array of `dtype` to broadcast.
    #[track_caller]
    pub fn full(axes: impl Axes, dtype: DType, value: impl Operand) -> Result<Self> {
        operation("full", || {
            let value = value.resolve()?.into_array(dtype)?;
            ensure!(value.dtype() == dtype, DType, "cannot fill an array of {dtype} with {value:?}; cast it first");
            value.expanded(&axes.into_list())
        })
    }

    /// An array of zeros.
    #[track_caller]
    pub fn zeros(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Self::full(axes, dtype, 0).map_err(|error| error.during("zeros"))
    }

    /// An array of ones.
    #[track_caller]
    pub fn ones(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Self::full(axes, dtype, 1).map_err(|error| error.during("ones"))
    }

    /// Zeros with this array's axes and dtype, on its devices.
    #[track_caller]
    pub fn zeros_like(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        match self.is_placeholder() {
            true => Ok(self.clone()),
            false => operation("zeros_like", || Self::zeros(self.axes(), self.dtype())?.spread_like(self)),
        }
    }

    /// The numbers 0, 1, 2, … along `axis`.
    #[track_caller]
    pub fn arange(axis: impl Into<Axis>, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_operation("arange");
        iota(axis.into(), dtype).map_err(|error| error.during("arange"))
    }

    /// A shape with no values and no memory. Operations on it give shapes too, and
    /// [`checkpoint::load`](crate::checkpoint::load) fills a tree of them.
    #[track_caller]
    pub fn placeholder(axes: impl Axes, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_caller();
        Type::new(axes.into_list(), dtype).map(Self::from_type)
    }

    /// The axes, slowest first.
    pub fn axes(&self) -> &[Axis] {
        self.ty().axes()
    }

    /// The axis called `name`.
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

    /// Waits for the array, and copies it to the host.
    #[track_caller]
    pub fn to_host(&self) -> Result<HostArray> {
        let _origin = Origin::enter_caller();
        Ok(HostArray::from_bytes(self.ty().clone(), self.read()?))
    }

    /// Waits for the array, and gives its elements in row-major order. `T` must be its own
    /// element type.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let _origin = Origin::enter_caller();
        let values = check_element::<T>(self.ty()).and_then(|()| match self.storage() {
            Some(storage) => filled_vec(self.size(), |out| storage.read_into(self.ty(), out)),
            None => copied_elements(&self.read()?),
        });
        values.map_err(|error| error.during("to_vec"))
    }

    /// Waits for the array, and shows `sink` its row-major bytes.
    pub(crate) fn stream(&self, sink: ByteSink) -> Result<()> {
        self.storage().map_or_else(|| sink(0, &self.read()?), |storage| storage.stream(self.ty(), sink))
    }

    /// The value of an array with one element.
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

/// Prints the type and the elements, with the middle of long axes left out. It waits for them.
impl fmt::Display for NamedArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_host() {
            Ok(host) => host.fmt(f),
            Err(_) => fmt::Debug::fmt(self, f),
        }
    }
}
