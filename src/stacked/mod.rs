//! [`Stacked`]: identical layers stored as one tree whose leaves have a layer axis.

mod map;

pub(crate) use map::through_stacks;
pub use map::{stacked_map, stacked_map_nodes, stacked_zip_map};

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::NamedArray;
use crate::transform::{
    LoopOptions, check_layered, fused_tree, holes_with, holes_without, scan_along, vmap, with_leaves,
};
use crate::tree::{LeafMatch, Tree, Visitor, VisitorMut, leaves, matching_leaves, tree_map};

/// Layers of type `T`, stored as a single `T` whose leaves have an extra layer axis, like Haliax's `Stacked`.
///
/// Updating all layers then takes one operation for each leaf, and a loop over the layers is compiled once, however
/// many there are.
///
/// ```
/// # use axtree::prelude::*;
/// let weight = |key: &Key| random::normal(key, [("embed", 4)], DType::F32);
/// let blocks = Stacked::init(("layer", 3), &Key::new(0), weight)?;
/// assert_eq!(format!("{:?}", blocks.stacked()), "f32[layer=3, embed=4]");
/// assert_eq!(format!("{:?}", blocks.layer(2)?), "f32[embed=4]");
///
/// // `stack` and `unstack` convert from and to separate layers.
/// let scales = Stacked::stack("layer", &[NamedArray::scalar(2), NamedArray::scalar(3)])?;
/// assert_eq!(scales.stacked().to_vec::<i32>()?, [2, 3]);
/// assert_eq!(scales.unstack()?[1].item::<i32>()?, 3);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stacked<T> {
    axis: Axis,
    layers: T,
}

#[diagnostic::do_not_recommend]
impl<T: Tree + Clone> Tree for Stacked<T> {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.stacked(&self.axis, &self.layers)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.stacked(&mut self.axis, &mut self.layers)
    }
}

impl<T: Tree> Stacked<T> {
    /// Initializes each layer by calling `make` with a different split of `key`. `make` is traced once, under `vmap`.
    ///
    /// See the example of [`Stacked`].
    ///
    /// # Errors
    /// Fails if `make` fails, or if it returns a leaf that already has `axis`.
    #[track_caller]
    pub fn init(axis: impl Into<Axis>, key: &Key, make: impl FnOnce(&Key) -> Result<T>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axis = axis.into();
        Ok(Self { axis, layers: fused_tree(|| vmap(axis.name(), &key.split_along(axis)?, make))? })
    }

