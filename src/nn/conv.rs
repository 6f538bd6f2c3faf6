//! Convolution layers.

use super::init::{Init, MatrixShape, element_count};
use super::linear::{out_name, output_in_weight};
use super::norm::one_group;
use crate::Tree;
use crate::array::{WindowOptions, operation};
use crate::axis::{Axes, Axis, Name, NameList, Names, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::NamedArray;

/// The static part of a convolution layer: everything but its weight and bias.
#[derive(Clone, Debug, PartialEq)]
struct ConvGeometry {
    spatial: NameList,
    /// The axis of the input channels.
    input: Name,
    options: WindowOptions,
    is_transposed: bool,
}

impl ConvGeometry {
    /// Returns a new `[weight, bias]`. `input` and `output` are the channels of all groups together.
    fn init_arrays(
        &self,
        window: &[Axis],
        input: Axis,
        output: Axis,
        init: Init,
        key: &Key,
    ) -> Result<[NamedArray; 2]> {
        let (output, groups) = (output_in_weight(&[input.name], output)?, self.options.groups);
        let (group_input, group_output) = (one_group(input, groups)?, one_group(output, groups)?);
        let (row, column) = if self.is_transposed { (input, group_output) } else { (group_input, output) };
        let shape = MatrixShape {
            rows: &[window, &[row]].concat(),
            columns: &[column],
            fan_in: element_count(window) * group_input.size as f64,
            fan_out: element_count(window) * output.size as f64,
        };
        Ok([operation("init", || init.draw(&shape, key))?, NamedArray::zeros([output], DType::F32)?])
    }

    /// Checks that the weight, the bias and the options fit each other. Returns the output channels of all groups,
    /// under the name that they have in `weight`.
    fn check(&self, weight: &Type, bias: Option<&NamedArray>) -> Result<Axis> {
        let window = self.spatial.iter().map(|name| weight.axis(name.as_str())).collect::<Result<Vec<_>>>()?;
        self.options.check(&window, self.is_transposed)?;
        let non_outputs: NameList = self.spatial.iter().copied().chain([self.input]).collect();
        let outputs: Vec<Axis> = weight.without(&non_outputs).collect();
        ensure!(
            outputs.len() == 1 && weight.axes().len() == non_outputs.len() + 1,
            Axis,
            "the weight {weight} must have the spatial axes, the input channels `{}`, and exactly one axis of \
             output channels",
            self.input
        );
        let groups = if self.is_transposed { self.options.groups } else { 1 };
        let output = outputs[0].name.sized(outputs[0].size.saturating_mul(groups));
        if let Some(bias) = bias {
            ensure!(
                bias.axes() == [output],
                Axis,
                "the bias must have exactly one axis, the output channels {output}, but it is {bias:?}"
            );
        }
        Ok(output)
    }

    fn apply(&self, x: &NamedArray, weight: &NamedArray, bias: Option<&NamedArray>) -> Result<NamedArray> {
        let output = self.check(weight.ty(), bias)?.name;
        // If `x` had the output axis, `conv` would pair it with the weight's, as in a depthwise convolution.
        ensure!(
            !x.ty().has(output),
            Axis,
            "the input {x:?} already has `{output}`, which is the output axis of the weight {}; `rename` it in \
             the input",
            weight.ty()
        );
        let spatial: Vec<&str> = self.spatial.iter().map(|name| name.as_str()).collect();
        let y = match self.is_transposed {
            true => x.conv_transpose(weight, &spatial[..], self.input.as_str(), &self.options)?,
            false => x.conv(weight, &spatial[..], self.input.as_str(), &self.options)?,
        };
        let y = match bias {
            Some(bias) => (y + bias)?,
            None => y,
        };
        if output == out_name(self.input) { y.renamed(&[(output, self.input)]) } else { Ok(y) }
    }
}

/// Defines `Conv` or `ConvTranspose`, which differ only in `is_transposed`.
macro_rules! convolution {
    ($(#[$doc:meta])* $layer:ident, $is_transposed:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        pub struct $layer {
            /// The kernel: the spatial axes, then the input channels, then the output channels. Other orders work too,
            /// but are slower on the CPU.
            pub weight: NamedArray,
            /// The bias, with one value for each output channel.
            pub bias: Option<NamedArray>,
            #[tree(static)]
            geometry: ConvGeometry,
        }

        impl $layer {
            /// Creates an f32 layer with a zero bias and with weights from [`Init::LecunNormal`]. `window` lists one to
            /// three spatial axes, each with the kernel's size along that axis. See the example of [`Conv`].
            ///
            /// # Errors
            ///
            /// Fails if the number of groups does not divide the input and the output channels, if `options` do not fit
            /// the window, or if an axis name is used twice. The output may have the name of the input, but not
            /// `<input>_out`.
            #[track_caller]
            pub fn init(
                window: impl Axes,
                input: impl Into<Axis>,
                output: impl Into<Axis>,
                options: &WindowOptions,
                key: &Key,
            ) -> Result<Self> {
                Self::init_with(window, input, output, options, Init::LecunNormal, key)
            }

            /// Like [`init`](Self::init), but draws the weights from the initializer `init`.
            ///
            /// # Errors
            ///
            /// The same as for [`init`](Self::init) and [`Init::sample`].
            #[track_caller]
            pub fn init_with(
                window: impl Axes,
                input: impl Into<Axis>,
                output: impl Into<Axis>,
                options: &WindowOptions,
                init: Init,
                key: &Key,
            ) -> Result<Self> {
                let _origin = Origin::enter_caller();
                let (window, input, options) = (window.into_list(), input.into(), options.clone());
                let spatial = window.iter().map(|axis| axis.name).collect();
                let geometry = ConvGeometry { spatial, input: input.name, options, is_transposed: $is_transposed };
                let arrays = geometry.init_arrays(&window, input, output.into(), init, key);
                let layer = arrays.and_then(|[weight, bias]| Self { weight, bias: Some(bias), geometry }.checked());
                layer.map_err(|error| error.during(concat!(stringify!($layer), "::init")))
            }

            /// Creates a layer from existing arrays. `spatial` and `input` name the spatial axes and the input channels
            /// of `weight`. Its one remaining axis is the output channels. See the example of [`ConvTranspose`].
            ///
            /// # Errors
            ///
            /// Fails if `weight` does not have exactly those axes, if `bias` has any axes but the output channels, or
            /// if `options` do not fit the window.
            #[track_caller]
            pub fn new(
                weight: NamedArray,
                bias: Option<NamedArray>,
                spatial: impl Names,
                input: &str,
                options: &WindowOptions,
            ) -> Result<Self> {
                let _origin = Origin::enter_caller();
                let layer = weight.ty().select(&spatial).and_then(|spatial| {
                    let (input, options) = (weight.axis(input)?.name, options.clone());
                    let geometry = ConvGeometry { spatial, input, options, is_transposed: $is_transposed };
                    Self { weight, bias, geometry }.checked()
                });
                layer.map_err(|error| error.during(concat!(stringify!($layer), "::new")))
            }

            fn checked(self) -> Result<Self> {
                self.geometry.check(self.weight.ty(), self.bias.as_ref())?;
                Ok(self)
            }

            /// Removes the bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Applies the layer. In the result, the output channels take the position of the input channels. See the
            /// example of [`Conv`].
            ///
            /// # Errors
            ///
            /// Fails if `x` lacks a spatial axis or the input channels, has another number of channels or another dtype
            /// than the weight, already has the output axis, or is too small for the window.
            #[track_caller]
            pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
                operation(stringify!($layer), || self.geometry.apply(x, &self.weight, self.bias.as_ref()))
            }
        }
    };
}

