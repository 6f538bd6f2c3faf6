//! Weight initializers.

use crate::array::operation;
use crate::axis::{Axes, Axis, Name, NameList};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Compare;
use crate::linalg;
use crate::random::{self, Key};
use crate::trace::{NamedArray, iota};

/// A weight initializer, for the `init_with` function of a layer.
///
/// The fan-in is the number of inputs that one output reads, and the fan-out is the number of outputs that read one
/// input. For the same key and shape, each initializer but `Uniform` gives the same numbers as the one of that name in
/// `jax.nn.initializers`.
///
/// ```
/// # use axtree::{nn::{Init, Linear}, prelude::*};
/// let up = Linear::init_with([("rank", 2)], [("embed", 3)], Init::Zeros, &Key::new(0))?;
/// assert_eq!(up.weight.to_vec::<f32>()?, [0.0; 6]);
///
/// let weight = Init::Uniform(0.1).sample([("rank", 2)], [("embed", 3)], &Key::new(0))?;
/// assert_eq!(format!("{weight:?}"), "f32[embed=3, rank=2]");
/// assert!(weight.to_vec::<f32>()?.iter().all(|value| value.abs() <= 0.1));
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// A normal distribution with this standard deviation.
    Normal(f64),
    /// A normal distribution with this standard deviation, truncated at two standard deviations. Truncation leaves the
    /// samples with a standard deviation of 0.88 times this one.
    TruncatedNormal(f64),
    /// A uniform distribution from `-bound` to `bound`. JAX's `uniform` starts at zero instead.
    Uniform(f64),
    /// A truncated normal distribution with a variance of 1 / fan-in.
    LecunNormal,
    /// A truncated normal distribution with a variance of 2 / fan-in, which suits `relu`. PyTorch calls He
    /// initialization Kaiming initialization.
    HeNormal,
    /// A uniform distribution with a variance of 2 / fan-in.
    HeUniform,
    /// A truncated normal distribution with a variance of 2 / (fan-in + fan-out). PyTorch calls Glorot initialization
    /// Xavier initialization.
    GlorotNormal,
    /// A uniform distribution with a variance of 2 / (fan-in + fan-out).
    GlorotUniform,
    /// A random matrix with orthonormal rows or columns, multiplied by this gain. The matrix maps all input axes
    /// together to all output axes together.
    Orthogonal(f64),
}

/// The standard deviation of a standard normal distribution that is truncated to the range from -2 to 2.
const TRUNCATED_STD: f64 = 0.879_625_661_034_239_8;

/// The shape of a weight, viewed as a matrix. The weight has the axes `rows` first, and then the axes `columns`.
pub(super) struct MatrixShape<'a> {
    pub rows: &'a [Axis],
    pub columns: &'a [Axis],
    pub fan_in: f64,
    pub fan_out: f64,
}

/// The product of the sizes of `axes`. It is a float because it is computed before the shape is checked for overflow.
pub(super) fn element_count(axes: &[Axis]) -> f64 {
    axes.iter().map(|axis| axis.size as f64).product()
}

impl Init {
    /// Draws an f32 weight for a custom layer. It has the output axes first, and then the input axes. See the example
    /// of [`Init`].
    ///
    /// # Errors
    ///
    /// Fails if the initializer's parameter is negative or not finite in f32, or if an axis name is used twice.
    #[track_caller]
    pub fn sample(self, inputs: impl Axes, outputs: impl Axes, key: &Key) -> Result<NamedArray> {
        operation("Init::sample", || {
            let (columns, rows) = (&inputs.into_list(), &outputs.into_list());
            self.draw(&MatrixShape { rows, columns, fan_in: element_count(columns), fan_out: element_count(rows) }, key)
        })
    }

    /// Draws an f32 weight of this shape.
    pub(super) fn draw(self, shape: &MatrixShape, key: &Key) -> Result<NamedArray> {
        let axes = &[shape.rows, shape.columns].concat();
        if let Self::Normal(scale) | Self::TruncatedNormal(scale) | Self::Uniform(scale) | Self::Orthogonal(scale) =
            self
        {
            let is_usable = (0.0..=f32::MAX.into()).contains(&scale);
            ensure!(
                is_usable,
                InvalidArgument,
                "the parameter of the initializer {self:?} must be at least 0 and finite in f32"
            );
        }
        let truncated = |std: f64| random::truncated_normal(key, axes, DType::F32, -2.0..2.0)? * std;
        let uniform = |bound: f64| random::uniform(key, axes, DType::F32, -1.0..1.0)? * bound;
        let (fan_in, fan_mean) = (shape.fan_in.max(1.0), shape.fan_in.midpoint(shape.fan_out).max(1.0));
        match self {
            Self::Zeros => NamedArray::zeros([key.axes(), axes].concat(), DType::F32),
            Self::Normal(std) => random::normal(key, axes, DType::F32)? * std,
            Self::TruncatedNormal(std) => truncated(std),
            Self::Uniform(bound) => uniform(bound),
            Self::LecunNormal => truncated((1.0 / fan_in).sqrt() / TRUNCATED_STD),
            Self::HeNormal => truncated((2.0 / fan_in).sqrt() / TRUNCATED_STD),
            Self::HeUniform => uniform((6.0 / fan_in).sqrt()),
            Self::GlorotNormal => truncated((1.0 / fan_mean).sqrt() / TRUNCATED_STD),
            Self::GlorotUniform => uniform((3.0 / fan_mean).sqrt()),
            Self::Orthogonal(gain) => orthogonal(shape, key)? * gain,
        }
    }
}

/// Draws a random orthogonal matrix: the `Q` of the QR decomposition of a tall matrix of normal samples. Multiplying
/// `Q` by the signs of the diagonal of `R` makes all orthogonal matrices equally likely.
fn orthogonal(shape: &MatrixShape, key: &Key) -> Result<NamedArray> {
    let zeros = Init::Zeros.draw(shape, key)?;
    if zeros.size() == 0 {
        return Ok(zeros);
    }
    let is_wide = element_count(shape.rows) < element_count(shape.columns);
    let (long_axes, short_axes) = if is_wide { (shape.columns, shape.rows) } else { (shape.rows, shape.columns) };
    let mut used_names: NameList = zeros.ty().names().collect();
    let [long, short, inner] = [long_axes, short_axes, short_axes].map(|axes| {
        let name = Name::fresh(|name| used_names.contains(&name));
        used_names.push(name);
        name.sized(element_count(axes) as usize)
    });
    let (q, r) = linalg::qr(&random::normal(key, [long, short], DType::F32)?, long.name(), short.name(), inner.name())?;
    let is_diagonal = iota(inner, DType::I64)?.compare(Compare::Eq, &iota(short, DType::I64)?)?;
    let is_negative = is_diagonal.where_(&r, 0)?.sum(short.name())?.lt(0)?;
    let q = is_negative.select(&(-&q)?, &q)?;
    q.reshaped(&[long.name], long_axes)?.reshaped(&[inner.name], short_axes)?.expanded(zeros.axes())
}