    /// Wraps a tree whose leaves already have the layer axis. Fails if a leaf has that axis with a different size. See
    /// the example of [`scan`](Self::scan).
    #[track_caller]
    pub fn new(axis: impl Into<Axis>, stacked: T) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let stack = Self { axis: axis.into(), layers: stacked };
        stack.check_sizes().map_err(|error| error.context("Stacked::new"))?;
        Ok(stack)
    }

    /// Stacks separate layers along a new axis called `axis`. See the example of [`Stacked`].
    ///
    /// # Errors
    /// Fails if `layers` is empty, if the layers differ in structure, static fields, axes or dtypes, or if a leaf
    /// already has an axis called `axis`.
    #[track_caller]
    pub fn stack(axis: &str, layers: &[T]) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let stack = || {
            let trees: Vec<&dyn Tree> = layers.iter().map(|layer| layer as &dyn Tree).collect();
            let leaves_by_layer = matching_leaves(&trees, LeafMatch::Axes)?;
            let mut stacked = Vec::new();
            leaves(trees[0], |_, _| {
                let leaf_index = stacked.len();
                stacked.push(NamedArray::stack(axis, leaves_by_layer.iter().map(|layer| layer[leaf_index]))?);
                Ok(())
            })?;
            let axis = Axis::new(axis, layers.len());
            Ok(Self { axis, layers: holes_with(with_leaves(&layers[0], stacked)?, axis)? })
        };
        stack().map_err(|error: crate::error::Error| error.context("Stacked::stack"))
    }

    /// Returns a copy of the layer at `index`, without the layer axis. See the example of [`Stacked`].
    ///
    /// # Errors
    /// Fails if `index` is out of range, or if a leaf's layer axis does not have the size of the stack.
    #[track_caller]
    pub fn layer(&self, index: usize) -> Result<T> {
        let _origin = Origin::enter_caller();
        let (axis, name) = (self.axis, self.axis.name());
        ensure!(index < axis.size, InvalidArgument, "Stacked::layer: index {index} is out of range for {axis}");
        self.check_sizes()?;
        let slice = |leaf: &NamedArray| if leaf.has_axis(name) { leaf.take(name, index) } else { Ok(leaf.clone()) };
        holes_without(tree_map(&self.layers, slice)?, axis)
    }

    /// Returns a copy of every layer, in order. This is the inverse of [`stack`](Self::stack). See the example of
    /// [`Stacked`].
    #[track_caller]
    pub fn unstack(&self) -> Result<Vec<T>> {
        let _origin = Origin::enter_caller();
        (0..self.axis.size).map(|index| self.layer(index)).collect()
    }

    /// Passes a carry through the layers in order, starting from `init`, and returns the final carry.
    ///
    /// This is one XLA loop, so `f` is traced once. See the example and the errors of [`scan`](Self::scan).
    #[track_caller]
    pub fn fold<C: Tree>(&self, init: &C, f: impl FnOnce(&C, &T) -> Result<C>) -> Result<C>
    where
        T: Clone,
    {
        let _origin = Origin::enter_caller();
        self.fold_with(&LoopOptions::new(), init, f)
    }

    /// Like [`fold`](Self::fold), with [`LoopOptions`]. See the example and the errors of [`scan`](Self::scan).
    #[track_caller]
    pub fn fold_with<C: Tree>(&self, options: &LoopOptions, init: &C, f: impl FnOnce(&C, &T) -> Result<C>) -> Result<C>
    where
        T: Clone,
    {
        let _origin = Origin::enter_caller();
        Ok(self.scan_with(options, init, &(), |carry, layer, ()| Ok((f(carry, layer)?, ())))?.0)
    }

    /// Like [`fold`](Self::fold), but each layer also has an input and an output, such as its slice of a KV cache.
    ///
    /// `f` receives the carry, the layer, and `inputs` without the layer axis. It returns the next carry and an output.
    /// The outputs are stacked along the layer axis.
    ///
    /// ```
    /// # use axtree::{LoopOptions, prelude::*};
    /// let scales = Stacked::new(("layer", 2), NamedArray::from_slice(&[2, 3], [("layer", 2)])?)?;
    /// let one = NamedArray::scalar(1);
    /// assert_eq!(scales.fold(&one, |x, scale| x * scale)?.item::<i32>()?, 6);
    ///
    /// // Each layer adds its own shift, and outputs the carry that it received.
    /// let shifts = NamedArray::from_slice(&[10, 100], [("layer", 2)])?;
    /// let step = |x: &NamedArray, scale: &NamedArray, shift: &NamedArray| Ok((((x * scale)? + shift)?, x.clone()));
    /// let (last, received) = scales.scan(&one, &shifts, step)?;
    /// assert_eq!((last.item::<i32>()?, received.to_vec::<i32>()?), (136, vec![1, 12]));
    ///
    /// let (last, _) = scales.scan_with(&LoopOptions::new().reverse(), &one, &shifts, step)?;
    /// assert_eq!(last.item::<i32>()?, 216);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails if a leaf of the stack lacks the layer axis, and in the cases listed for [`scan`](crate::scan).
    #[track_caller]
    pub fn scan<C: Tree, X: Tree + Clone, Y: Tree>(
        &self,
        init: &C,
        inputs: &X,
        f: impl FnOnce(&C, &T, &X) -> Result<(C, Y)>,
    ) -> Result<(C, Y)>
    where
        T: Clone,
    {
        let _origin = Origin::enter_caller();
        self.scan_with(&LoopOptions::new(), init, inputs, f)
    }

    /// Like [`scan`](Self::scan), with [`LoopOptions`] to reverse, unroll or rematerialize the loop. See the example
    /// and the errors there.
    #[track_caller]
    pub fn scan_with<C: Tree, X: Tree + Clone, Y: Tree>(
        &self,
        options: &LoopOptions,
        init: &C,
        inputs: &X,
        f: impl FnOnce(&C, &T, &X) -> Result<(C, Y)>,
    ) -> Result<(C, Y)>
    where
        T: Clone,
    {
        let _origin = Origin::enter_caller();
        check_layered(self, self.axis)?;
        scan_along(self.axis, options, init, &(self.layers.clone(), inputs.clone()), |carry, (layer, input)| {
            f(carry, layer, input)
        })
    }

    /// The layer axis. Its size is the number of layers.
    pub fn axis(&self) -> Axis {
        self.axis
    }

    /// All layers as one tree, whose leaves have the layer axis.
    pub fn stacked(&self) -> &T {
        &self.layers
    }

    /// Mutable access to the tree that [`stacked`](Self::stacked) returns.
    pub fn stacked_mut(&mut self) -> &mut T {
        &mut self.layers
    }

    /// Fails if a leaf has the layer axis with a size other than the stack's.
    fn check_sizes(&self) -> Result<()> {
        leaves(&self.layers, |_, leaf| {
            let fits = leaf.ty().find(self.axis.name()).is_none_or(|leaf_axis| leaf_axis == self.axis);
            ensure!(fits, Axis, "{leaf:?} is in a stack of {}, but has a different size for that axis", self.axis);
            Ok(())
        })
    }
}
