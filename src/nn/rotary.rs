//! Rotary position embeddings (RoPE).

use crate::array::operation;
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

/// Rotary position embeddings (RoPE): tables of the rotations that encode positions in queries and keys. Create the
/// tables once for each forward pass, and apply them in every layer.
///
/// By default, feature `i` of the first half of a vector is paired with feature `i` of the second half, as in Llama.
///
/// ```
/// # use axtree::{nn::Rotary, prelude::*};
/// let positions = NamedArray::arange(("position", 2), DType::I32)?;
/// let query = NamedArray::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [("head_dim", 4)])?.broadcast([("position", 2)])?;
/// let rotated = |rotary: Rotary, position: i32| {
///     rotary.apply(&query)?.take("position", position)?.round()?.to_vec::<f32>()
/// };
///
/// // Position 0 is never rotated.
/// assert_eq!(rotated(Rotary::new(&positions, ("head_dim", 4), 10_000.0)?, 0)?, [1.0, 2.0, 3.0, 4.0]);
///
/// // A quarter turn for each position takes the pair (a, b) to (-b, a).
/// let frequencies = NamedArray::full([("head_dim", 2)], DType::F32, std::f64::consts::FRAC_PI_2)?;
/// let rotary = Rotary::with_frequencies(&positions, &frequencies)?;
/// assert_eq!(rotated(rotary.clone(), 1)?, [-3.0, -4.0, 1.0, 2.0]);
/// assert_eq!(rotated(rotary.interleaved(), 1)?, [-2.0, 1.0, -4.0, 3.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    cos: NamedArray,
    sin: NamedArray,
    /// The feature axis at half its size: one entry for each pair of features.
    pairs: Axis,
    interleaved: bool,
}

impl Rotary {
    /// Creates the standard rotations for the feature axis `axis`. Pair `i` is rotated by the angle
    /// `position / base^(2i / size)`, where `size` is the size of `axis`. See the example of [`Rotary`].
    ///
    /// # Errors
    ///
    /// Fails if the size of `axis` is odd, if `base` is not positive and finite, or if `positions` have an axis with
    /// the name of `axis`.
    #[track_caller]
    pub fn new(positions: &NamedArray, axis: impl Into<Axis>, base: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axis = axis.into();
        let frequencies = operation("Rotary::new", || {
            ensure!(
                axis.size % 2 == 0,
                Axis,
                "rotary embeddings rotate pairs of features, so the feature axis must have an even size, not {axis}"
            );
            ensure!(
                base.is_finite() && base > 0.0,
                InvalidArgument,
                "the base must be positive and finite, not {base}"
            );
            let exponents = (NamedArray::arange(axis.name.sized(axis.size / 2), DType::F32)? / (axis.size / 2))?;
            1.0 / exponents.constant(base)?.pow(exponents)?
        })?;
        Self::with_frequencies(positions, &frequencies)
    }

    /// Creates rotations by the angle `position * frequency`, for scaled variants of RoPE. `frequencies` has one axis,
    /// with the name of the feature axis and half its size. See the example of [`Rotary`].
    ///
    /// # Errors
    ///
    /// Fails if `frequencies` are not floats along exactly one axis, or if `positions` have that axis too.
    #[track_caller]
    pub fn with_frequencies(positions: &NamedArray, frequencies: &NamedArray) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let tables = fused(|| {
            let fits = frequencies.axes().len() == 1 && frequencies.dtype().is_float();
            ensure!(fits, Axis, "the frequencies must be floats along exactly one axis, not {frequencies:?}");
            let dtype = frequencies.dtype().accumulator();
            let positions = positions.cast(dtype)?.expanded(&[positions.axes(), frequencies.axes()].concat())?;
            let angles = (positions * frequencies.cast(dtype))?;
            Ok([angles.cos()?, angles.sin()?])
        });
        let [cos, sin] = tables.map_err(|error| error.during("Rotary"))?;
        Ok(Self { cos, sin, pairs: frequencies.axes()[0], interleaved: false })
    }

    /// Pairs each even feature with the next one, as in GPT-J, instead of pairing the two halves. See the example of
    /// [`Rotary`].
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Rotates the queries or keys `x`. The result has the axes and the dtype of `x`. See the example of [`Rotary`].
    ///
    /// # Errors
    ///
    /// Fails if `x` is not a float array, or if it lacks the feature axis or an axis of the positions, or has one with
    /// another size.
    #[track_caller]
    pub fn apply(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("Rotary::apply", || {
            let (pairs, features) = (self.pairs, self.pairs.name.sized(2 * self.pairs.size));
            ensure!(x.dtype().is_float(), DType, "the input must be floats, not {x:?}; `cast` it first");
            for axis in self.cos.ty().resized(features)?.axes() {
                ensure!(
                    x.axes().contains(axis),
                    Axis,
                    "the input {x:?} lacks {axis}; it must have the feature axis and the position axes that the \
                     rotations were created for"
                );
            }
            // `member` tells the two features of a pair apart. (a, b) becomes (a, b) * cos + (-b, a) * sin.
            let member = Name::fresh(|name| x.ty().has(name)).sized(2);
            let split_axes = if self.interleaved { [pairs, member] } else { [member, pairs] };
            let split = x.cast(x.dtype().accumulator())?.reshaped(&[features.name], &split_axes)?;
            let signs = ((NamedArray::arange(member, split.dtype())? * 2)? - 1)?;
            let partner = (split.reversed(member.name)? * signs)?;
            let rotated = ((&split * self.cos.cast(split.dtype()))? + partner * self.sin.cast(split.dtype()))?;
            rotated.reshaped(&split_axes.map(|axis| axis.name), &[features])?.cast(x.dtype())
        })
    }
}
