//! Lists of unequal length, computed on in XLA.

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

/// The start and the stop of a list that is missing, and of a spare slot.
const MISSING: i32 = -1;

/// Lists of unequal length, whose elements are the rows of a tree `T`: an array for lists of
/// numbers, or a derived struct for lists of records.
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
/// XLA's shapes are static, so both the list axis and the element axis have a capacity that is
/// rounded up, and the number of lists is a value. An array with a value for each list has the
/// capacity's size; [`read`](Self::read) leaves out the spare slots.
///
/// A bad offset, index or size is an error. Inside [`jit`](crate::jit) values cannot be seen, and
/// what would have been an error is missing from the result instead.
///
/// The leaves are the content and three i32 arrays, `len`, `starts` and `stops`. A
/// [`tree_map`](crate::tree_map) sees them all; [`map`](Self::map) sees the content alone.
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

/// Values of which some are missing.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Masked<T> {
    /// The values, which are zero where they are missing.
    pub values: T,
    /// True where there is a value.
    pub present: NamedArray,
}

/// The axes of a [`Ragged`] at their capacities.
#[derive(Clone, Copy)]
struct Capacity {
    lists: Axis,
    elements: Axis,
}

impl<T: Tree + Clone> Ragged<T> {
    /// The number of lists. It waits for it, so inside [`jit`](crate::jit) use [`count`](Self::count).
    #[track_caller]
    pub fn len(&self) -> Result<usize> {
        let _origin = Origin::enter_caller();
        let (slots, len) = (self.capacity()?.lists, self.len.item::<i32>()?);
        let fitting = usize::try_from(len).ok().filter(|&len| len <= slots.size);
        fitting.ok_or_else(|| {
            crate::error::err!(Structure, "`len` is {len}, but the list axis only has room for {slots}; {MEND}")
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

    /// The axis of the lists. Its size is their capacity.
    #[track_caller]
    pub fn list_axis(&self) -> Result<Axis> {
        let _origin = Origin::enter_caller();
        Ok(self.capacity()?.lists)
    }

    /// The axis of the content's rows. Its size is their capacity.
    #[track_caller]
    pub fn element_axis(&self) -> Result<Axis> {
        let _origin = Origin::enter_caller();
        Ok(self.capacity()?.elements)
    }

    /// The i32 number of elements in each list.
    #[track_caller]
    pub fn sizes(&self) -> Result<NamedArray> {
        self.compute("sizes", |_| &self.stops - &self.starts)
    }

    /// True for each list, and false for each missing list and spare slot. Both count as empty.
    #[track_caller]
    pub fn present(&self) -> Result<NamedArray> {
        self.compute("present", |_| self.starts.ge(self.starts.constant(0)))
    }

    /// The same lists, with `f` applied to each element. `f` sees one element, and is traced once.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![3]])?;
    /// assert_eq!(lists.map(|x| x * 10)?.to_vecs::<i32>()?, [vec![10, 20], vec![30]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn map<U: Tree + Clone>(&self, f: impl FnOnce(&T) -> Result<U>) -> Result<Ragged<U>> {
        let _origin = Origin::enter_caller();
        let content = self.compute("map", |capacity| vmap_along(capacity.elements, &self.content, f))?;
        let mapped = self.with_content(content);
        mapped.capacity().map_err(|error| error.context("Ragged::map"))?;
        Ok(mapped)
    }

    /// No lists, with the same structure and capacities, and so the same compiled programs.
    #[track_caller]
    pub fn empty_like(&self) -> Result<Self> {
        self.compute("empty_like", |capacity| {
            let none = self.len.constant(MISSING)?.expanded(&[capacity.lists])?;
            let content = crate::tree::tree_map(&self.content, |leaf| NamedArray::cleared(leaf.ty()))?;
            Ok(Self { len: self.len.constant(0)?, starts: none.clone(), stops: none, content, ..self.clone() })
        })
    }

    fn with_content<U>(&self, content: U) -> Ragged<U> {
        let (len, starts, stops) = (self.len.clone(), self.starts.clone(), self.stops.clone());
        Ragged { list: self.list, element: self.element, len, starts, stops, content }
    }

    /// These bounds for the lists that are `present`; the others are missing.
    fn with_bounds(self, present: &NamedArray, starts: &NamedArray, stops: &NamedArray) -> Result<Self> {
        let missing = starts.constant(MISSING)?;
        Ok(Self { starts: present.select(starts, &missing)?, stops: present.select(stops, &missing)?, ..self })
    }

    /// Runs an operation as one program, and puts its name on any error.
    #[track_caller]
    fn compute<R: Tree>(&self, name: &str, work: impl FnOnce(Capacity) -> Result<R>) -> Result<R> {
        named(name, || fused_tree(|| work(self.capacity()?)))
    }

    /// Checks the shapes, which any tree function may have changed.
    fn capacity(&self) -> Result<Capacity> {
        let lists = self.starts.ty().find(self.list.as_str()).unwrap_or(self.list.sized(0));
        for (name, array, axes) in
            [("len", &self.len, &[][..]), ("starts", &self.starts, &[lists]), ("stops", &self.stops, &[lists])]
        {
            ensure!(
                array.dtype() == DType::I32 && array.axes() == axes,
                Structure,
                "`{name}` became {array:?}, but it must stay an i32 array with its original axes; {MEND}"
            );
        }
        Ok(Capacity { lists, elements: element_axis(&self.content, self.element.as_str(), self.list)? })
    }
}

const MEND: &str = "to change the elements and not the bounds of the lists, use `Ragged::map`";

#[track_caller]
fn named<R>(name: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    work().map_err(|error| error.context(format_args!("Ragged::{name}")))
}

/// The axis called `name`, which every leaf must have. None may have the axis of the lists.
fn element_axis(content: &dyn Tree, name: &str, list: Name) -> Result<Axis> {
    let axis = common_axis(content, name)?;
    leaves(content, |_, leaf| {
        ensure!(leaf.ty().has(axis.name), Axis, "{} lacks the element axis `{name}`", leaf.ty());
        ensure!(!leaf.ty().has(list), Axis, "{} has the axis of the lists, `{list}`; rename one of them", leaf.ty());
        Ok(())
    })?;
    Ok(axis)
}

/// The scalar of `like`'s dtype with every bit clear.
fn zero(like: &NamedArray) -> Result<NamedArray> {
    NamedArray::cleared(&Type::scalar(like.dtype()))
}

/// True for the first `count` entries of `axis`.
fn first(axis: Axis, count: &NamedArray) -> Result<NamedArray> {
    iota(axis, DType::I32)?.lt(count)
}

/// Whether each of `values` is at least zero and less than `end`.
fn below(values: &NamedArray, end: &NamedArray) -> Result<NamedArray> {
    values.ge(values.constant(0))?.binary(Binary::And, &values.lt(end)?)
}
