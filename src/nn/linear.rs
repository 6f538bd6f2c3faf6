//! The linear (dense) layer.

use super::init::{Init, element_count};
use crate::Tree;
use crate::array::operation;
use crate::axis::{Axes, Axis, AxisList, Name, NameList, Names};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, ensure};
use crate::origin::Origin;
use crate::random::{self, Key};
use crate::trace::NamedArray;

/// A dense layer, `x · weight + bias`, that maps one or more input axes to one or more output axes.
///
/// An array cannot have two axes with the same name. If an output axis has the name of an input axis, the weight and
/// the bias therefore call it `<name>_out`, and [`forward`](Self::forward) renames it back in its result. To resize
/// such an axis, pass both names to [`resize_axis`](crate::resize_axis).
///
/// ```
/// # use axtree::{nn::Linear, prelude::*};
/// let x = NamedArray::ones([("batch", 2), ("embed", 8)], DType::F32)?;
/// let query = Linear::init([("embed", 8)], [("head", 2), ("head_dim", 4)], &Key::new(0))?;
/// assert_eq!(format!("{:?}", query.forward(&x)?), "f32[batch=2, head=2, head_dim=4]");
///
/// let square = Linear::init([("embed", 8)], [("embed", 8)], &Key::new(1))?;
/// assert_eq!(format!("{:?}", square.weight), "f32[embed_out=8, embed=8]");
/// assert_eq!(square.outputs(), square.inputs());
///
/// // A layer from existing arrays. This one adds up its 8 inputs.
/// let sum = Linear::new(NamedArray::ones([("class", 1), ("embed", 8)], DType::F32)?, None, "embed")?;
/// assert_eq!(sum.forward(&x)?.to_vec::<f32>()?, [8.0, 8.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct Linear {
    /// The weight. [`init`](Self::init) puts the output axes first and the input axes last, but any order works.
    pub weight: NamedArray,
    /// The bias, which has the output axes.
    pub bias: Option<NamedArray>,
    #[tree(static)]
    inputs: NameList,
}

/// `<name>_out`: the name that a weight gives to an output axis that has the same name as the input axis `name`.
pub(super) fn out_name(name: Name) -> Name {
    Name::new(&format!("{name}_out"))
}

/// Returns `output` under the name that it has in a weight with the input axes `inputs`.
pub(super) fn output_in_weight(inputs: &[Name], output: Axis) -> Result<Axis> {
    if let Some(input) = inputs.iter().find(|&&input| out_name(input) == output.name) {
        bail!(
            Axis,
            "an output axis cannot be named `{}`, because the weight reserves that name for an output named \
             like the input `{input}`; choose another name",
            output.name
        );
    }
    Ok(if inputs.contains(&output.name) { out_name(output.name).sized(output.size) } else { output })
}

impl Linear {
    /// Creates an f32 layer with a zero bias. The weights are standard normal samples, truncated to the range from -2
    /// to 2 and divided by the square root of the number of inputs. See the example of [`Linear`].
    ///
    /// # Errors
    ///
    /// Fails if a name occurs twice among the inputs or among the outputs, or if an output is named `<input>_out`.
    #[track_caller]
    pub fn init(inputs: impl Axes, outputs: impl Axes, key: &Key) -> Result<Self> {
        Self::init_by(inputs, outputs, |input_axes, output_axes| {
            random::truncated_normal(key, [output_axes, input_axes].concat(), DType::F32, -2.0..2.0)?
                / element_count(input_axes).sqrt()
        })
    }

    /// Like [`init`](Self::init), but draws the weights from the initializer `init`. See the example of [`Init`].
    ///
    /// # Errors
    ///
    /// The same as for [`init`](Self::init) and [`Init::sample`].
    #[track_caller]
    pub fn init_with(inputs: impl Axes, outputs: impl Axes, init: Init, key: &Key) -> Result<Self> {
        Self::init_by(inputs, outputs, |input_axes, output_axes| init.sample(input_axes, output_axes, key))
    }

