//! Tree maps whose function receives one layer of a stack at a time.

use crate::axis::Axis;
use crate::error::{Result, err};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::{NamedArray, fused};
use crate::transform::{map_arrays, vmap_along};
use crate::tree::{Leaves, Path, Tree, map_nodes, zip_map};

/// Like [`tree_map`](crate::tree_map), but inside a [`Stacked`](super::Stacked), `f` receives each leaf without its
/// layer axes, as if it belonged to a single layer. Stacks may be nested.
///
/// `f` is traced once for each leaf and vectorized with `vmap`; it is not called in a loop over the layers. The layer
/// axes come first in the results, even if the original leaf had them in another position or did not have them.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[3.0f32, 4.0, 0.0, 2.0], [("layer", 2), ("embed", 2)])?;
/// let stack = Stacked::new(("layer", 2), x)?;
/// let norms = stacked_map(&stack, |leaf| leaf.norm())?;
/// assert_eq!(norms.stacked().to_vec::<f32>()?, [5.0, 2.0]);
///
/// let squared_norms = stacked_zip_map([&stack, &stack], |[a, b]| a.dot(b, ..))?;
/// assert_eq!(squared_norms.stacked().to_vec::<f32>()?, [25.0, 4.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails if `f` fails, if `f` returns an array that has a layer axis, or if a leaf's layer axis does not have the size
/// of its stack.
#[track_caller]
pub fn stacked_map<T: Tree>(tree: &T, mut f: impl FnMut(&NamedArray) -> Result<NamedArray>) -> Result<T> {
    let _origin = Origin::enter_caller();
    stacked_zip_map([tree], |[leaf]| f(leaf))
}

/// Like [`tree_zip_map`](crate::tree_zip_map), but `f` receives one layer at a time. See the example of
/// [`stacked_map`].
///
/// # Errors
/// Fails in the cases listed for [`tree_zip_map`](crate::tree_zip_map) and for [`stacked_map`].
#[track_caller]
pub fn stacked_zip_map<T: Tree, L: Leaves, const N: usize>(
    trees: [&T; N],
    mut f: impl FnMut([&NamedArray; N]) -> Result<L>,
) -> Result<L::Trees<T>> {
    let _origin = Origin::enter_caller();
    zip_map(trees, |path, leaves| {
        let axes: Vec<Axis> = path.stack_axes().collect();
        if axes.is_empty() {
            return f(leaves);
        }
        // What `f` returned while it was traced. Its tracers are replaced by the stacked outputs below.
        let mut results = None;
        let mut per_layer = |slices: Vec<NamedArray>| {
            let layer_results = results.insert(f(std::array::from_fn(|tree_index| &slices[tree_index]))?);
            Ok(layer_results.arrays().to_vec())
        };
        let outputs = fused(|| through_stacks(&axes, leaves.into_iter().cloned().collect(), &mut per_layer))?;
        let mut results = results.ok_or_else(|| err!(Structure, "the mapped function did not run"))?;
        results.arrays().clone_from_slice(&outputs);
        Ok(results)
    })
}

/// Applies `f` to `arrays` under one `vmap` for each of `axes`, outermost first, so that `f` sees a single layer.
pub(crate) fn through_stacks(
    axes: &[Axis],
    arrays: Vec<NamedArray>,
    f: &mut dyn FnMut(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    match axes.split_first() {
        Some((&outer, inner)) => map_arrays(outer, &arrays, |slices| through_stacks(inner, slices, f)),
        None => f(arrays),
    }
}

/// Like [`map_nodes`], but inside a [`Stacked`](super::Stacked), `f` receives the node of a single layer. The leaves of
/// the node that it returns gain the layer axes.
///
/// `f` also receives a random key for initializing new weights. The key is derived from `key`, and differs for every
/// node and every layer.
///
/// ```
/// # use axtree::{prelude::*, stacked_map_nodes};
/// #[derive(Clone, Tree)]
/// struct Block {
///     adapter: Option<NamedArray>,
/// }
///
/// let blocks = Stacked::new(("layer", 3), Block { adapter: None })?;
/// let adapted = stacked_map_nodes::<Block, _>(&blocks, &Key::new(0), |_path, _block, key| {
///     Ok(Block { adapter: Some(random::normal(key, [("rank", 2)], DType::F32)?) })
/// })?;
/// assert_eq!(format!("{:?}", adapted.stacked().adapter), "Some(f32[layer=3, rank=2])");
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// Fails in the cases listed for [`map_nodes`] and for [`stacked_map`].
#[track_caller]
pub fn stacked_map_nodes<N: Tree + Clone, T: Tree>(
    tree: &T,
    key: &Key,
    mut f: impl FnMut(&Path, &N, &Key) -> Result<N>,
) -> Result<T> {
    let _origin = Origin::enter_caller();
    fn vmap_over_stacks<N: Tree + Clone>(
        axes: &[Axis],
        node: &N,
        key: &Key,
        f: &mut dyn FnMut(&N, &Key) -> Result<N>,
    ) -> Result<N> {
        let Some((&outer, inner)) = axes.split_first() else { return f(node, key) };
        vmap_along(outer, &(node.clone(), key.split_along(outer)?), |(node, key)| vmap_over_stacks(inner, node, key, f))
    }
    let mut node_index = 0usize;
    map_nodes::<N, T>(tree, |path, node| {
        let key = key.fold_in(node_index)?;
        node_index += 1;
        vmap_over_stacks(&path.stack_axes().collect::<Vec<_>>(), node, &key, &mut |node, key| f(path, node, key))
    })
}
