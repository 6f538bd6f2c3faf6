//! Which keys each query sees.

use crate::array::operation;
use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Compare, Primitive};
use crate::trace::{NamedArray, iota, producer};

/// Where a query at one of `positions` may see an entry of `keys`: at its own position and before.
///
/// The positions may be computed, so that one program serves every step through a KV cache.
/// [`Attention::causal`](super::Attention::causal) says the same without an array of that size.
#[track_caller]
pub fn causal_mask(positions: &NamedArray, keys: impl Into<Axis>) -> Result<NamedArray> {
    operation("causal_mask", || {
        let keys = keys.into();
        ensure!(positions.dtype().is_integer(), DType, "the positions must be integers, not {positions:?}");
        ensure!(!positions.ty().has(keys.name), Axis, "the keys' axis needs a name that {positions:?} lacks");
        let positions = positions.cast(if positions.dtype().size() < 4 { DType::I32 } else { positions.dtype() })?;
        positions.expanded(&[positions.axes(), &[keys]].concat())?.ge(NamedArray::arange(keys, positions.dtype()))
    })
}

/// The settings, as the user gave them.
#[derive(Clone, Debug, Default)]
pub(super) struct Visibility {
    pub causal: Option<Name>,
    pub offset: Option<NamedArray>,
    pub window: Option<usize>,
    pub lengths: Vec<NamedArray>,
    pub masks: Vec<NamedArray>,
}

/// The settings in the form of [`Attend`](crate::ir::Attend): a query sees what all of them allow.
#[derive(Clone, Default)]
pub(super) struct Limits {
    /// The queries' positions, if they are known.
    pub queries: Option<Axis>,
    pub is_causal: bool,
    pub window: Option<usize>,
    pub first: Option<NamedArray>,
    pub end: Option<NamedArray>,
    pub mask: Option<NamedArray>,
}

/// `new`, joined by `op` with `old` if there is one.
fn joined(old: Option<NamedArray>, op: Binary, new: NamedArray) -> Result<Option<NamedArray>> {
    old.map_or(Ok(new.clone()), |old| old.binary(op, &new)).map(Some)
}

/// Integers as i64, far enough from its ends to be added to.
fn widened(integers: &NamedArray) -> Result<NamedArray> {
    const LARGE: i64 = 1 << 60;
    let signed = if integers.dtype() == DType::U64 { integers.with(Binary::Min, LARGE)? } else { integers.clone() };
    signed.convert(DType::I64)?.with(Binary::Max, -LARGE)?.with(Binary::Min, LARGE)
}

/// The positions that `mask` was made from, if an open trace recorded it as a [`causal_mask`] of `keys`.
fn positions_of(mask: &NamedArray, keys: Axis) -> Option<NamedArray> {
    let (Primitive::Compare(Compare::Ge), sides) = producer(mask)? else { return None };
    let ((Primitive::Broadcast(_), mut positions), (Primitive::Iota(axis, dtype), _)) =
        (producer(&sides[0])?, producer(&sides[1])?)
    else {
        return None;
    };
    let positions = positions.remove(0);
    let is_all = positions.axes().len() + 1 == mask.axes().len() && !positions.ty().has(keys.name);
    (axis == keys && dtype.is_integer() && is_all).then_some(positions)
}

impl Visibility {
    /// These settings with each traced [`causal_mask`] said in a way that needs no array of its size.
    pub(super) fn recognize(
        &self,
        keys: Axis,
        fits: impl Fn(&Axis) -> bool,
        may_be_positions: impl Fn(Name) -> bool,
    ) -> Result<Self> {
        let needs_causal = self.offset.is_some() || self.window.is_some();
        ensure!(
            self.causal.is_some() || !needs_causal,
            InvalidArgument,
            "`query_offset` and `window` need `causal`, which names the queries' axis"
        );
        let mut recognized = Self { masks: Vec::new(), ..self.clone() };
        for mask in &self.masks {
            let Some(positions) = positions_of(mask, keys).filter(|positions| positions.axes().iter().all(&fits))
            else {
                recognized.masks.push(mask.clone());
                continue;
            };
            match producer(&positions) {
                Some((Primitive::Iota(axis, _), _)) if recognized.causal.is_none() && may_be_positions(axis.name) => {
                    recognized.causal = Some(axis.name)
                }
                _ => recognized.lengths.push(widened(&positions)?.with(Binary::Add, 1)?),
            }
        }
        Ok(recognized)
    }

