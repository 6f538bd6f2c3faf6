//! Layers that are stacked or separate, as suits the work at hand.

use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::stacked::Stacked;
use crate::transform::LoopOptions;
use crate::tree::{Tree, Visitor, VisitorMut, copy_of};

/// A [`Stacked`], or its layers as separate trees, behind one way to loop over them.
///
/// A stack compiles once for all layers. But a GPU copies each layer's weights out of it, which takes as long as
/// using them on one token, so decoding is faster with separate layers. A model that holds `Layers` runs either way.
///
/// As a tree, it has the paths of the `Stacked` or of the `Vec` that it holds.
///
/// ```
/// # use axtree::{Layers, LoopOptions, prelude::*};
/// let stacked = Layers::from(Stacked::new(("layer", 3), NamedArray::from_slice(&[2, 3, 4], [("layer", 3)])?)?);
/// for layers in [stacked.separate()?, stacked] {
///     let product = layers.fold_with(&LoopOptions::new(), &NamedArray::scalar(1), |x, layer| x * layer)?;
///     assert_eq!(product.item::<i32>()?, 24);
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
    /// The same layers, each with arrays of its own. Call it outside `jit`, or the copies are made in every call.
    /// Inside [`eval_shape`](crate::eval_shape), it gives a template into which a published model loads directly.
    #[track_caller]
    pub fn separate(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        match &self.0 {
            LayerStorage::Stacked(stack) => stack.unstack().map(Self::from),
            LayerStorage::Separate(_) => copy_of(self),
        }
    }

    /// The stack, unless the layers are separate.
    pub fn as_stacked(&self) -> Option<&Stacked<T>> {
        match &self.0 {
            LayerStorage::Stacked(stack) => Some(stack),
            LayerStorage::Separate(_) => None,
        }
    }

    /// The trees that are held: one for each layer, or the one whose leaves have the layers' axis.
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

    /// As [`Stacked::fold_with`]. For separate layers, `f` is called once for each.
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
                Ok(options.in_line(layers.len(), init, |carry, index| Ok((f(carry, &layers[index])?, ())))?.0)
            }
        }
    }

    /// As [`Stacked::scan_with`]. The inputs, such as a KV cache, are held as these layers are, and so are the outputs.
    #[track_caller]
    pub fn scan_with<C: Tree, X: Tree + Clone, Y: Tree + Clone>(
        &self,
        options: &LoopOptions,
        init: &C,
        inputs: &Layers<X>,
        mut f: impl FnMut(&C, &T, &X) -> Result<(C, Y)>,
    ) -> Result<(C, Layers<Y>)> {
        let _origin = Origin::enter_caller();
        let (count, given) = (self.count(), inputs.count());
        ensure!(count == given, Axis, "Layers::scan_with: there are {count} layers, and inputs for {given}");
        match (&self.0, &inputs.0) {
            (LayerStorage::Stacked(stack), LayerStorage::Stacked(inputs)) => {
                let (axis, other) = (stack.axis(), inputs.axis());
                ensure!(
                    axis == other,
                    Axis,
                    "Layers::scan_with: the layers are along {axis}, and the inputs along {other}"
                );
                let (last, outputs) = stack.scan_with(options, init, inputs.stacked(), f)?;
                Ok((last, Stacked::new(axis, outputs)?.into()))
            }
            (LayerStorage::Separate(layers), LayerStorage::Separate(inputs)) => {
                let (last, outputs) =
                    options.in_line(count, init, |carry, index| f(carry, &layers[index], &inputs[index]))?;
                Ok((last, outputs.into()))
            }
            _ => bail!(
                InvalidArgument,
                "Layers::scan_with: of the layers and their inputs, only one is stacked; call `separate` on it too"
            ),
        }
    }
}
