//! [`Layers`]: a model's layers, stored either stacked or separately.

use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::stacked::Stacked;
use crate::transform::LoopOptions;
use crate::tree::{Tree, Visitor, VisitorMut, copy_of};

/// A model's layers, stored either as a [`Stacked`] or as separate trees. The same code loops over both forms.
///
/// A stack is compiled once for all layers. On a GPU, however, the loop copies each layer's weights out of the stack,
/// which takes as long as applying them to one token, so decoding is faster with separate layers.
///
/// As a tree, it has the same paths as the `Stacked` or the `Vec` that it holds.
///
/// ```
/// # use axtree::{Layers, LoopOptions, prelude::*};
/// let stacked = Layers::from(Stacked::new(("layer", 3), NamedArray::from_slice(&[2, 3, 4], [("layer", 3)])?)?);
/// let separate = stacked.separate()?;
/// assert_eq!((stacked.trees().len(), separate.trees().len()), (1, 3));
///
/// let (options, one) = (LoopOptions::new(), NamedArray::scalar(1));
/// for layers in [stacked, separate] {
///     assert_eq!(layers.count(), 3);
///     assert_eq!(layers.fold_with(&options, &one, |x, layer| x * layer)?.item::<i32>()?, 24);
///
///     // The layers serve as their own inputs here: 1 + 2² + 3² + 4².
///     let (sum, _) = layers.scan_with(&options, &one, &layers, |x, layer, input| Ok(((x + layer * input)?, ())))?;
///     assert_eq!(sum.item::<i32>()?, 30);
/// }
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layers<T>(LayerStorage<T>);

#[derive(Clone, Debug)]
enum LayerStorage<T> {
    Stacked(Stacked<T>),
    Separate(Vec<T>),
}

impl<T> From<Stacked<T>> for Layers<T> {
    fn from(stack: Stacked<T>) -> Self {
        Self(LayerStorage::Stacked(stack))
    }
}

impl<T> From<Vec<T>> for Layers<T> {
    fn from(layers: Vec<T>) -> Self {
        Self(LayerStorage::Separate(layers))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Tree + Clone> Tree for Layers<T> {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        match &self.0 {
            LayerStorage::Stacked(stack) => visitor.inner(stack),
            LayerStorage::Separate(layers) => visitor.inner(layers),
        }
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        match &mut self.0 {
            LayerStorage::Stacked(stack) => visitor.inner(stack),
            LayerStorage::Separate(layers) => visitor.inner(layers),
        }
    }
}

impl<T: Tree + Clone> Layers<T> {
    /// Returns the same layers as separate trees. Call it outside `jit`, or every call will copy the weights again. See
    /// the example of [`Layers`].
    ///
    /// Inside [`eval_shape`](crate::eval_shape), it returns a template into which a published model loads directly,
    /// without being stacked first.
    #[track_caller]
    pub fn separate(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        match &self.0 {
            LayerStorage::Stacked(stack) => stack.unstack().map(Self::from),
            LayerStorage::Separate(_) => copy_of(self),
        }
    }

    /// The stack, or `None` if the layers are separate.
    pub fn as_stacked(&self) -> Option<&Stacked<T>> {
        match &self.0 {
            LayerStorage::Stacked(stack) => Some(stack),
            LayerStorage::Separate(_) => None,
        }
    }

    /// The stored trees: one for each layer if they are separate, and otherwise one tree whose leaves have the layer
    /// axis. See the example of [`Layers`].
    pub fn trees(&self) -> &[T] {
        match &self.0 {
            LayerStorage::Stacked(stack) => std::slice::from_ref(stack.stacked()),
            LayerStorage::Separate(layers) => layers,
        }
    }

    /// The number of layers.
    pub fn count(&self) -> usize {
        self.as_stacked().map_or(self.trees().len(), |stack| stack.axis().size)
    }

    /// Like [`Stacked::fold_with`]. If the layers are separate, `f` is called once for each layer.
    ///
    /// See the example of [`Layers`].
    #[track_caller]
    pub fn fold_with<C: Tree>(
        &self,
        options: &LoopOptions,
        init: &C,
        mut f: impl FnMut(&C, &T) -> Result<C>,
    ) -> Result<C> {
        let _origin = Origin::enter_caller();
        match &self.0 {
            LayerStorage::Stacked(stack) => stack.fold_with(options, init, f),
            LayerStorage::Separate(layers) => {
                Ok(options.run_unrolled(layers.len(), init, |carry, index| Ok((f(carry, &layers[index])?, ())))?.0)
            }
        }
    }

    /// Like [`Stacked::scan_with`]. `inputs`, such as a KV cache, must be stored in the same form as these layers, and
    /// the outputs come back in that form too. See the example of [`Layers`].
    ///
    /// # Errors
    /// Fails if `inputs` has a different number of layers or a different layer axis, if only one of the two is stacked,
    /// and in the cases listed for [`Stacked::scan`].
    #[track_caller]
    pub fn scan_with<C: Tree, X: Tree + Clone, Y: Tree + Clone>(
        &self,
        options: &LoopOptions,
        init: &C,
        inputs: &Layers<X>,
        mut f: impl FnMut(&C, &T, &X) -> Result<(C, Y)>,
    ) -> Result<(C, Layers<Y>)> {
        let _origin = Origin::enter_caller();
        let (count, input_count) = (self.count(), inputs.count());
        ensure!(
            count == input_count,
            Axis,
            "Layers::scan_with: there are {count} layers, but inputs for {input_count}; pass one input for each layer"
        );
        match (&self.0, &inputs.0) {
            (LayerStorage::Stacked(stack), LayerStorage::Stacked(inputs)) => {
                let (axis, input_axis) = (stack.axis(), inputs.axis());
                ensure!(
                    axis == input_axis,
                    Axis,
                    "Layers::scan_with: the layers are stacked along {axis}, but the inputs along {input_axis}; \
                     stack both along the same axis"
                );
                let (last, outputs) = stack.scan_with(options, init, inputs.stacked(), f)?;
                Ok((last, Stacked::new(axis, outputs)?.into()))
            }
            (LayerStorage::Separate(layers), LayerStorage::Separate(inputs)) => {
                let (last, outputs) =
                    options.run_unrolled(count, init, |carry, index| f(carry, &layers[index], &inputs[index]))?;
                Ok((last, outputs.into()))
            }
            _ => bail!(
                InvalidArgument,
                "Layers::scan_with: the layers and their inputs must be both stacked or both separate, but only one \
                 is stacked; call `separate` on that one"
            ),
        }
    }
}
