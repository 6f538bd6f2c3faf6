//! Named arrays in host memory.

use std::alloc::Layout;
use std::fmt;

use approx::{AbsDiffEq, RelativeEq};
use rand::Rng;
use rand::distr::Distribution;

use crate::axis::{Axes, Axis, Type};
use crate::dtype::{DType, Element, Number};
use crate::error::{Error, Result, ensure, err, list};

/// A named array in host memory. It is the counterpart of [`NamedArray`](crate::NamedArray) that needs no XLA.
///
/// `==` and the comparisons of the `approx` crate match axes by name, so the two arrays may order their axes
/// differently.
///
/// ```
/// use axtree::HostArray;
///
/// let a = HostArray::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [("row", 2), ("col", 2)])?;
/// let b = HostArray::from_slice(&[1.0f32, 3.0, 2.0, 4.000001], [("col", 2), ("row", 2)])?;
/// approx::assert_abs_diff_eq!(a, b, epsilon = 1e-5);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct HostArray {
    ty: Type,
    bytes: Vec<u8>,
}

fn out_of_memory<T>(len: usize) -> Error {
    err!(OutOfMemory, "out of memory for {len} elements of {} bytes on the host", size_of::<T>())
}

/// An empty vector with capacity for `len` items. It returns an error where `Vec::with_capacity` would abort.
pub(crate) fn try_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| out_of_memory::<T>(len))?;
    Ok(items)
}

/// A vector of `len` elements whose bytes are written by `fill`. It avoids any loop over the elements, which would take
/// seconds in a user's unoptimized build.
pub(crate) fn filled_vec<T: Element>(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Vec<T>> {
    if len == 0 {
        return fill(&mut []).map(|()| Vec::new());
    }
    let layout = Layout::array::<T>(len).map_err(|_| out_of_memory::<T>(len))?;
    // SAFETY: the size is not zero.
    let start =
        std::ptr::NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).ok_or_else(|| out_of_memory::<T>(len))?;
    // SAFETY: the allocation has the layout of a vector of this capacity, which has no elements yet. Its bytes are
    // initialized to zero.
    let (mut items, bytes) = unsafe {
        (
            Vec::from_raw_parts(start.as_ptr().cast(), 0, len),
            std::slice::from_raw_parts_mut(start.as_ptr(), layout.size()),
        )
    };
    ask_for_huge_pages(bytes);
    fill(bytes)?;
    check_values(bytes, T::DTYPE)?;
    // SAFETY: the bytes were just checked to be `len` valid values.
    unsafe { items.set_len(len) };
    Ok(items)
}

/// Asks the kernel to back `bytes` with huge pages, because faulting in small pages takes longer than copying into
/// them. If the kernel refuses, the copy is only slower.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn ask_for_huge_pages(bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let Some(aligned) = bytes.get_mut(bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE..) else { return };
        if aligned.len() >= HUGE_PAGE {
            // SAFETY: we own the range, and this advice does not change its content.
            unsafe {
                libc::madvise(aligned.as_mut_ptr().cast(), aligned.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
            };
        }
    }
}

/// Whether `bytes` are valid values of `dtype`. Only `bool` has invalid bit patterns.
pub(crate) fn are_values(bytes: &[u8], dtype: DType) -> bool {
    if dtype != DType::Bool {
        return true;
    }
    let (head, words, tail) = bytemuck::pod_align_to::<u8, u128>(bytes);
    let high_bits = u128::from_ne_bytes([!1; 16]);
    head.iter().chain(tail).all(|&byte| byte <= 1) && words.iter().all(|word| word & high_bits == 0)
}

/// Returns an error unless `bytes` are valid values of `dtype`.
pub(crate) fn check_values(bytes: &[u8], dtype: DType) -> Result<()> {
    ensure!(
        are_values(bytes, dtype),
        DType,
        "the data holds a bool that is neither 0 nor 1; read it as u8 and cast it"
    );
    Ok(())
}

