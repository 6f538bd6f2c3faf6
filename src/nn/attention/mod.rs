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
use plain::AttentionInputs;
use visibility::Visibility;

/// Scaled dot-product attention, `softmax(query · key * scale + bias) · value`, with the softmax in at least f32.
///
/// The position axis of the keys and values must have a different name from that of the queries. All other axes are
/// matched by name:
///
/// - Along an axis that only the queries have, the keys are shared. Queries with the axes `[kv_head, group]` and keys
///   with `[kv_head]` are therefore grouped-query attention, with no further setting.
/// - Along an axis that only the keys have, the queries are shared, as when learned queries pool each sequence of a
///   batch.
///
/// Without a bias or dropout, memory use grows linearly with the length of long sequences, and blocks of keys that are
/// masked for all queries are skipped. On a GPU, bf16 and f16 attention uses cuDNN.
///
/// ```
/// # use axtree::{nn::{self, Attention}, prelude::*};
/// // All scores are equal, so each query returns the mean of the values that it can see.
/// let query = NamedArray::zeros([("position", 2), ("head_dim", 1)], DType::F32)?;
/// let key = NamedArray::zeros([("key", 4), ("head_dim", 1)], DType::F32)?;
/// let value = NamedArray::from_slice(&[0.0f32, 2.0, 4.0, 6.0], [("key", 4)])?;
/// let attend = |attention: Attention| attention.apply(&query, &key, &value)?.to_vec::<f32>();
///
/// let attention = Attention::new("key", "head_dim");
/// assert_eq!(attend(attention.clone())?, [3.0, 3.0]);
/// assert_eq!(attend(attention.clone().key_lengths(&NamedArray::scalar(2)))?, [1.0, 1.0]);
/// let bias = NamedArray::from_slice(&[-1000.0f32, -1000.0, 0.0, 0.0], [("key", 4)])?;
/// assert_eq!(attend(attention.clone().bias(&bias))?, [5.0, 5.0]);
///
/// let causal = attention.clone().causal("position");
/// assert_eq!(attend(causal.clone())?, [0.0, 1.0]);
/// assert_eq!(attend(causal.query_offset(&NamedArray::scalar(2)).window(2))?, [3.0, 5.0]);
///
/// let mask = nn::causal_mask(&NamedArray::arange(("position", 2), DType::I32)?, ("key", 4))?;
/// assert_eq!(attend(attention.mask(&mask))?, [0.0, 1.0]);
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
    /// The names of the query heads and of the KV heads.
    groups: Option<(Name, Name)>,
    dropout_rate: f64,
    dropout_key: Option<Key>,
}

impl Attention {
    /// Creates attention with no mask. `keys` names the position axis of the keys and values, and `features` names the
    /// axis that the dot product of a query and a key contracts, such as `head_dim`. See the example of [`Attention`].
    pub fn new(keys: &str, features: &str) -> Self {
        let (keys, features) = (Name::new(keys), Name::new(features));
        Self {
            keys,
            features,
            visibility: Visibility::default(),
            bias: None,
            scale: None,
            groups: None,
            dropout_rate: 0.0,
            dropout_key: None,
        }
    }

    /// Lets a query attend only to the keys where this boolean array is true. Several masks are combined with a logical
    /// and. A query for which all keys are masked returns zeros. See the example of [`Attention`].
    pub fn mask(mut self, mask: &NamedArray) -> Self {
        self.visibility.masks.push(mask.clone());
        self
    }

    /// Makes the attention causal: the query at position `i` of the axis `queries` attends only to the keys at
    /// positions up to and including `i`. See the example of [`Attention`].
    pub fn causal(mut self, queries: &str) -> Self {
        self.visibility.causal = Some(Name::new(queries));
        self
    }

    /// Sets the position of the first query among the keys, for [`causal`](Self::causal) attention over a KV cache.
    /// `offset` is an integer scalar, or has one entry for each sequence. See the example of [`Attention`].
    pub fn query_offset(mut self, offset: &NamedArray) -> Self {
        self.visibility.offset = Some(offset.clone());
        self
    }

