//! Ragged arrays: lists of unequal length, with operations that run in XLA.

mod bits;
mod build;
mod capacity;
mod checks;
mod export;
mod ranks;
mod reduce;
mod select;
mod take;

use crate::Tree;
use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Binary;
use crate::origin::Origin;
use crate::trace::{NamedArray, iota};
use crate::transform::{fused_tree, vmap_along};
use crate::tree::{common_axis, leaves};

/// The start and the stop of a missing list, and of an unused slot of the list axis.
const MISSING: i32 = -1;

/// Lists of unequal length, whose elements are the rows of a tree `T`. Use an array for lists of numbers, or a derived
/// struct for lists of records.
///
/// ```
/// use axtree::{Ragged, prelude::*};
///
/// let lists = Ragged::from_vecs(&[vec![1, -2, 3], vec![], vec![-4, 5]])?;
/// let positive = lists.filter(|x| x.gt(0))?;
/// assert_eq!(positive.to_vecs::<i32>()?, [vec![1, 3], vec![], vec![5]]);
/// assert_eq!(positive.read::<i32>(&positive.sum()?)?, [4, 0, 5]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// XLA's shapes are static, so the list axis and the element axis are each padded to a capacity, and the number of
/// lists is a run-time value. An array with one value for each list therefore has the size of the capacity.
/// [`read`](Self::read) leaves out its unused slots.
///
/// The leaves of a `Ragged` are those of its content and three i32 arrays: `len`, `starts` and `stops`. A
/// [`tree_map`](crate::tree_map) visits all of them, while [`map`](Self::map) visits only the content.
///
/// # Errors
/// An invalid offset, index or size is an error. Inside [`jit`](crate::jit) the values are not known, so the affected
/// list or element is missing from the result instead. The methods also fail if a tree function has changed the shapes
/// or dtypes of `len`, `starts` or `stops`, or removed the element axis from the content.
#[derive(Clone, Debug, Tree)]
pub struct Ragged<T> {
    #[tree(static)]
    list: Name,
    #[tree(static)]
    element: Name,
    len: NamedArray,
    starts: NamedArray,
    stops: NamedArray,
    content: T,
}

/// Values together with a mask that says which of them are present.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Masked<T> {
    /// The values, which are zero where they are missing.
    pub values: T,
    /// True where a value is present, and false where it is missing.
    pub present: NamedArray,
}

/// The list axis and the element axis of a [`Ragged`]. Their sizes are the capacities.
#[derive(Clone, Copy)]
struct Capacity {
    lists: Axis,
    elements: Axis,
}

impl<T: Tree + Clone> Ragged<T> {
    /// The number of lists, read back from the device. That is not possible inside [`jit`](crate::jit), so use
    /// [`count`](Self::count) there.
    #[track_caller]
    pub fn len(&self) -> Result<usize> {
        let _origin = Origin::enter_caller();
        let (slots, len) = (self.capacity()?.lists, self.len.item::<i32>()?);
        let valid_len = usize::try_from(len).ok().filter(|&len| len <= slots.size);
        valid_len.ok_or_else(|| {
            crate::error::err!(Structure, "`len` is {len}, but the list axis only has room for {slots}; {USE_MAP_HINT}")
        })
    }

    /// Whether there are no lists.
    #[track_caller]
    pub fn is_empty(&self) -> Result<bool> {
        let _origin = Origin::enter_caller();
        Ok(self.len()? == 0)
    }

    /// The number of lists, as an i32 scalar.
    pub fn count(&self) -> &NamedArray {
        &self.len
    }

    /// The axis that indexes the lists. Its size is the capacity, which may exceed the number of lists. See the example
    /// of [`with_capacity`](Self::with_capacity).
    #[track_caller]
    pub fn list_axis(&self) -> Result<Axis> {
        let _origin = Origin::enter_caller();
        Ok(self.capacity()?.lists)
    }

    /// The axis that indexes the rows of the content. Its size is the capacity, which may exceed the number of
    /// elements. See the example of [`with_capacity`](Self::with_capacity).
    #[track_caller]
    pub fn element_axis(&self) -> Result<Axis> {
        let _origin = Origin::enter_caller();
        Ok(self.capacity()?.elements)
    }

    /// The number of elements in each list, as an i32 array. See the example of [`select`](Self::select).
    #[track_caller]
    pub fn sizes(&self) -> Result<NamedArray> {
        self.compute("sizes", |_| &self.stops - &self.starts)
    }

    /// A boolean array that is true for each list, and false for missing lists and unused slots. Both of those count as
    /// empty lists. See the example of [`take_lists`](Self::take_lists).
    #[track_caller]
    pub fn present(&self) -> Result<NamedArray> {
        self.compute("present", |_| self.starts.ge(self.starts.constant(0)))
    }