/// Views `bytes` as elements, or returns `None` if they are not aligned for `T`.
pub(crate) fn as_elements<T: Element>(bytes: &[u8]) -> Result<Option<&[T]>> {
    check_values(bytes, T::DTYPE)?;
    let start = bytes.as_ptr().cast::<T>();
    // SAFETY: the bytes are aligned, and are values of `T`.
    Ok(start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, bytes.len() / size_of::<T>()) }))
}

/// Copies `bytes`, which need not be aligned, into a vector of elements.
pub(crate) fn copied_elements<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    filled_vec(bytes.len() / size_of::<T>(), |out| {
        out.copy_from_slice(bytes);
        Ok(())
    })
}

/// The type of an array with `axes` that holds `data`, after checking that the lengths agree.
pub(crate) fn type_of<T: Element>(data: &[T], axes: impl Axes) -> Result<Type> {
    let ty = Type::new(axes.into_list(), T::DTYPE)?;
    ensure!(data.len() == ty.len(), Axis, "{ty} has {} elements, but {} were given", ty.len(), data.len());
    Ok(ty)
}

/// Returns an error unless `T` is the element type of `ty`.
pub(crate) fn check_element<T: Element>(ty: &Type) -> Result<()> {
    ensure!(ty.dtype() == T::DTYPE, DType, "cannot read {ty} as {}; cast it first", T::DTYPE);
    Ok(())
}

impl HostArray {
    pub(crate) fn from_bytes(ty: Type, bytes: Vec<u8>) -> Self {
        debug_assert_eq!(bytes.len(), ty.bytes());
        Self { ty, bytes }
    }

    /// Creates a host array by copying row-major `data`. See the example of [`HostArray`].
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the length of `data` is not the product of the axes' sizes, or a name is
    ///   empty or repeated.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the copy.
    pub fn from_slice<T: Element>(data: &[T], axes: impl Axes) -> Result<Self> {
        let ty = type_of(data, axes).map_err(|e| e.during("from_slice"))?;
        Ok(Self { ty, bytes: copied_elements(bytemuck::cast_slice(data))? })
    }

    /// Creates a host array by drawing each element, in row-major order, from any distribution of `rand` or
    /// `rand_distr`.
    ///
    /// ```
    /// use rand::{SeedableRng, rngs::StdRng};
    ///
    /// let gamma = rand_distr::Gamma::new(2.0f32, 1.0).unwrap();
    /// let x = axtree::HostArray::sample(gamma, &mut StdRng::seed_from_u64(0), [("draw", 100)])?;
    /// assert!(x.to_vec::<f32>()?.iter().all(|&x| x > 0.0));
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a name is empty or repeated.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the array.
    pub fn sample<T: Element>(
        distribution: impl Distribution<T>,
        rng: &mut (impl Rng + ?Sized),
        axes: impl Axes,
    ) -> Result<Self> {
        let ty = Type::new(axes.into_list(), T::DTYPE)?;
        let mut bytes = try_vec(ty.bytes())?;
        for _ in 0..ty.len() {
            bytes.extend_from_slice(bytemuck::bytes_of(&distribution.sample(rng)));
        }
        Ok(Self { ty, bytes })
    }

    /// The axes in row-major order: the last one varies fastest in memory.
    pub fn axes(&self) -> &[Axis] {
        self.ty.axes()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    /// The elements as row-major, little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Copies the elements into a vector, in row-major order.
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `T` is not the array's element type.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the copy.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        check_element::<T>(&self.ty)?;
        copied_elements(&self.bytes)
    }

    pub(crate) fn ty(&self) -> &Type {
        &self.ty
    }

    /// The element at a row-major position.
    fn number(&self, index: usize) -> Number {
        let size = self.dtype().size();
        Number::read(&self.bytes[index * size..][..size], self.dtype())
    }

