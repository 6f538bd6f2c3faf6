//! Ways to draw a layer's first weights.

use crate::array::operation;
use crate::axis::{Axes, Axis, Name, NameList};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Compare;
use crate::linalg;
use crate::random::{self, Key};
use crate::trace::{NamedArray, iota};

/// How the `init_with` of a layer draws its weight.
///
/// The fan-in is the number of inputs that one output reads, and the fan-out the reverse. For the same key and
/// shape, each gives the numbers of its namesake in `jax.nn.initializers`.
///
/// ```
/// # use axtree::{nn::{Init, Linear}, prelude::*};
/// let up = Linear::init_with([("rank", 2)], [("embed", 3)], Init::Zeros, &Key::new(0))?;
/// assert_eq!(up.weight.to_vec::<f32>()?, [0.0; 6]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// Normal, with this deviation.
    Normal(f64),
    /// Normal with this deviation, and then cut off at two deviations.
    TruncatedNormal(f64),
    /// Uniform from minus this bound to plus it. JAX's starts at zero instead.
    Uniform(f64),
    /// Truncated normal, with a variance of 1 / fan-in.
    LecunNormal,
    /// Truncated normal, with a variance of 2 / fan-in, which suits `relu`. It is also called Kaiming's.
    HeNormal,
    /// Uniform, with that variance.
    HeUniform,
    /// Truncated normal, with a variance of 2 / (fan-in + fan-out). It is also called Xavier's.
    GlorotNormal,
    /// Uniform, with that variance.
    GlorotUniform,
    /// A matrix from all inputs to all outputs whose rows or columns are orthonormal, times this gain.
    Orthogonal(f64),
}

/// The deviation of a standard normal that is cut off at two.
const TRUNCATED_DEVIATION: f64 = 0.879_625_661_034_239_8;

/// A weight as a matrix: it has the axes of the rows, and then those of the columns.
pub(super) struct MatrixShape<'a> {
    pub rows: &'a [Axis],
    pub columns: &'a [Axis],
    pub fan_in: f64,
    pub fan_out: f64,
}

/// The number of entries, which may be too many for an array.
pub(super) fn entries(axes: &[Axis]) -> f64 {
    axes.iter().map(|axis| axis.size as f64).product()
}

impl Init {
    /// An f32 weight for a layer of your own. It has the output axes, and then the input axes.
    #[track_caller]
    pub fn sample(self, inputs: impl Axes, outputs: impl Axes, key: &Key) -> Result<NamedArray> {
        operation("Init::sample", || {
            let (columns, rows) = (&inputs.into_list(), &outputs.into_list());
            self.draw(&MatrixShape { rows, columns, fan_in: entries(columns), fan_out: entries(rows) }, key)
        })
    }

    pub(super) fn draw(self, shape: &MatrixShape, key: &Key) -> Result<NamedArray> {
        let axes = &[shape.rows, shape.columns].concat();
        if let Self::Normal(scale) | Self::TruncatedNormal(scale) | Self::Uniform(scale) | Self::Orthogonal(scale) =
            self
        {
            let is_usable = (0.0..=f32::MAX.into()).contains(&scale);
            ensure!(is_usable, InvalidArgument, "the scale of {self:?} must be at least 0, and finite in f32");
        }
        let truncated = |deviation: f64| random::truncated_normal(key, axes, DType::F32, -2.0..2.0)? * deviation;
        let uniform = |bound: f64| random::uniform(key, axes, DType::F32, -1.0..1.0)? * bound;
        let (fan_in, fan_mean) = (shape.fan_in.max(1.0), shape.fan_in.midpoint(shape.fan_out).max(1.0));
        match self {
            Self::Zeros => NamedArray::zeros([key.axes(), axes].concat(), DType::F32),
            Self::Normal(deviation) => random::normal(key, axes, DType::F32)? * deviation,
            Self::TruncatedNormal(deviation) => truncated(deviation),
            Self::Uniform(bound) => uniform(bound),
            Self::LecunNormal => truncated((1.0 / fan_in).sqrt() / TRUNCATED_DEVIATION),
            Self::HeNormal => truncated((2.0 / fan_in).sqrt() / TRUNCATED_DEVIATION),
            Self::HeUniform => uniform((6.0 / fan_in).sqrt()),
            Self::GlorotNormal => truncated((1.0 / fan_mean).sqrt() / TRUNCATED_DEVIATION),
            Self::GlorotUniform => uniform((3.0 / fan_mean).sqrt()),
            Self::Orthogonal(gain) => orthogonal(shape, key)? * gain,
        }
    }
}

/// The `Q` of a tall normal matrix. With the signs of the diagonal of `R`, all such matrices are equally likely.
fn orthogonal(shape: &MatrixShape, key: &Key) -> Result<NamedArray> {
    let zeros = Init::Zeros.draw(shape, key)?;
    if zeros.size() == 0 {
        return Ok(zeros);
    }
    let is_wide = entries(shape.rows) < entries(shape.columns);
    let (long_axes, short_axes) = if is_wide { (shape.columns, shape.rows) } else { (shape.rows, shape.columns) };
    let mut taken: NameList = zeros.ty().names().collect();
    let [long, short, inner] = [long_axes, short_axes, short_axes].map(|axes| {
        taken.push(Name::fresh(|name| taken.contains(&name)));
        taken[taken.len() - 1].sized(entries(axes) as usize)
    });
    let (q, r) = linalg::qr(&random::normal(key, [long, short], DType::F32)?, long.name(), short.name(), inner.name())?;
    let is_diagonal = iota(inner, DType::I64)?.compare(Compare::Eq, &iota(short, DType::I64)?)?;
    let is_negative = is_diagonal.where_(&r, 0)?.sum(short.name())?.lt(0)?;
    let q = is_negative.select(&(-&q)?, &q)?;
    q.reshaped(&[long.name], long_axes)?.reshaped(&[inner.name], short_axes)?.expanded(zeros.axes())
}
