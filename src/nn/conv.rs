//! Convolutions with their weights.

use super::init::{Init, MatrixShape, entries};
use super::linear::{output_in_weight, twin};
use super::norm::one_group;
use crate::Tree;
use crate::array::{WindowOptions, operation};
use crate::axis::{Axes, Axis, Name, NameList, Names, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::NamedArray;

/// All of a convolution but its arrays.
#[derive(Clone, Debug, PartialEq)]
struct Sliding {
    spatial: NameList,
    input: Name,
    options: WindowOptions,
    is_transposed: bool,
}

impl Sliding {
    /// A weight and a bias, for the whole `input` and `output` axes.
    fn draw(&self, window: &[Axis], input: Axis, output: Axis, init: Init, key: &Key) -> Result<[NamedArray; 2]> {
        let (output, groups) = (output_in_weight(&[input.name], output)?, self.options.groups);
        let (group_input, group_output) = (one_group(input, groups)?, one_group(output, groups)?);
        let (row, column) = if self.is_transposed { (input, group_output) } else { (group_input, output) };
        let shape = MatrixShape {
            rows: &[window, &[row]].concat(),
            columns: &[column],
            fan_in: entries(window) * group_input.size as f64,
            fan_out: entries(window) * output.size as f64,
        };
        Ok([operation("init", || init.draw(&shape, key))?, NamedArray::zeros([output], DType::F32)?])
    }

    /// The output channels, as `weight` calls them, once the arrays and the options are found to fit.
    fn check(&self, weight: &Type, bias: Option<&NamedArray>) -> Result<Axis> {
        let window = self.spatial.iter().map(|name| weight.axis(name.as_str())).collect::<Result<Vec<_>>>()?;
        self.options.check(&window, self.is_transposed)?;
        let known: NameList = self.spatial.iter().copied().chain([self.input]).collect();
        let others: Vec<Axis> = weight.without(&known).collect();
        ensure!(
            others.len() == 1 && weight.axes().len() == known.len() + 1,
            Axis,
            "the weight {weight} must have the spatial axes, the input channels `{}`, and one axis of output channels",
            self.input
        );
        let groups = if self.is_transposed { self.options.groups } else { 1 };
        let output = others[0].name.sized(others[0].size.saturating_mul(groups));
        if let Some(bias) = bias {
            ensure!(bias.axes() == [output], Axis, "the bias {bias:?} must have just the output channels, {output}");
        }
        Ok(output)
    }

    fn apply(&self, x: &NamedArray, weight: &NamedArray, bias: Option<&NamedArray>) -> Result<NamedArray> {
        let output = self.check(weight.ty(), bias)?.name;
        // `conv` would pair the two up, as in a depthwise convolution.
        ensure!(!x.ty().has(output), Axis, "{x:?} already has `{output}`, the output of the weight {}", weight.ty());
        let spatial: Vec<&str> = self.spatial.iter().map(|name| name.as_str()).collect();
        let y = match self.is_transposed {
            true => x.conv_transpose(weight, &spatial[..], self.input.as_str(), &self.options)?,
            false => x.conv(weight, &spatial[..], self.input.as_str(), &self.options)?,
        };
        let y = bias.into_iter().try_fold(y, |y, bias| y + bias)?;
        if output == twin(self.input) { y.renamed(&[(output, self.input)]) } else { Ok(y) }
    }
}

macro_rules! convolution {
    ($(#[$doc:meta])* $layer:ident, $is_transposed:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        pub struct $layer {
            /// The window, the input channels, then the output channels. Other orders work, and are slower on the CPU.
            pub weight: NamedArray,
            /// The output channels.
            pub bias: Option<NamedArray>,
            #[tree(static)]
            sliding: Sliding,
        }

        impl $layer {
            /// An f32 layer with a zero bias, and weights from [`Init::LecunNormal`]. `window` has one to three
            /// spatial axes, each with the window's size.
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

            /// As [`init`](Self::init), with weights from `init`.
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
                let sliding = Sliding { spatial, input: input.name, options, is_transposed: $is_transposed };
                let arrays = sliding.draw(&window, input, output.into(), init, key);
                let layer = arrays.and_then(|[weight, bias]| Self { weight, bias: Some(bias), sliding }.checked());
                layer.map_err(|error| error.during(concat!(stringify!($layer), "::init")))
            }

            /// A layer of these arrays. The axis of `weight` that is neither `spatial` nor `input` is the output.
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
                    let sliding = Sliding { spatial, input, options, is_transposed: $is_transposed };
                    Self { weight, bias, sliding }.checked()
                });
                layer.map_err(|error| error.during(concat!(stringify!($layer), "::new")))
            }

            fn checked(self) -> Result<Self> {
                self.sliding.check(self.weight.ty(), self.bias.as_ref())?;
                Ok(self)
            }

            /// The same layer with no bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Convolves `x`. The output channels stand where its channels were.
            #[track_caller]
            pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
                operation(stringify!($layer), || self.sliding.apply(x, &self.weight, self.bias.as_ref()))
            }
        }
    };
}

convolution! {
    /// [`conv`](NamedArray::conv) with a learned kernel, plus a bias.
    ///
    /// As in [`Linear`](super::Linear), an output that is named like the input is `<name>_out` in the weight and
    /// the bias. With [`groups`](WindowOptions::groups), the weight has the input channels of one group.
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
    /// As [`Conv`], with [`conv_transpose`](NamedArray::conv_transpose): a stride makes the result larger.
    ///
    /// With [`groups`](WindowOptions::groups), the weight has the output channels of one group.
    ConvTranspose, true
}