    /// The index along each axis of the element at a row-major position.
    fn coordinates(&self, mut position: usize) -> Vec<usize> {
        let mut indices = vec![0; self.axes().len()];
        for (index, axis) in indices.iter_mut().zip(self.axes()).rev() {
            (*index, position) = (position % axis.size, position / axis.size);
        }
        indices
    }

    /// Describes the first difference between this array and `other`, or returns `None` if they match. Floats are
    /// compared with `close`, and all other elements must be equal.
    pub(crate) fn difference(&self, other: &Self, close: impl Fn(f64, f64) -> bool) -> Option<String> {
        if self.dtype() != other.dtype() || !self.ty.same_axes(&other.ty) {
            return Some(format!("{} against {}", self.ty, other.ty));
        }
        let stride_in_other = |axis: &Axis| {
            let later_axes = other.axes().iter().rev().take_while(|other_axis| *other_axis != axis);
            later_axes.map(Axis::size).product()
        };
        let strides: Vec<usize> = self.axes().iter().map(stride_in_other).collect();
        let elements_at = |position: usize| {
            let other_position = match self.ty == other.ty {
                true => position,
                false => self.coordinates(position).iter().zip(&strides).map(|(index, stride)| index * stride).sum(),
            };
            (self.number(position), other.number(other_position))
        };
        let mut mismatches = (0..self.ty.len()).filter(|&position| match elements_at(position) {
            (Number::Float(a), Number::Float(b)) => !close(a, b),
            (a, b) => a != b,
        });
        let first = mismatches.next()?;
        let (left, right) = elements_at(first);
        let place = list(self.ty.names().zip(self.coordinates(first)).map(|(name, index)| format!("{name}={index}")));
        let (count, total) = (mismatches.count() + 1, self.ty.len());
        Some(format!("element [{place}] is {left} against {right} ({count} of {total} differ)"))
    }

    /// Writes, as nested lists, the block of `axes` that starts at element `offset`. The middle of a long axis is left
    /// out.
    fn write_block(&self, f: &mut fmt::Formatter<'_>, axes: &[Axis], offset: usize) -> fmt::Result {
        const EDGE_ITEMS: usize = 3;
        let Some((axis, inner)) = axes.split_first() else {
            return match (self.dtype(), self.number(offset)) {
                (DType::Bool, value) => write!(f, "{}", value != Number::Integer(0)),
                (_, value) => write!(f, "{value}"),
            };
        };
        let stride: usize = inner.iter().map(Axis::size).product();
        let (head, tail) =
            if axis.size > 3 * EDGE_ITEMS { (EDGE_ITEMS, axis.size - EDGE_ITEMS) } else { (axis.size, axis.size) };
        f.write_str("[")?;
        for index in (0..head).chain(tail..axis.size) {
            f.write_str(match index {
                0 => "",
                _ if index == tail => ", …, ",
                _ => ", ",
            })?;
            self.write_block(f, inner, offset + index * stride)?;
        }
        f.write_str("]")
    }
}

impl PartialEq for HostArray {
    fn eq(&self, other: &Self) -> bool {
        self.difference(other, |a, b| a == b).is_none()
    }
}

impl AbsDiffEq for HostArray {
    type Epsilon = f64;

    fn default_epsilon() -> f64 {
        f32::EPSILON.into()
    }

    fn abs_diff_eq(&self, other: &Self, epsilon: f64) -> bool {
        self.difference(other, |a, b| a == b || a.abs_diff_eq(&b, epsilon)).is_none()
    }
}

impl RelativeEq for HostArray {
    fn default_max_relative() -> f64 {
        f32::EPSILON.into()
    }

    fn relative_eq(&self, other: &Self, epsilon: f64, max_relative: f64) -> bool {
        self.difference(other, |a, b| a.relative_eq(&b, epsilon, max_relative)).is_none()
    }
}

impl fmt::Display for HostArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.ty)?;
        self.write_block(f, self.axes(), 0)
    }
}

impl fmt::Debug for HostArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
