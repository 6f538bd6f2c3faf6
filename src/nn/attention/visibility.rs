//! Attention masks: which keys each query may attend to.

use crate::array::operation;
use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Compare, Primitive};
use crate::trace::{NamedArray, iota, producer};

/// Returns a boolean mask that is true where the index along `keys` is at most the query's position. It has the axes of
/// `positions`, followed by `keys`.
///
/// `positions` may be a traced array, so one compiled program can serve every decoding step over a KV cache.
/// [`Attention::causal`](super::Attention::causal) has the same effect without a mask array. See the example of
/// [`Attention`](super::Attention).
///
/// # Errors
///
/// Fails if `positions` are not integers, or if they already have an axis with the name of `keys`.
#[track_caller]
pub fn causal_mask(positions: &NamedArray, keys: impl Into<Axis>) -> Result<NamedArray> {
    operation("causal_mask", || {
        let keys = keys.into();
        ensure!(positions.dtype().is_integer(), DType, "the positions must be integers, not {positions:?}");
        ensure!(
            !positions.ty().has(keys.name),
            Axis,
            "the positions {positions:?} already have an axis with the name of the key axis {keys}; give the \
             key axis another name"
        );
        let positions = positions.cast(if positions.dtype().size() < 4 { DType::I32 } else { positions.dtype() })?;
        positions.expanded(&[positions.axes(), &[keys]].concat())?.ge(NamedArray::arange(keys, positions.dtype()))
    })
}

/// The masking settings of an `Attention`, as the user gave them.
#[derive(Clone, Debug, Default)]
pub(super) struct Visibility {
    /// The position axis of the queries, if the attention is causal.
    pub causal: Option<Name>,
    pub offset: Option<NamedArray>,
    pub window: Option<usize>,
    pub lengths: Vec<NamedArray>,
    pub masks: Vec<NamedArray>,
}

/// The masking settings in the form that [`Attend`](crate::ir::Attend) takes. A query attends to the keys that all of
/// the limits allow.
#[derive(Clone, Default)]
pub(super) struct KeyLimits {
    /// The position axis of the queries, if a setting has named it.
    pub queries: Option<Axis>,
    /// Whether query `i` attends only to keys up to `i`. With a query offset, `first` and `end` express that instead.
    pub is_causal: bool,
    pub window: Option<usize>,
    /// For each query, the index of the first key that it may attend to.
    pub first: Option<NamedArray>,
    /// For each query, the index after the last key that it may attend to.
    pub end: Option<NamedArray>,
    pub mask: Option<NamedArray>,
}

/// Returns `op(old, new)`, or just `new` if there is no `old`.
fn combined(old: Option<NamedArray>, op: Binary, new: NamedArray) -> Result<Option<NamedArray>> {
    old.map_or(Ok(new.clone()), |old| old.binary(op, &new)).map(Some)
}

/// Converts integers to i64, clamped so that adding an index to them cannot overflow.
fn to_clamped_i64(integers: &NamedArray) -> Result<NamedArray> {
    const LARGE: i64 = 1 << 60;
    let signed = if integers.dtype() == DType::U64 { integers.with(Binary::Min, LARGE)? } else { integers.clone() };
    signed.convert(DType::I64)?.with(Binary::Max, -LARGE)?.with(Binary::Min, LARGE)
}

/// If an active trace recorded `mask` as a [`causal_mask`] over `keys`, returns the positions that it was made from.
fn causal_mask_positions(mask: &NamedArray, keys: Axis) -> Option<NamedArray> {
    let (Primitive::Compare(Compare::Ge), operands) = producer(mask)? else { return None };
    let ((Primitive::Broadcast(_), mut positions), (Primitive::Iota(axis, dtype), _)) =
        (producer(&operands[0])?, producer(&operands[1])?)
    else {
        return None;
    };
    let positions = positions.remove(0);
    let has_only_these_axes = positions.axes().len() + 1 == mask.axes().len() && !positions.ty().has(keys.name);
    (axis == keys && dtype.is_integer() && has_only_these_axes).then_some(positions)
}

impl Visibility {
    /// Replaces each traced [`causal_mask`] by `causal` or by key lengths, neither of which needs a mask array.
    ///
    /// A mask is replaced only if `fits` accepts every axis of its positions. It becomes `causal` if its positions are
    /// an `arange` along an axis that `may_be_positions` accepts.
    pub(super) fn with_causal_masks_recognized(
        &self,
        keys: Axis,
        fits: impl Fn(&Axis) -> bool,
        may_be_positions: impl Fn(Name) -> bool,
    ) -> Result<Self> {
        let needs_causal = self.offset.is_some() || self.window.is_some();
        ensure!(
            self.causal.is_some() || !needs_causal,
            InvalidArgument,
            "`query_offset` and `window` need `causal`; call it with the name of the queries' position axis"
        );
        let mut recognized = Self { masks: Vec::new(), ..self.clone() };
        for mask in &self.masks {
            let Some(positions) =
                causal_mask_positions(mask, keys).filter(|positions| positions.axes().iter().all(&fits))
            else {
                recognized.masks.push(mask.clone());
                continue;
            };
            match producer(&positions) {
                Some((Primitive::Iota(axis, _), _)) if recognized.causal.is_none() && may_be_positions(axis.name) => {
                    recognized.causal = Some(axis.name)
                }
                _ => recognized.lengths.push(to_clamped_i64(&positions)?.with(Binary::Add, 1)?),
            }
        }
        Ok(recognized)
    }

