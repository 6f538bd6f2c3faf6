//! Scaled dot-product attention.

use super::dropout;
use crate::array::operation;
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Binary;
use crate::random::Key;
use crate::trace::NamedArray;

/// Where a query at one of `positions` may see an entry of `keys`: at its own position and before.
///
/// The positions may be computed, so that one program serves every step through a KV cache.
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

/// `softmax(query · key * scale + bias) · value`, with the softmax in at least f32.
///
/// The keys and values name their positions differently from the queries. Every other axis of the
/// keys is matched with the queries' by name, and an axis that only the queries have shares the keys:
/// queries of `[kv_head, group]` on keys of `[kv_head]` are grouped-query attention as they stand.
/// An axis that only the keys have shares the queries, as when learned queries pool a batch.
///
/// ```
/// # use axtree::{nn::{self, Attention}, prelude::*};
/// let x = random::normal(&Key::new(0), [("position", 5), ("head", 2), ("head_dim", 4)], DType::F32)?;
/// let past = x.rename("position", "key")?;
/// let mask = nn::causal_mask(&NamedArray::arange(("position", 5), DType::I32)?, past.axis("key")?)?;
/// let y = Attention::new("key", "head_dim").mask(&mask).apply(&x, &past, &past)?;
/// assert_eq!(y.axes(), x.axes());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    keys: Name,
    features: Name,
    masks: Vec<NamedArray>,
    bias: Option<NamedArray>,
    scale: Option<f64>,
    groups: Option<(Name, Name)>,
    dropout: (f64, Option<Key>),
}

impl Attention {
    /// Attention over the axis `keys`, by products along the axis `features`.
    pub fn new(keys: &str, features: &str) -> Self {
        let (keys, features) = (Name::new(keys), Name::new(features));
        Self { keys, features, masks: Vec::new(), bias: None, scale: None, groups: None, dropout: (0.0, None) }
    }

    /// Lets a query see only the keys where this boolean array, and each other mask, is true. A
    /// query that sees none gives zeros.
    pub fn mask(mut self, mask: &NamedArray) -> Self {
        self.masks.push(mask.clone());
        self
    }

    /// Adds this float array to the scaled scores.
    pub fn bias(self, bias: &NamedArray) -> Self {
        Self { bias: Some(bias.clone()), ..self }
    }

    /// Scales the scores by this, instead of by one over the root of the number of features.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Shares each entry of the keys' axis `kv_heads` among consecutive entries of the queries' axis
    /// `heads`. The keys are not copied.
    pub fn grouped(self, heads: &str, kv_heads: &str) -> Self {
        Self { groups: Some((Name::new(heads), Name::new(kv_heads))), ..self }
    }

    /// Applies [`dropout`] to the weights.
    pub fn dropout(self, rate: f64, key: Option<&Key>) -> Self {
        Self { dropout: (rate, key.cloned()), ..self }
    }

    /// The attended values: the axes of `query`, with the keys' and the values' own in place of the features.
    #[track_caller]
    pub fn apply(&self, query: &NamedArray, key: &NamedArray, value: &NamedArray) -> Result<NamedArray> {
        operation("attention", || {
            let Some((heads, kv_heads)) = self.groups else { return self.attend(query, key, value) };
            let (heads, kv_heads) = (query.axis(heads.as_str())?, key.axis(kv_heads.as_str())?);
            let divides = kv_heads.size > 0 && heads.size % kv_heads.size == 0;
            ensure!(divides, Axis, "{heads} of the queries is no multiple of {kv_heads} of the keys");
            let group = Name::fresh(|name| [query, key, value].iter().any(|array| array.ty().has(name)));
            let parts = [kv_heads, group.sized(heads.size / kv_heads.size)];
            let split = |x: &NamedArray| match x.ty().has(heads.name) {
                true => x.reshaped(&[heads.name], &parts),
                false => Ok(x.clone()),
            };
            let masks = self.masks.iter().map(split).collect::<Result<_>>()?;
            let settings = Self { masks, bias: self.bias.as_ref().map(split).transpose()?, ..self.clone() };
            settings.attend(&split(query)?, key, value)?.reshaped(&[kv_heads.name, group], &[heads])
        })
    }

