//! Rotary position embeddings.

use crate::array::operation;
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

/// The rotations that put positions into queries and keys. Make them once, and apply them in every layer.
///
/// Entry `i` of a vector's first half is paired with entry `i` of its second half, as in Llama.
///
/// ```
/// # use axtree::{nn::Rotary, prelude::*};
/// let positions = NamedArray::arange(("position", 5), DType::I32)?;
/// let rotary = Rotary::new(&positions, ("head_dim", 4), 10_000.0)?;
/// let query = NamedArray::ones([("position", 5), ("head", 2), ("head_dim", 4)], DType::F32)?;
/// assert_eq!(rotary.apply(&query)?.axes(), query.axes());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    cos: NamedArray,
    sin: NamedArray,
    /// One entry for each pair.
    pairs: Axis,
    interleaved: bool,
}

impl Rotary {
    /// Turns pair `i` of `axis` by `position / base^(2i / size)`.
    #[track_caller]
    pub fn new(positions: &NamedArray, axis: impl Into<Axis>, base: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axis = axis.into();
        let frequencies = operation("Rotary::new", || {
            ensure!(axis.size % 2 == 0, Axis, "{axis} can't be cut into pairs");
            ensure!(base.is_finite() && base > 0.0, InvalidArgument, "the base must be positive, not {base}");
            let exponents = (NamedArray::arange(axis.name.sized(axis.size / 2), DType::F32)? / (axis.size / 2))?;
            1.0 / exponents.constant(base)?.pow(exponents)?
        })?;
        Self::with_frequencies(positions, &frequencies)
    }

    /// Turns each pair by `position * frequency`, for scaled variants. `frequencies` has one axis,
    /// named like that of the vectors and half as long.
    #[track_caller]
    pub fn with_frequencies(positions: &NamedArray, frequencies: &NamedArray) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let tables = fused(|| {
            let fits = frequencies.axes().len() == 1 && frequencies.dtype().is_float();
            ensure!(fits, Axis, "the frequencies must be floats along one axis, not {frequencies:?}");
            let dtype = frequencies.dtype().accumulator();
            let positions = positions.cast(dtype)?.expanded(&[positions.axes(), frequencies.axes()].concat())?;
            let angles = (positions * frequencies.cast(dtype))?;
            Ok([angles.cos()?, angles.sin()?])
        });
        let [cos, sin] = tables.map_err(|error| error.during("Rotary"))?;
        Ok(Self { cos, sin, pairs: frequencies.axes()[0], interleaved: false })
    }

    /// Pairs each even entry with the next one instead, as in GPT-J.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Rotates `x`, which has the axes of the positions and that of the vectors.
    #[track_caller]
    pub fn apply(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("Rotary::apply", || {
            let (pairs, whole) = (self.pairs, self.pairs.name.sized(2 * self.pairs.size));
            ensure!(x.dtype().is_float(), DType, "expected floats, found {x:?}");
            for axis in self.cos.ty().resized(whole)?.axes() {
                ensure!(x.axes().contains(axis), Axis, "{x:?} lacks {axis}, which the rotations were made for");
            }
            let side = Name::fresh(|name| x.ty().has(name)).sized(2);
            let parts = if self.interleaved { [pairs, side] } else { [side, pairs] };
            let split = x.cast(x.dtype().accumulator())?.reshaped(&[whole.name], &parts)?;
            let signs = ((NamedArray::arange(side, split.dtype())? * 2)? - 1)?;
            let partner = (split.reversed(side.name)? * signs)?;
            let turned = ((&split * self.cos.cast(split.dtype()))? + partner * self.sin.cast(split.dtype()))?;
            turned.reshaped(&parts.map(|axis| axis.name), &[whole])?.cast(x.dtype())
        })
    }
}