    /// Adds a sliding window to [`causal`](Self::causal) attention: a query attends only to the last `size` keys,
    /// counting the key at its own position. See the example of [`Attention`].
    pub fn window(mut self, size: usize) -> Self {
        self.visibility.window = Some(size);
        self
    }

    /// Lets the queries of each sequence attend only to its first `lengths` keys, which masks padding on the right.
    /// `lengths` are integers. See the example of [`Attention`].
    pub fn key_lengths(mut self, lengths: &NamedArray) -> Self {
        self.visibility.lengths.push(lengths.clone());
        self
    }

    /// Adds this float array to the scores, after they are scaled. See the example of [`Attention`].
    pub fn bias(self, bias: &NamedArray) -> Self {
        Self { bias: Some(bias.clone()), ..self }
    }

    /// Multiplies the scores by `scale`. The default is one over the square root of the number of features.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns on grouped-query attention. Each KV head, along the axis `kv_heads` of the keys, serves a group of
    /// consecutive query heads, along the axis `heads` of the queries. The keys and values are not repeated in memory.
    ///
    /// ```
    /// # use axtree::{nn::Attention, prelude::*};
    /// let query = NamedArray::zeros([("head", 4), ("head_dim", 1)], DType::F32)?;
    /// let key = NamedArray::from_slice(&[3.0f32, 7.0], [("kv_head", 2), ("key", 1), ("head_dim", 1)])?;
    /// let attended = Attention::new("key", "head_dim").grouped("head", "kv_head").apply(&query, &key, &key)?;
    /// assert_eq!(attended.to_vec::<f32>()?, [3.0, 3.0, 7.0, 7.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn grouped(self, heads: &str, kv_heads: &str) -> Self {
        Self { groups: Some((Name::new(heads), Name::new(kv_heads))), ..self }
    }

    /// Applies [`dropout`] to the attention weights, after the softmax.
    pub fn dropout(self, rate: f64, key: Option<&Key>) -> Self {
        Self { dropout_rate: rate, dropout_key: key.cloned(), ..self }
    }

    /// Computes the attention. The result has the axes of `query`, except that the feature axis is replaced by the axes
    /// that only the keys or the values have, other than the key positions. See the example of [`Attention`].
    ///
    /// # Errors
    ///
    /// - The queries are not floats, lack the feature axis, or have the position axis of the keys.
    /// - The keys or the values lack the position axis, or an axis has different sizes in two of the arrays.
    /// - The queries and the keys have different head axes without [`grouped`](Self::grouped), or the number of KV
    ///   heads does not divide the number of query heads.
    /// - A mask, the bias, the offset or the lengths have the wrong dtype, or an axis that the scores lack.
    /// - An offset or a window is set without [`causal`](Self::causal), the window is 0, or the dropout rate is not
    ///   from 0 to 1.
    #[track_caller]
    pub fn apply(&self, query: &NamedArray, key: &NamedArray, value: &NamedArray) -> Result<NamedArray> {
        operation("attention", || {
            let settings = self.with_causal_masks_recognized(query, key)?;
            let Some((heads, kv_heads)) = self.groups else { return settings.attend(query, key, value) };
            let (heads, kv_heads) = (query.axis(heads.as_str())?, key.axis(kv_heads.as_str())?);
            let divides = kv_heads.size > 0 && heads.size % kv_heads.size == 0;
            ensure!(
                divides,
                Axis,
                "the query heads {heads} cannot be shared evenly among the KV heads {kv_heads}; the first size must \
                 be a multiple of the second"
            );
            let group = Name::fresh(|name| [query, key, value].iter().any(|array| array.ty().has(name)));
            let head_axes = [kv_heads, group.sized(heads.size / kv_heads.size)];
            let split_heads = |x: &NamedArray| match x.ty().has(heads.name) {
                true => x.reshaped(&[heads.name], &head_axes),
                false => Ok(x.clone()),
            };
            let bias = self.bias.as_ref().map(split_heads).transpose()?;
            let visibility = settings.visibility.map(split_heads)?;
            Self { bias, visibility, ..settings }
                .attend(&split_heads(query)?, key, value)?
                .reshaped(&[kv_heads.name, group], &[heads])
        })
    }

    /// Replaces each mask that [`causal_mask`] made in the current trace by a setting that needs no mask array.
    fn with_causal_masks_recognized(&self, query: &NamedArray, key: &NamedArray) -> Result<Self> {
        // A mask whose axes do not fit stays a mask, so that `Visibility::limits` reports it as one.
        let fits =
            |axis: &Axis| axis.name != self.features && (query.axes().contains(axis) || key.axes().contains(axis));
        let may_be_query_positions = |name| !key.ty().has(name) && self.groups.is_none_or(|(heads, _)| heads != name);
        let visibility = self.visibility.with_causal_masks_recognized(
            key.axis(self.keys.as_str())?,
            fits,
            may_be_query_positions,
        )?;
        Ok(Self { visibility, ..self.clone() })
    }

    /// Checks the axes, and computes the attention in its fused or its plain form. Grouped heads are already split.
    fn attend(&self, query: &NamedArray, key: &NamedArray, value: &NamedArray) -> Result<NamedArray> {
        let (keys, features) = (key.axis(self.keys.as_str())?, key.axis(self.features.as_str())?);
        ensure!(query.dtype().is_float(), DType, "the queries must be floats, not {query:?}");
        ensure!(
            !query.ty().has(keys.name),
            Axis,
            "the queries {query:?} have the axis `{}`, which is the position axis of the keys; `rename` it in \
             the keys and values",
            keys.name
        );
        let key_only = key_only_axes(query, key, keys, features)?;
        ensure!(
            value.axes().contains(&keys),
            Axis,
            "the values {value:?} lack {keys}; they must have the position axis of the keys {key:?}"
        );
        let score_axes =
            query.ty().without(&[features.name]).chain(key_only.iter().copied()).chain([keys]).collect::<AxisList>();
        let scores = Type::new(score_axes, query.dtype().accumulator())?;
        let limits = self.visibility.limits(&scores, key.ty(), keys)?;
        let scale = self.scale.unwrap_or_else(|| (features.size.max(1) as f64).sqrt().recip());

        let inputs = AttentionInputs { query, key, value, keys, features, scale, limits };
        let (rate, dropout_key) = (self.dropout_rate, self.dropout_key.as_ref());
        // A rate that is out of range takes the plain form even without a key, so that `dropout` reports it.
        let needs_dropout = rate != 0.0 && (dropout_key.is_some() || !(0.0..1.0).contains(&rate));
        let attended = if self.bias.is_none() && !needs_dropout && inputs.is_worth_fusing(&scores) {
            inputs.fused(&scores)?
        } else {
            inputs.plain(self.bias.as_ref(), |weights| dropout(weights, rate, dropout_key))?
        };
        let is_value_only = |axis: &&Axis| !scores.axes().contains(axis);
        let axes_in_result = |axis: &Axis| match axis.name == features.name {
            true => key_only.iter().chain(value.axes().iter().filter(is_value_only)).copied().collect(),
            false => AxisList::from_slice(&[*axis]),
        };
        attended.expanded(&query.axes().iter().flat_map(axes_in_result).collect::<AxisList>())
    }
}

/// Returns the axes that `key` has and `query` lacks, other than the key positions `keys`. Fails if one of them looks
/// like a mistake.
fn key_only_axes(query: &NamedArray, key: &NamedArray, keys: Axis, features: Axis) -> Result<AxisList> {
    let is_heads = |axis: &Axis| axis.name().to_lowercase().contains("head");
    let has_query_only_heads = query.axes().iter().any(|axis| is_heads(axis) && !key.ty().has(axis.name));
    let key_only: AxisList = key.ty().without(&[keys.name]).filter(|axis| !query.axes().contains(axis)).collect();
    for axis in &key_only {
        ensure!(
            *axis != features,
            Axis,
            "the queries {query:?} lack {features}; they must have the feature axis of the keys {key:?}"
        );
        // If the two head axes had different names, every query head would silently attend with every KV head.
        let is_mismatched = query.ty().has(axis.name) || has_query_only_heads && is_heads(axis);
        ensure!(
            !is_mismatched,
            Axis,
            "the queries {query:?} lack {axis} of the keys {key:?}; give the axis the same name and size in \
             both, or use `grouped` if there are fewer KV heads than query heads"
        );
    }
    Ok(key_only)
}