    fn attend(&self, query: &NamedArray, key: &NamedArray, value: &NamedArray) -> Result<NamedArray> {
        let (keys, features) = (key.axis(self.keys.as_str())?, key.axis(self.features.as_str())?);
        ensure!(query.dtype().is_float(), DType, "the queries must be floats, not {query:?}");
        ensure!(
            !query.ty().has(keys.name),
            Axis,
            "the queries {query:?} have the keys' axis `{}`; `rename` it in the keys and values",
            keys.name
        );
        let batch = own_axes_of_keys(query, key, keys, features)?;
        ensure!(value.axes().contains(&keys), Axis, "the values {value:?} lack {keys} of the keys {key:?}");

        let dtype = query.dtype().accumulator();
        let scale = self.scale.unwrap_or_else(|| (features.size.max(1) as f64).sqrt().recip());
        let mut scores = (shared_first(query, key, features.name)?.cast(dtype)? * scale)?;
        if let Some(bias) = &self.bias {
            ensure!(bias.dtype().is_float(), DType, "the bias must be floats, not {bias:?}; booleans are a `mask`");
            ensure!(scores.ty().includes(bias.ty()), Axis, "the bias {bias:?} does not fit the scores {scores:?}");
            scores = (scores + bias.cast(dtype))?;
        }
        let mut visible: Option<NamedArray> = None;
        for mask in &self.masks {
            ensure!(mask.dtype() == DType::Bool, DType, "a mask must be booleans, not {mask:?}");
            ensure!(scores.ty().includes(mask.ty()), Axis, "the mask {mask:?} does not fit the scores {scores:?}");
            visible = Some(visible.map_or(Ok(mask.clone()), |others| others.binary(Binary::And, mask))?);
        }
        if let Some(visible) = &visible {
            // Finite, so that a row that is masked whole has no NaN in its gradient.
            let lowest = if dtype == DType::F64 { f64::MIN } else { f32::MIN.into() };
            scores = visible.expanded(scores.axes())?.where_(&scores, lowest)?;
        }
        let weights = dropout(&scores.softmax(keys.name())?, self.dropout.0, self.dropout.1.as_ref())?;
        let mut attended = shared_first(&weights.cast(query.dtype())?, value, keys.name)?;
        if let Some(visible) = visible {
            let sees = if visible.ty().has(keys.name) { visible.any(keys.name())? } else { visible };
            attended = sees.expanded(attended.axes())?.where_(&attended, 0)?;
        }
        let own = |axis: &&Axis| !weights.axes().contains(axis);
        let in_place = |axis: &Axis| match axis.name == features.name {
            true => batch.iter().chain(value.axes().iter().filter(own)).copied().collect(),
            false => AxisList::from_slice(&[*axis]),
        };
        attended.expanded(&query.axes().iter().flat_map(in_place).collect::<AxisList>())
    }
}

/// The axes of `key` that `query` lacks, besides the positions `keys`.
fn own_axes_of_keys(query: &NamedArray, key: &NamedArray, keys: Axis, features: Axis) -> Result<AxisList> {
    let is_heads = |axis: &Axis| axis.name().to_lowercase().contains("head");
    let has_own_heads = query.axes().iter().any(|axis| is_heads(axis) && !key.ty().has(axis.name));
    let own: AxisList = key.ty().without(&[keys.name]).filter(|axis| !query.axes().contains(axis)).collect();
    for axis in &own {
        ensure!(*axis != features, Axis, "the queries {query:?} lack {features}, the features of the keys {key:?}");
        // Heads under two names would silently pair each head of the queries with each head of the keys.
        let is_mismatched = query.ty().has(axis.name) || has_own_heads && is_heads(axis);
        ensure!(
            !is_mismatched,
            Axis,
            "the queries {query:?} lack {axis} of the keys {key:?}; for fewer key heads, use `grouped`"
        );
    }
    Ok(own)
}

/// The product along `summed` with the axes that both have in front, which is how XLA computes it.
/// Any other order costs the softmax two transposes of the scores.
fn shared_first(a: &NamedArray, b: &NamedArray, summed: Name) -> Result<NamedArray> {
    let product = a.contract(b, &[summed])?;
    let mut axes = AxisList::from_slice(product.axes());
    axes.sort_by_key(|axis| !(a.ty().has(axis.name) && b.ty().has(axis.name)));
    product.expanded(&axes)
}