    /// Creates a layer with a zero bias. `draw` is given the input and the output axes, and returns the weight.
    #[track_caller]
    fn init_by(
        inputs: impl Axes,
        outputs: impl Axes,
        draw: impl FnOnce(&[Axis], &[Axis]) -> Result<NamedArray>,
    ) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let init = || {
            let input_axes = inputs.into_list();
            let inputs: NameList = input_axes.iter().map(|axis| axis.name).collect();
            let output_axes = outputs.into_list().into_iter().map(|axis| output_in_weight(&inputs, axis));
            let output_axes = output_axes.collect::<Result<AxisList>>()?;
            let weight = operation("Linear::init", || draw(&input_axes, &output_axes))?;
            Ok(Self { weight, bias: Some(NamedArray::zeros(&output_axes[..], DType::F32)?), inputs })
        };
        init().map_err(|error: Error| error.during("Linear::init"))
    }

    /// Creates a layer from existing arrays. `inputs` names the axes of `weight` that are contracted with the input,
    /// and its other axes are the outputs. See the example of [`Linear`].
    ///
    /// # Errors
    ///
    /// Fails if `weight` lacks one of `inputs`, or if `bias` has an axis that is not an output axis of the same size.
    #[track_caller]
    pub fn new(weight: NamedArray, bias: Option<NamedArray>, inputs: impl Names) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let inputs = weight.ty().select(&inputs).map_err(|error| error.during("Linear::new"))?;
        let layer = Self { weight, bias, inputs };
        layer.check_bias().map_err(|error| error.during("Linear::new"))?;
        Ok(layer)
    }

    /// Removes the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// The input axes.
    pub fn inputs(&self) -> Vec<Axis> {
        self.weight.axes().iter().copied().filter(|axis| self.inputs.contains(&axis.name)).collect()
    }

    /// The output axes, named as in the result of [`forward`](Self::forward): `embed`, and not `embed_out`. See the
    /// example of [`Linear`].
    pub fn outputs(&self) -> Vec<Axis> {
        let name_in_result =
            |name: Name| self.inputs.iter().copied().find(|&input| out_name(input) == name).unwrap_or(name);
        self.weight.ty().without(&self.inputs).map(|axis| name_in_result(axis.name).sized(axis.size)).collect()
    }

    /// Applies the layer. The result has the axes of `x` that are not inputs, followed by the output axes. See the
    /// example of [`Linear`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks an input axis or has it with another size, if `x` already has an output axis, or if its dtype
    /// is not that of the weights.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("Linear", || {
            let weight = self.weight.ty();
            for &name in &self.inputs {
                let input = weight.axis(name.as_str())?;
                ensure!(
                    x.axes().contains(&input),
                    Axis,
                    "the input {x:?} lacks {input}; it must have every input axis of the weight {weight}"
                );
            }
            // If `x` had an output axis, `dot` would treat it as a batch axis and return only a diagonal of the result.
            for output in weight.without(&self.inputs) {
                let name = output.name;
                ensure!(
                    !x.ty().has(name),
                    Axis,
                    "the input {x:?} already has `{name}`, which is an output axis of the weight {weight}; `rename` it \
                     in the input"
                );
            }
            self.check_bias()?;
            let mut y = x.contract(&self.weight, &self.inputs)?;
            if let Some(bias) = &self.bias {
                y = (y + bias)?;
            }
            let renames = self.inputs.iter().map(|&input| (out_name(input), input));
            y.renamed(&renames.filter(|(output, _)| weight.has(*output)).collect::<Vec<_>>())
        })
    }

    fn check_bias(&self) -> Result<()> {
        let Some(bias) = &self.bias else { return Ok(()) };
        let is_output = |axis: &Axis| self.weight.ty().without(&self.inputs).any(|output| output == *axis);
        let fits = bias.axes().iter().all(is_output);
        ensure!(
            fits,
            Axis,
            "the bias {bias:?} may have only the output axes of the weight {:?}, with the same sizes",
            self.weight
        );
        Ok(())
    }
}
