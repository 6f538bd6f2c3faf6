//! Fused attention against the plain form, on this machine's device.

use axtree::nn::Attention;
use axtree::prelude::*;
use axtree::{Chain, cast_floats, vjp};

/// bf16 keeps 8 bits, which gives errors of about 0.004.
pub const MOST_ERROR: f32 = 0.02;

/// The query, the key and the value.
type Operands = [NamedArray; 3];

/// The greatest relative error of bf16 attention and its three gradients, with each kind of mask that has a kernel.
pub fn greatest_error() -> Result<f32> {
    let compare = jit(|| {
        let random = |seed, positions, heads| {
            random::normal(&Key::new(seed), [("batch", 2), (positions, 256), heads, ("d", 64)], DType::F32)
                .cast(DType::BF16)
        };
        let narrow =
            [random(0, "position", ("head", 4))?, random(1, "key", ("kv_head", 2))?, random(2, "key", ("kv_head", 2))?];
        let lengths = NamedArray::arange(("batch", 2), DType::I32).mul(100).add(77)?;
        let mask = random::bernoulli(&Key::new(3), [("position", 256), ("key", 256)], 0.5)?;
        let causal = Attention::new("key", "d").grouped("head", "kv_head").causal("position");

        let mut greatest = NamedArray::scalar(0.0f32);
        for fused in [causal.clone().window(64), causal.clone().key_lengths(&lengths), causal.mask(&mask)] {
            // With a bias, attention is never fused.
            let plain = fused.clone().bias(&NamedArray::scalar(0.0f32));
            let expected = both_passes(&plain, &cast_floats(&narrow, DType::F32)?)?;
            for (found, expected) in both_passes(&fused, &narrow)?.iter().zip(&expected) {
                greatest = found.cast(DType::F32).sub(expected).norm().div(expected.norm()).maximum(&greatest)?;
            }
        }
        Ok(greatest)
    });
    compare.call()?.item()
}

fn both_passes(attention: &Attention, operands: &Operands) -> Result<Vec<NamedArray>> {
    let (out, pullback) = vjp(operands, |[query, key, value]| attention.apply(query, key, value))?;
    // Any array like the output will do as its cotangent.
    Ok([&[out][..], &pullback.call(&operands[0])?].concat())
}