convolution! {
    /// A convolution layer: [`conv`](NamedArray::conv) with a learned kernel, plus a bias.
    ///
    /// As in [`Linear`](super::Linear), if the output channels have the name of the input channels, the weight and the
    /// bias call them `<name>_out`. With [`groups`](WindowOptions::groups), the weight's input axis has the size of one
    /// group.
    ///
    /// ```
    /// # use axtree::{WindowOptions, nn::Conv, prelude::*};
    /// let halving = WindowOptions::new().stride(2).padding(1, 1);
    /// let layer = Conv::init([("y", 3), ("x", 3)], ("channel", 3), ("channel", 16), &halving, &Key::new(0))?;
    /// assert_eq!(format!("{:?}", layer.weight), "f32[y=3, x=3, channel=3, channel_out=16]");
    ///
    /// let images = NamedArray::ones([("batch", 2), ("y", 8), ("x", 8), ("channel", 3)], DType::F32)?;
    /// assert_eq!(format!("{:?}", layer.forward(&images)?), "f32[batch=2, y=4, x=4, channel=16]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    Conv, false
}

convolution! {
    /// A transposed convolution layer. It is like [`Conv`] but applies [`conv_transpose`](NamedArray::conv_transpose),
    /// so a stride makes the result larger than the input.
    ///
    /// With [`groups`](WindowOptions::groups), the weight's output axis has the size of one group.
    ///
    /// ```
    /// # use axtree::{WindowOptions, nn::ConvTranspose, prelude::*};
    /// // A kernel of two ones with a stride of 2 repeats each entry.
    /// let kernel = NamedArray::ones([("time", 2), ("channel", 1), ("out", 1)], DType::F32)?;
    /// let upsample = ConvTranspose::new(kernel, None, "time", "channel", &WindowOptions::new().stride(2))?;
    /// let x = NamedArray::from_slice(&[3.0f32, 5.0], [("time", 2), ("channel", 1)])?;
    /// assert_eq!(upsample.forward(&x)?.to_vec::<f32>()?, [3.0, 3.0, 5.0, 5.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ConvTranspose, true
}
