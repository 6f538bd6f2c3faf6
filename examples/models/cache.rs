//! The keys and values that attention looks back on.

use axtree::nn::{self, Attention};
use axtree::prelude::*;

/// Keys and values along `key`, for one layer or with a `layer` axis for all.
#[derive(Clone, Tree)]
pub struct Past {
    keys: NamedArray,
    values: NamedArray,
}

/// Room for a fixed number of positions, so that every decoding step has the same shapes.
#[derive(Clone, Tree)]
pub struct Cache {
    past: Past,
    filled: NamedArray,
}

impl Cache {
    pub fn new(layer: Axis, heads: Axis, head_dim: Axis, capacity: usize) -> Result<Self> {
        let zeros = || NamedArray::zeros([layer, heads, Axis::new("key", capacity), head_dim], DType::F32);
        Ok(Self { past: Past { keys: zeros()?, values: zeros()? }, filled: NamedArray::scalar(0) })
    }
}

/// Where new tokens stand in their text.
pub struct Span {
    start: NamedArray,
    pub positions: NamedArray,
}

impl Span {
    pub fn of(inputs: &NamedArray, cache: Option<&Cache>) -> Result<Self> {
        let start = cache.map_or(NamedArray::scalar(0), |cache| cache.filled.clone());
        Ok(Self { positions: (NamedArray::arange(inputs.axis("position")?, DType::I32) + &start)?, start })
    }

    /// Passes `x` through the blocks in one loop. Each gets its own layer of the cache, and gives it back.
    pub fn through<B: Tree + Clone>(
        &self,
        blocks: &Stacked<B>,
        x: &NamedArray,
        cache: Option<&mut Cache>,
        forward: impl FnOnce(&B, &NamedArray, &mut Option<Past>) -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        let (x, past) = blocks.scan(x, &cache.as_ref().map(|cache| cache.past.clone()), |x, block, past| {
            let mut past = past.clone();
            Ok((forward(block, x, &mut past)?, past))
        })?;
        if let Some((cache, past)) = cache.zip(past) {
            *cache = Cache { past, filled: (&self.start + self.positions.size())? };
        }
        Ok(x)
    }

    /// Causal attention of the new tokens to themselves and to `past`, to which they are added.
    pub fn attend(&self, attention: Attention, qkv: [NamedArray; 3], past: &mut Option<Past>) -> Result<NamedArray> {
        let [query, keys, values] = qkv;
        let mut seen = Past { keys: keys.rename("position", "key")?, values: values.rename("position", "key")? };
        if let Some(past) = past {
            let add = |old: &NamedArray, new| old.update_slice([("key", &self.start)], new);
            seen = Past { keys: add(&past.keys, &seen.keys)?, values: add(&past.values, &seen.values)? };
            *past = seen.clone();
        }
        let mask = nn::causal_mask(&self.positions, seen.keys.axis("key")?)?;
        attention.mask(&mask).apply(&query, &seen.keys, &seen.values)
    }
}
