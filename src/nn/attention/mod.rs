//! Scaled dot-product attention.

mod blocked;
mod fused;
mod plain;
mod visibility;

pub use visibility::causal_mask;

use super::dropout;
use crate::array::operation;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::error::{Result, ensure};
use crate::random::Key;
use crate::trace::NamedArray;
use plain::Problem;
use visibility::Visibility;

/// `softmax(query · key * scale + bias) · value`, with the softmax in at least f32.
///
/// The keys and values name their positions differently from the queries. Every other axis of the
/// keys is matched with the queries' by name, and an axis that only the queries have shares the keys:
/// queries of `[kv_head, group]` on keys of `[kv_head]` are grouped-query attention as they stand.
///
/// Without a bias or dropout, long sequences take memory in proportion to their length, and blocks of keys
/// that no query sees are skipped. A GPU uses cuDNN for bf16 and f16.
/// An axis that only the keys have shares the queries, as when learned queries pool a batch.
///
/// ```
/// # use axtree::{nn::Attention, prelude::*};
/// let x = random::normal(&Key::new(0), [("position", 5), ("head", 2), ("head_dim", 4)], DType::F32)?;
/// let past = x.rename("position", "key")?;
/// let y = Attention::new("key", "head_dim").causal("position").apply(&x, &past, &past)?;
/// assert_eq!(y.axes(), x.axes());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    keys: Name,
    features: Name,
    visibility: Visibility,
    bias: Option<NamedArray>,
    scale: Option<f64>,
    groups: Option<(Name, Name)>,
    dropout: (f64, Option<Key>),
}

impl Attention {
    /// Attention over the axis `keys`, by products along the axis `features`.
    pub fn new(keys: &str, features: &str) -> Self {
        let (keys, features) = (Name::new(keys), Name::new(features));
        Self {
            keys,
            features,
            visibility: Visibility::default(),
            bias: None,
            scale: None,
            groups: None,
            dropout: (0.0, None),
        }
    }

    /// Lets a query see only the keys where this boolean array, and each other mask, is true. A
    /// query that sees none gives zeros.
    pub fn mask(mut self, mask: &NamedArray) -> Self {
        self.visibility.masks.push(mask.clone());
        self
    }

    /// Lets the query at each position of the axis `queries` see only the keys at that position and before.
    pub fn causal(mut self, queries: &str) -> Self {
        self.visibility.causal = Some(Name::new(queries));
        self
    }

    /// For [`causal`](Self::causal) attention on a cache: the position of the first query among the keys. It is an
    /// integer scalar, or has one entry for each sequence.
    pub fn query_offset(mut self, offset: &NamedArray) -> Self {
        self.visibility.offset = Some(offset.clone());
        self
    }

    /// For [`causal`](Self::causal) attention: lets a query see only `size` keys, of which its own is the last.
    pub fn window(mut self, size: usize) -> Self {
        self.visibility.window = Some(size);
        self
    }

    /// Lets the queries of each sequence see only this many keys, from the first. `lengths` are integers.
    pub fn key_lengths(mut self, lengths: &NamedArray) -> Self {
        self.visibility.lengths.push(lengths.clone());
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
            let settings = self.with_causal_masks_recognized(query, key)?;
            let Some((heads, kv_heads)) = self.groups else { return settings.attend(query, key, value) };
            let (heads, kv_heads) = (query.axis(heads.as_str())?, key.axis(kv_heads.as_str())?);
            let divides = kv_heads.size > 0 && heads.size % kv_heads.size == 0;
            ensure!(divides, Axis, "{heads} of the queries is no multiple of {kv_heads} of the keys");
            let group = Name::fresh(|name| [query, key, value].iter().any(|array| array.ty().has(name)));
            let parts = [kv_heads, group.sized(heads.size / kv_heads.size)];
            let split = |x: &NamedArray| match x.ty().has(heads.name) {
                true => x.reshaped(&[heads.name], &parts),
                false => Ok(x.clone()),
            };
            let (bias, visibility) = (self.bias.as_ref().map(split).transpose()?, settings.visibility.map(split)?);
            Self { bias, visibility, ..settings }
                .attend(&split(query)?, key, value)?
                .reshaped(&[kv_heads.name, group], &[heads])
        })
    }

    fn with_causal_masks_recognized(&self, query: &NamedArray, key: &NamedArray) -> Result<Self> {
        // A mask that does not fit is left for the check of masks to describe.
        let fits =
            |axis: &Axis| axis.name != self.features && (query.axes().contains(axis) || key.axes().contains(axis));
        let is_positions = |name| !key.ty().has(name) && self.groups.is_none_or(|(heads, _)| heads != name);
        let visibility = self.visibility.recognize(key.axis(self.keys.as_str())?, fits, is_positions)?;
        Ok(Self { visibility, ..self.clone() })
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
        let score_axes =
            query.ty().without(&[features.name]).chain(batch.iter().copied()).chain([keys]).collect::<AxisList>();
        let scores = Type::new(score_axes, query.dtype().accumulator())?;
        let limits = self.visibility.limits(&scores, key.ty(), keys)?;
        let scale = self.scale.unwrap_or_else(|| (features.size.max(1) as f64).sqrt().recip());

        let problem = Problem { query, key, value, keys, features, scale, limits };
        let has_dropout = self.dropout.0 != 0.0 && (self.dropout.1.is_some() || !(0.0..1.0).contains(&self.dropout.0));
        let attended = match self.bias.is_none() && !has_dropout && problem.is_worth_fusing(&scores) {
            true => problem.fused(&scores)?,
            false => problem
                .plain(self.bias.as_ref(), |weights| dropout(weights, self.dropout.0, self.dropout.1.as_ref()))?,
        };
        let is_own = |axis: &&Axis| !scores.axes().contains(axis);
        let in_place = |axis: &Axis| match axis.name == features.name {
            true => batch.iter().chain(value.axes().iter().filter(is_own)).copied().collect(),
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
