//! The KV cache, and attention that reads and updates it.

use axtree::nn::Attention;
use axtree::prelude::*;
use axtree::{Error, Layers, LoopOptions};

use super::platform;

/// The cached keys and values of one layer, or of all layers along a `layer` axis. Positions run along the `key` axis.
#[derive(Clone, Tree)]
pub struct KeyValues {
    keys: NamedArray,
    values: NamedArray,
}

/// A KV cache with a fixed capacity, so that every decoding step has the same shapes and is compiled only once.
#[derive(Clone, Tree)]
pub struct Cache {
    cached: Layers<KeyValues>,
    /// The number of positions that have been written.
    length: NamedArray,
    /// For each text in a batch, the number of padding positions on its left.
    padding: Option<NamedArray>,
}

impl Cache {
    /// An empty cache, which is stacked if `blocks` is. `weight` is the key projection, and `heads` names its KV head
    /// axis.
    pub fn new<B: Tree + Clone>(blocks: &Layers<B>, weight: &NamedArray, heads: &str, capacity: usize) -> Result<Self> {
        let axes = [weight.axis(heads)?, Axis::new("key", capacity), weight.axis("head_dim")?];
        let dtype = platform::cache_dtype(weight.dtype())?;
        let empty = |axes: &[Axis]| {
            Ok(KeyValues { keys: NamedArray::zeros(axes, dtype)?, values: NamedArray::zeros(axes, dtype)? })
        };
        let cached = match blocks.as_stacked().map(Stacked::axis) {
            Some(layer) => Stacked::new(layer, empty(&[&[layer], &axes[..]].concat())?)?.into(),
            None => (0..blocks.count()).map(|_| empty(&axes)).collect::<Result<Vec<_>>>()?.into(),
        };
        Ok(Self { cached, length: NamedArray::scalar(0), padding: None })
    }

    /// Adds a batch axis to this empty cache. `padding` gives the number of padding tokens at the start of each text.
    pub fn for_batch(self, padding: NamedArray) -> Result<Self> {
        let cached = stacked_map(&self.cached, |layer| layer.broadcast(padding.axes()))?;
        Ok(Self { cached, padding: Some(padding), ..self })
    }
}

/// The first block, or the whole stack. Either one has the axes and dtypes that all blocks share.
pub fn any_block<B: Tree + Clone>(blocks: &Layers<B>) -> Result<&B> {
    blocks.trees().first().ok_or_else(|| Error::other("the model has no layers"))
}

/// The positions of the tokens in one forward pass, which come after those already in the cache.
pub struct NewTokens {
    /// The index in the cache at which the first token is written.
    start: NamedArray,
    padding: Option<NamedArray>,
    /// The position of each token in its text, not counting padding.
    pub positions: NamedArray,
}

impl NewTokens {
    pub fn of(inputs: &NamedArray, cache: Option<&Cache>) -> Result<Self> {
        let start = cache.map_or(NamedArray::scalar(0), |cache| cache.length.clone());
        let mut positions = (NamedArray::arange(inputs.axis("position")?, DType::I32) + &start)?;
        let padding = cache.and_then(|cache| cache.padding.clone());
        if let Some(padding) = &padding {
            positions = (positions.broadcast(padding.axes())? - padding)?.maximum(0)?;
        }
        Ok(Self { start, padding, positions })
    }

    /// Passes `x` through all blocks. With a cache, each block receives its own layer of the cache, and updates it.
    pub fn run_blocks<B: Tree + Clone>(
        &self,
        blocks: &Layers<B>,
        x: &NamedArray,
        cache: Option<&mut Cache>,
        forward: impl Fn(&B, &NamedArray, Option<&mut KeyValues>) -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        let Some(cache) = cache else {
            return blocks.fold_with(&platform::training_loop()?, x, |x, block| forward(block, x, None));
        };
        let (x, cached) = blocks.scan_with(&LoopOptions::new(), x, &cache.cached, |x, block, cached| {
            let mut cached = cached.clone();
            Ok((forward(block, x, Some(&mut cached))?, cached))
        })?;
        (cache.cached, cache.length) = (cached, (&self.start + self.positions.axis("position")?.size())?);
        Ok(x)
    }

    /// Causal attention from the new tokens to themselves and to `cached`. Their keys and values are appended to it.
    pub fn attend(
        &self,
        attention: Attention,
        qkv: [NamedArray; 3],
        cached: Option<&mut KeyValues>,
    ) -> Result<NamedArray> {
        let ([query, keys, values], mut attention) = (qkv, attention.causal("position"));
        let (keys, values) = (keys.rename("position", "key")?, values.rename("position", "key")?);
        let Some(cached) = cached else { return attention.apply(&query, &keys, &values) };
        let dtype = cached.keys.dtype();
        let append = |old: &NamedArray, new: NamedArray| old.update_slice([("key", &self.start)], &new.cast(dtype)?);
        *cached = KeyValues { keys: append(&cached.keys, keys)?, values: append(&cached.values, values)? };
        if let Some(padding) = &self.padding {
            let key_positions = NamedArray::arange(cached.keys.axis("key")?, DType::I32)?;
            attention = attention.mask(&key_positions.broadcast(padding.axes())?.ge(padding)?);
        }
        attention
            .query_offset(&self.start)
            .apply(&query.cast(dtype)?, &cached.keys, &cached.values)?
            .cast(query.dtype())
    }
}