    /// Applies `f` to each element, and keeps the list structure. As under `vmap`, `f` receives one element and is
    /// traced once.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![3]])?;
    /// assert_eq!(lists.map(|x| x * 10)?.to_vecs::<i32>()?, [vec![10, 20], vec![30]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a leaf of the result of `f` has the list axis.
    /// - Any error that `f` returns.
    #[track_caller]
    pub fn map<U: Tree + Clone>(&self, f: impl FnOnce(&T) -> Result<U>) -> Result<Ragged<U>> {
        let _origin = Origin::enter_caller();
        let content = self.compute("map", |capacity| vmap_along(capacity.elements, &self.content, f))?;
        let mapped = self.with_content(content);
        mapped.capacity().map_err(|error| error.context("Ragged::map"))?;
        Ok(mapped)
    }

    /// A `Ragged` with no lists, but with the same structure and capacities as this one, so that it reuses the same
    /// compiled programs.
    #[track_caller]
    pub fn empty_like(&self) -> Result<Self> {
        self.compute("empty_like", |capacity| {
            let all_missing = self.len.constant(MISSING)?.expanded(&[capacity.lists])?;
            let content = crate::tree::tree_map(&self.content, |leaf| NamedArray::cleared(leaf.ty()))?;
            Ok(Self {
                len: self.len.constant(0)?,
                starts: all_missing.clone(),
                stops: all_missing,
                content,
                ..self.clone()
            })
        })
    }

    /// The same list bounds over a different content.
    fn with_content<U>(&self, content: U) -> Ragged<U> {
        let (len, starts, stops) = (self.len.clone(), self.starts.clone(), self.stops.clone());
        Ragged { list: self.list, element: self.element, len, starts, stops, content }
    }

    /// Sets the bounds of the lists that are `present`, and marks all other lists as missing.
    fn with_bounds(self, present: &NamedArray, starts: &NamedArray, stops: &NamedArray) -> Result<Self> {
        let missing = starts.constant(MISSING)?;
        Ok(Self { starts: present.select(starts, &missing)?, stops: present.select(stops, &missing)?, ..self })
    }

    /// Runs `work` as one fused program, and labels any error with `name`.
    #[track_caller]
    fn compute<R: Tree>(&self, name: &str, work: impl FnOnce(Capacity) -> Result<R>) -> Result<R> {
        with_error_label(name, || fused_tree(|| work(self.capacity()?)))
    }

    /// The two capacities. This also validates the shapes of the leaves, which any tree function may have changed.
    fn capacity(&self) -> Result<Capacity> {
        let lists = self.starts.ty().find(self.list.as_str()).unwrap_or(self.list.sized(0));
        let expected_axes =
            [("len", &self.len, &[][..]), ("starts", &self.starts, &[lists]), ("stops", &self.stops, &[lists])];
        for (name, array, axes) in expected_axes {
            ensure!(
                array.dtype() == DType::I32 && array.axes() == axes,
                Structure,
                "`{name}` became {array:?}, but it must stay an i32 array with its original axes; {USE_MAP_HINT}"
            );
        }
        Ok(Capacity { lists, elements: element_axis(&self.content, self.element.as_str(), self.list)? })
    }
}

/// The advice for a user whose `tree_map` changed the bounds of the lists along with their content.
const USE_MAP_HINT: &str = "to change the elements and not the bounds of the lists, use `Ragged::map`";

/// Runs `work`, and labels any error with the method's `name` and the caller's line.
#[track_caller]
fn with_error_label<R>(name: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    work().map_err(|error| error.context(format_args!("Ragged::{name}")))
}

/// The axis called `name`, after checking that every leaf of `content` has it and that no leaf has the axis `list`.
fn element_axis(content: &dyn Tree, name: &str, list: Name) -> Result<Axis> {
    let axis = common_axis(content, name)?;
    leaves(content, |_, leaf| {
        ensure!(leaf.ty().has(axis.name), Axis, "{} lacks the element axis `{name}`", leaf.ty());
        ensure!(!leaf.ty().has(list), Axis, "{} has the axis of the lists, `{list}`; rename one of them", leaf.ty());
        Ok(())
    })?;
    Ok(axis)
}

/// A scalar of `like`'s dtype with all bits zero.
fn zero(like: &NamedArray) -> Result<NamedArray> {
    NamedArray::cleared(&Type::scalar(like.dtype()))
}

/// A mask along `axis` that is true for the first `count` entries.
fn prefix_mask(axis: Axis, count: &NamedArray) -> Result<NamedArray> {
    iota(axis, DType::I32)?.lt(count)
}

/// Whether each of `values` is in `0..end`.
fn in_range(values: &NamedArray, end: &NamedArray) -> Result<NamedArray> {
    values.ge(values.constant(0))?.binary(Binary::And, &values.lt(end)?)
}
