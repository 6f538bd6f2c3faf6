//! Maps over the leaves of one tree or of several.

use super::flatten::fill;
use super::path::Path;
use super::signature::{Likeness, check_alike};
use super::update::may_replace;
use super::visit::Tree;
use super::walk::{copy_of, each_leaf_mut, leaves, leaves_mut};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A copy of `tree` with `f` applied to each leaf.
///
/// ```
/// # use axtree::prelude::*;
/// let tree = vec![NamedArray::scalar(1.0f32), NamedArray::scalar(2.0f32)];
/// assert_eq!(tree_map(&tree, |x| x * 2.0)?[1].item::<f32>()?, 4.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn tree_map<T: Tree>(tree: &T, mut f: impl FnMut(&NamedArray) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    each_leaf_mut(&mut copy, |leaf| f(leaf).map(|new| *leaf = new))?;
    Ok(copy)
}

/// As [`tree_map`], with each leaf's path.
#[track_caller]
pub fn tree_map_with_path<T: Tree>(tree: &T, mut f: impl FnMut(&Path, &NamedArray) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    leaves_mut(&mut copy, |path, leaf| f(path, leaf).map(|new| *leaf = new))?;
    Ok(copy)
}

/// As [`tree_map`], but each old leaf is let go as soon as it is replaced, so that the memory of
/// two whole trees is never needed. If `f` fails, the leaves before that one stay replaced.
#[track_caller]
pub fn tree_map_in_place(tree: &mut dyn Tree, mut f: impl FnMut(&NamedArray) -> Result<NamedArray>) -> Result<()> {
    let _origin = Origin::enter_caller();
    each_leaf_mut(tree, |leaf| {
        let new = f(leaf)?;
        if may_replace(leaf, &new)? {
            *leaf = new;
        }
        Ok(())
    })
}

/// Casts the floating-point leaves to the float type `dtype`, and shares the others.
#[track_caller]
pub fn cast_floats<T: Tree>(tree: &T, dtype: DType) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(dtype.is_float(), DType, "cast_floats: {dtype} is not a float type");
    tree_map(tree, |leaf| if leaf.dtype().is_float() { leaf.cast(dtype) } else { Ok(leaf.clone()) })
}

/// What the function of a zip returns: one array, for one tree, or `[NamedArray; M]`, for `M` trees.
pub trait Leaves: sealed::Leaves {
    /// One tree of type `T` for each array.
    type Trees<T>;

    #[doc(hidden)]
    fn trees<T>(make: impl FnMut(usize) -> T) -> Self::Trees<T>;

    #[doc(hidden)]
    fn each<T>(trees: &mut Self::Trees<T>) -> &mut [T];
}

mod sealed {
    pub trait Leaves: crate::trace::Arrays {}
}

impl sealed::Leaves for NamedArray {}
impl Leaves for NamedArray {
    type Trees<T> = T;

    fn trees<T>(mut make: impl FnMut(usize) -> T) -> T {
        make(0)
    }

    fn each<T>(tree: &mut T) -> &mut [T] {
        std::slice::from_mut(tree)
    }
}

impl<const M: usize> sealed::Leaves for [NamedArray; M] {}
impl<const M: usize> Leaves for [NamedArray; M] {
    type Trees<T> = [T; M];

    fn trees<T>(make: impl FnMut(usize) -> T) -> [T; M] {
        std::array::from_fn(make)
    }

    fn each<T>(trees: &mut [T; M]) -> &mut [T] {
        trees
    }
}

/// Applies `f` to the leaves that stand at the same path in each of `trees`.
///
/// The trees must agree in everything but the dtypes of their leaves and the order of their axes.
/// If `f` returns an array of arrays, the result is as many trees.
///
/// ```
/// # use axtree::prelude::*;
/// let (a, b) = (vec![NamedArray::scalar(5)], vec![NamedArray::scalar(3)]);
/// let sum = tree_zip_map([&a, &b], |[x, y]| x + y)?;
/// let [low, high] = tree_zip_map([&a, &b], |[x, y]| Ok([x.minimum(y)?, x.maximum(y)?]))?;
/// assert_eq!([sum[0].item::<i32>()?, low[0].item()?, high[0].item()?], [8, 3, 5]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn tree_zip_map<T: Tree, L: Leaves, const N: usize>(
    trees: [&T; N],
    mut f: impl FnMut([&NamedArray; N]) -> Result<L>,
) -> Result<L::Trees<T>> {
    let _origin = Origin::enter_caller();
    zip_map(trees, |_, leaves| f(leaves))
}

pub(crate) fn zip_map<T: Tree, L: Leaves, const N: usize>(
    trees: [&T; N],
    mut f: impl FnMut(&Path, [&NamedArray; N]) -> Result<L>,
) -> Result<L::Trees<T>> {
    let columns = check_alike(&trees.map(|tree| tree as &dyn Tree), Likeness::Axes)?;
    let mut rows: Vec<L> = Vec::new();
    leaves(trees[0], |path, _| {
        let row = rows.len();
        f(path, std::array::from_fn(|tree| columns[tree][row])).map(|results| rows.push(results))
    })?;
    let mut results = L::trees(|_| dyn_clone::clone(trees[0]));
    for (column, tree) in L::each(&mut results).iter_mut().enumerate() {
        fill(tree, &mut rows.iter_mut().map(|row| row.arrays()[column].clone()))?;
    }
    Ok(results)
}
