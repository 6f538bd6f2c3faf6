//! Comparing fused attention with the unfused form, on this machine's device.

use axtree::nn::Attention;
use axtree::prelude::*;
use axtree::{Chain, cast_floats, vjp};

/// The largest relative error that passes. bf16 has 8 bits of precision, which gives errors of about 0.004.
pub const TOLERANCE: f32 = 0.02;

/// The query, the key and the value.
type QueryKeyValue = [NamedArray; 3];

/// The largest relative error of fused attention in bf16, against the unfused form in f32. It is taken over the output
/// and the three gradients, and over each kind of mask that has a fused kernel.
pub fn largest_error() -> Result<f32> {
    let compare = jit(|| {
        let random_input = |seed, position_axis, heads| {
            random::normal(&Key::new(seed), [("batch", 2), (position_axis, 256), heads, ("d", 64)], DType::F32)
                .cast(DType::BF16)
        };
        let bf16_inputs = [
            random_input(0, "position", ("head", 4))?,
            random_input(1, "key", ("kv_head", 2))?,
            random_input(2, "key", ("kv_head", 2))?,
        ];
        let lengths = NamedArray::arange(("batch", 2), DType::I32).mul(100).add(77)?;
        let mask = random::bernoulli(&Key::new(3), [("position", 256), ("key", 256)], 0.5)?;
        let causal = Attention::new("key", "d").grouped("head", "kv_head").causal("position");

        let mut largest = NamedArray::scalar(0.0f32);
        for fused in [causal.clone().window(64), causal.clone().key_lengths(&lengths), causal.mask(&mask)] {
            // Attention with a bias is never fused, so a bias of zero selects the unfused form.
            let unfused = fused.clone().bias(&NamedArray::scalar(0.0f32));
            let expected = output_and_gradients(&unfused, &cast_floats(&bf16_inputs, DType::F32)?)?;
            for (actual, expected) in output_and_gradients(&fused, &bf16_inputs)?.iter().zip(&expected) {
                let error = actual.cast(DType::F32).sub(expected).norm().div(expected.norm())?;
                largest = error.maximum(&largest)?;
            }
        }
        Ok(largest)
    });
    compare.call()?.item()
}

fn output_and_gradients(attention: &Attention, inputs: &QueryKeyValue) -> Result<Vec<NamedArray>> {
    let (output, pullback) = vjp(inputs, |[query, key, value]| attention.apply(query, key, value))?;
    // Any array of the output's shape can serve as its cotangent, and the query has that shape.
    let [query, ..] = inputs;
    Ok(std::iter::once(output).chain(pullback.call(query)?).collect())
}