    /// Applies `f` to every array in the settings.
    pub(super) fn map(&self, f: impl Fn(&NamedArray) -> Result<NamedArray>) -> Result<Self> {
        let map_all = |arrays: &[NamedArray]| arrays.iter().map(&f).collect::<Result<Vec<_>>>();
        Ok(Self {
            offset: self.offset.as_ref().map(&f).transpose()?,
            lengths: map_all(&self.lengths)?,
            masks: map_all(&self.masks)?,
            ..*self
        })
    }

    /// Checks the settings against the types of the scores and the keys, and converts them to [`KeyLimits`].
    pub(super) fn limits(&self, scores: &Type, key: &Type, keys: Axis) -> Result<KeyLimits> {
        let checked_integers = |what: &str, array: &NamedArray| {
            ensure!(array.dtype().is_integer(), DType, "{what} must be integers, not {array:?}");
            let fits = scores.includes(array.ty()) && !array.ty().has(keys.name);
            ensure!(
                fits,
                Axis,
                "{what} {array:?} may have only axes of the scores {scores}, other than the key positions `{}`",
                keys.name
            );
            to_clamped_i64(array)
        };
        let clamp_to_keys =
            |position: NamedArray| position.with(Binary::Max, 0)?.with(Binary::Min, keys.size)?.convert(DType::I32);
        let mut limits = KeyLimits::default();
        if let Some(name) = self.causal {
            ensure!(
                scores.has(name) && !key.has(name),
                Axis,
                "`causal` must name the position axis of the queries, which the queries have and the keys {key} \
                 lack, not `{name}`"
            );
            ensure!(
                self.window != Some(0),
                InvalidArgument,
                "the window size is 0, but a window must hold at least one key"
            );
            let queries = scores.axis(name.as_str())?;
            limits.queries = Some(queries);
            match &self.offset {
                Some(offset) => {
                    let end = checked_integers("the query offset", offset)?
                        .binary(Binary::Add, &iota(queries, DType::I64)?)?
                        .with(Binary::Add, 1)?;
                    limits.first = self
                        .window
                        .map(|window| clamp_to_keys(end.with(Binary::Sub, window.min(1 << 60))?))
                        .transpose()?;
                    limits.end = Some(clamp_to_keys(end)?);
                }
                None => {
                    limits.is_causal = true;
                    // A window that covers all the queries masks nothing.
                    limits.window = self.window.filter(|&window| window < queries.size);
                }
            }
        }
        for lengths in &self.lengths {
            limits.end =
                combined(limits.end, Binary::Min, clamp_to_keys(checked_integers("the key lengths", lengths)?)?)?;
        }
        for mask in &self.masks {
            ensure!(
                mask.dtype() == DType::Bool,
                DType,
                "a mask must be booleans, not {mask:?}; pass an additive float mask to `bias` instead"
            );
            ensure!(
                scores.includes(mask.ty()),
                Axis,
                "the mask {mask:?} does not fit the scores {scores}; it may have only their axes, with the same \
                 sizes"
            );
            limits.mask = combined(limits.mask, Binary::And, mask.clone())?;
        }
        Ok(limits)
    }
}

impl KeyLimits {
    /// Returns `[first, end, mask]`, with causality and the sliding window folded into `first` and `end`.
    pub(super) fn as_arrays(&self) -> Result<[Option<NamedArray>; 3]> {
        let (mut first, mut end) = (self.first.clone(), self.end.clone());
        if let Some(queries) = self.queries.filter(|_| self.is_causal) {
            let next = iota(queries, DType::I32)?.with(Binary::Add, 1)?;
            if let Some(window) = self.window {
                first = combined(first, Binary::Max, next.with(Binary::Sub, window)?)?;
            }
            end = combined(end, Binary::Min, next)?;
        }
        Ok([first, end, self.mask.clone()])
    }
}

/// Returns the mask for the keys at `positions`, given the result of [`KeyLimits::as_arrays`]. `None` means that no key
/// is masked.
pub(super) fn visible(
    [first, end, mask]: &[Option<NamedArray>; 3],
    positions: &NamedArray,
) -> Result<Option<NamedArray>> {
    let mut visible = mask.clone();
    for (bound, op) in [(first, Compare::Ge), (end, Compare::Lt)] {
        if let Some(bound) = bound {
            let positions = positions.expanded(&[bound.axes(), positions.axes()].concat())?;
            visible = combined(visible, Binary::And, positions.compare(op, bound)?)?;
        }
    }
    Ok(visible)
}