    pub(super) fn map(&self, f: impl Fn(&NamedArray) -> Result<NamedArray>) -> Result<Self> {
        let each = |arrays: &[NamedArray]| arrays.iter().map(&f).collect::<Result<Vec<_>>>();
        Ok(Self {
            offset: self.offset.as_ref().map(&f).transpose()?,
            lengths: each(&self.lengths)?,
            masks: each(&self.masks)?,
            ..*self
        })
    }

    pub(super) fn limits(&self, scores: &Type, key: &Type, keys: Axis) -> Result<Limits> {
        let integers = |what: &str, array: &NamedArray| {
            ensure!(array.dtype().is_integer(), DType, "{what} must be integers, not {array:?}");
            let fits = scores.includes(array.ty()) && !array.ty().has(keys.name);
            ensure!(fits, Axis, "{what} {array:?} may have only axes of the scores {scores}, and not `{}`", keys.name);
            widened(array)
        };
        let among_keys =
            |position: NamedArray| position.with(Binary::Max, 0)?.with(Binary::Min, keys.size)?.convert(DType::I32);
        let mut limits = Limits::default();
        if let Some(name) = self.causal {
            ensure!(
                scores.has(name) && !key.has(name),
                Axis,
                "`causal` needs an axis that the queries have and the keys {key} lack, not `{name}`"
            );
            ensure!(self.window != Some(0), InvalidArgument, "a window must hold at least one key");
            let queries = scores.axis(name.as_str())?;
            limits.queries = Some(queries);
            match &self.offset {
                Some(offset) => {
                    let end = integers("the query offset", offset)?
                        .binary(Binary::Add, &iota(queries, DType::I64)?)?
                        .with(Binary::Add, 1)?;
                    limits.first = self
                        .window
                        .map(|window| among_keys(end.with(Binary::Sub, window.min(1 << 60))?))
                        .transpose()?;
                    limits.end = Some(among_keys(end)?);
                }
                None => (limits.is_causal, limits.window) = (true, self.window.filter(|&window| window < queries.size)),
            }
        }
        for lengths in &self.lengths {
            limits.end = joined(limits.end, Binary::Min, among_keys(integers("the key lengths", lengths)?)?)?;
        }
        for mask in &self.masks {
            ensure!(mask.dtype() == DType::Bool, DType, "a mask must be booleans, not {mask:?}");
            ensure!(scores.includes(mask.ty()), Axis, "the mask {mask:?} does not fit the scores {scores}");
            limits.mask = joined(limits.mask, Binary::And, mask.clone())?;
        }
        Ok(limits)
    }
}

impl Limits {
    /// `[first, end, mask]`, with the causal mask and its window among them.
    pub(super) fn as_arrays(&self) -> Result<[Option<NamedArray>; 3]> {
        let (mut first, mut end) = (self.first.clone(), self.end.clone());
        if let Some(queries) = self.queries.filter(|_| self.is_causal) {
            let next = iota(queries, DType::I32)?.with(Binary::Add, 1)?;
            if let Some(window) = self.window {
                first = joined(first, Binary::Max, next.with(Binary::Sub, window)?)?;
            }
            end = joined(end, Binary::Min, next)?;
        }
        Ok([first, end, self.mask.clone()])
    }
}

/// Where the keys at `positions` are seen, by what [`Limits::as_arrays`] gives. `None` is everywhere.
pub(super) fn visible(
    [first, end, mask]: &[Option<NamedArray>; 3],
    positions: &NamedArray,
) -> Result<Option<NamedArray>> {
    let mut visible = mask.clone();
    for (bound, op) in [(first, Compare::Ge), (end, Compare::Lt)] {
        if let Some(bound) = bound {
            let positions = positions.expanded(&[bound.axes(), positions.axes()].concat())?;
            visible = joined(visible, Binary::And, positions.compare(op, bound)?)?;
        }
    }
    Ok(visible)
}
