//! Packing any tree into one flat array for each dtype.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use super::buffers::{ArenaBuffers, flat, flattened};
use crate::Tree;
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate};
use crate::transform::fused_tree;
use crate::tree::{Structure, tree_flatten, tree_unflatten, update};

/// A `T` whose leaves are concatenated into one flat array for each dtype, as returned by [`pack`]. Those arrays are
/// the leaves of the `Packed`, so an optimizer or a [`tree_map`](crate::tree_map) works on one array instead of
/// hundreds.
#[derive(Clone, Debug, Tree)]
pub struct Packed<T: 'static> {
    #[tree(static)]
    structure: Structure,
    #[tree(static)]
    types: Arc<[Type]>,
    buffers: ArenaBuffers,
    tree: PhantomData<fn() -> T>,
}

/// Concatenates the leaves of `tree`, in order and bit for bit, into one flat array for each dtype.
///
/// ```
/// use axtree::{arena::pack, prelude::*};
///
/// let tree = (NamedArray::from_slice(&[1.0f32, 2.0], [("embed", 2)])?, NamedArray::scalar(3.0f32));
/// let packed = pack(&tree)?;
/// assert_eq!(packed.flat(DType::F32)?.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
/// assert_eq!(tree_map(&packed, |x| x * 2.0)?.unpack()?.1.item::<f32>()?, 6.0);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn pack<T: Tree>(tree: &T) -> Result<Packed<T>> {
    let _origin = Origin::enter_caller();
    let (leaves, structure) = tree_flatten(tree)?;
    let buffers = fused_tree(|| {
        let mut buffers = ArenaBuffers::default();
        let mut remaining: Vec<&NamedArray> = leaves.iter().collect();
        while let Some(dtype) = remaining.first().map(|leaf| leaf.dtype()) {
            let parts =
                remaining.extract_if(.., |leaf| leaf.dtype() == dtype).map(flattened).collect::<Result<Vec<_>>>()?;
            buffers.insert(dtype, concatenate(flat(0).name, &parts.iter().collect::<Vec<_>>())?);
        }
        Ok(buffers)
    });
    let types = leaves.iter().map(|leaf| leaf.ty().clone()).collect();
    Ok(Packed { structure, types, buffers: buffers.map_err(|error| error.context("pack"))?, tree: PhantomData })
}

impl<T: Tree> Packed<T> {
    /// Rebuilds the original tree. If a buffer has been cast, its leaves have the new dtype. See the example of
    /// [`pack`].
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if a tree function has changed the shape of a buffer.
    #[track_caller]
    pub fn unpack(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        let unpacked = fused_tree(|| {
            let mut sizes: HashMap<DType, usize> = HashMap::new();
            self.types.iter().for_each(|ty| *sizes.entry(ty.dtype()).or_default() += ty.len());
            for (&dtype, &size) in &sizes {
                let buffer_size = self.buffers.get(dtype)?.size();
                ensure!(
                    buffer_size == size,
                    Structure,
                    "the {dtype} leaves have {size} elements, but their buffer has {buffer_size}"
                );
            }
            let mut ends: HashMap<DType, usize> = HashMap::new();
            let leaves = self.types.iter().map(|ty| {
                let end = ends.entry(ty.dtype()).or_default();
                *end += ty.len();
                self.buffers.read(ty.dtype(), *end - ty.len(), ty.axes())
            });
            tree_unflatten(&self.structure, leaves.collect::<Result<Vec<_>>>()?)
        });
        unpacked.map_err(|error| error.context("Packed::unpack"))
    }

    /// The buffer that holds the leaves that were packed as `dtype`, along the axis `flat`. It is an error if there
    /// were no such leaves. See the example of [`pack`].
    #[track_caller]
    pub fn flat(&self, dtype: DType) -> Result<&NamedArray> {
        let _origin = Origin::enter_caller();
        self.buffers.get(dtype).map_err(|error| error.context("Packed::flat"))
    }

    /// Replaces the buffer that [`flat`](Self::flat) returns with `values`.
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if there is no buffer for `dtype`, or `values` does not have the buffer's
    ///   current dtype.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `values` has only the axis `flat`, with the buffer's size.
    #[track_caller]
    pub fn set_flat(&mut self, dtype: DType, values: &NamedArray) -> Result<()> {
        let _origin = Origin::enter_caller();
        let fits = self.buffers.get(dtype).and_then(|old| self.buffers.patch_for(dtype, 0, old.axes(), values));
        let insert = |buffers: &mut ArenaBuffers| {
            buffers.insert(dtype, values.clone());
            Ok(())
        };
        fits.and_then(|_| update(&mut self.buffers, insert)).map_err(|error| error.context("Packed::set_flat"))
    }
}
