//! Mapping a function over the leaves of one tree, or of several trees together.

use super::flatten::fill;
use super::path::Path;
use super::signature::{LeafMatch, matching_leaves};
use super::update::may_replace;
use super::visit::Tree;
use super::walk::{copy_of, each_leaf_mut, leaves, leaves_mut};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// Returns a copy of `tree` with `f` applied to each leaf. If `f` fails, the error names the path of the leaf.
///
/// ```
/// # use axtree::{prelude::*, tree_map_in_place, tree_map_with_path};
/// let tree = vec![NamedArray::scalar(1.0f32), NamedArray::scalar(2.0f32)];
/// assert_eq!(tree_map(&tree, |x| x * 2.0)?[1].item::<f32>()?, 4.0);
///
/// let mut masked = tree_map_with_path(&tree, |path, x| x * if path.ends_with("0") { 0.0 } else { 1.0 })?;
/// tree_map_in_place(&mut masked, |x| x + 10.0)?;
/// assert_eq!([masked[0].item::<f32>()?, masked[1].item()?], [10.0, 12.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn tree_map<T: Tree>(tree: &T, mut f: impl FnMut(&NamedArray) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    each_leaf_mut(&mut copy, |leaf| f(leaf).map(|new| *leaf = new))?;
    Ok(copy)
}

/// Like [`tree_map`], but `f` also receives the path of each leaf. See the example there.
#[track_caller]
pub fn tree_map_with_path<T: Tree>(tree: &T, mut f: impl FnMut(&Path, &NamedArray) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let mut copy = copy_of(tree)?;
    leaves_mut(&mut copy, |path, leaf| f(path, leaf).map(|new| *leaf = new))?;
    Ok(copy)
}

/// Like [`tree_map`], but frees each old leaf as soon as it is replaced, so two whole trees never have to fit in memory
/// at once. See the example there.
///
/// # Errors
/// Fails if `f` fails, and the leaves before that one then stay replaced. Inside a transform, it also fails if it would
/// store a tracer in a tree from outside the transform.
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

/// Casts the floating-point leaves of `tree` to `dtype`, which must be a float dtype. Other leaves are shared, not
/// copied.
///
/// ```
/// # use axtree::{cast_floats, prelude::*};
/// let (weight, step) = cast_floats(&(NamedArray::scalar(0.5f32), NamedArray::scalar(7)), DType::BF16)?;
/// assert_eq!((weight.dtype(), step.dtype()), (DType::BF16, DType::I32));
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn cast_floats<T: Tree>(tree: &T, dtype: DType) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(dtype.is_float(), DType, "cast_floats: expected a float dtype such as f32 or bf16, but got {dtype}");
    tree_map(tree, |leaf| if leaf.dtype().is_float() { leaf.cast(dtype) } else { Ok(leaf.clone()) })
}

/// The return type of the function passed to [`tree_zip_map`]: a `NamedArray` to build one tree, or `[NamedArray; M]`
/// to build `M` trees.
pub trait Leaves: sealed::Leaves {
    /// The result of the map: `T` for a single array, and `[T; M]` for `M` arrays.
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

/// Calls `f` with the corresponding leaves of several trees, like `jax.tree.map` with several arguments.
///
/// If `f` returns one array, the result is one tree. If it returns `[NamedArray; M]`, the result is `M` trees.
///
/// ```
/// # use axtree::prelude::*;
/// let (a, b) = (vec![NamedArray::scalar(5)], vec![NamedArray::scalar(3)]);
/// let sum = tree_zip_map([&a, &b], |[x, y]| x + y)?;
/// let [low, high] = tree_zip_map([&a, &b], |[x, y]| Ok([x.minimum(y)?, x.maximum(y)?]))?;
/// assert_eq!([sum[0].item::<i32>()?, low[0].item()?, high[0].item()?], [8, 3, 5]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `trees` is empty, if `f` fails, or if the trees differ in structure, static fields or axes. The dtypes of
/// their leaves and the order of their axes may differ. The error names the path of the first difference.
#[track_caller]
pub fn tree_zip_map<T: Tree, L: Leaves, const N: usize>(
    trees: [&T; N],
    mut f: impl FnMut([&NamedArray; N]) -> Result<L>,
) -> Result<L::Trees<T>> {
    let _origin = Origin::enter_caller();
    zip_map(trees, |_, leaves| f(leaves))
}

/// Like [`tree_zip_map`], but `f` also receives the path.
pub(crate) fn zip_map<T: Tree, L: Leaves, const N: usize>(
    trees: [&T; N],
    mut f: impl FnMut(&Path, [&NamedArray; N]) -> Result<L>,
) -> Result<L::Trees<T>> {
    let leaves_by_tree = matching_leaves(&trees.map(|tree| tree as &dyn Tree), LeafMatch::Axes)?;
    let mut outputs_by_leaf: Vec<L> = Vec::new();
    leaves(trees[0], |path, _| {
        let leaf_index = outputs_by_leaf.len();
        outputs_by_leaf.push(f(path, std::array::from_fn(|tree_index| leaves_by_tree[tree_index][leaf_index]))?);
        Ok(())
    })?;
    let mut results = L::trees(|_| dyn_clone::clone(trees[0]));
    for (tree_index, tree) in L::each(&mut results).iter_mut().enumerate() {
        fill(tree, &mut outputs_by_leaf.iter_mut().map(|outputs| outputs.arrays()[tree_index].clone()))?;
    }
    Ok(results)
}
