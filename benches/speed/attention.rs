//! Causal attention and its gradient.

use axtree::nn::Attention;
use axtree::prelude::*;
use divan::Bencher;

use crate::time;

#[divan::bench(sample_count = 7)]
fn causal_gradient(bencher: Bencher) {
    let random = |(seed, positions)| {
        random::normal(&Key::new(seed), [("head", 8), (positions, 4096), ("d", 64)], DType::F32).unwrap()
    };
    let operands = [(0, "position"), (1, "key"), (2, "key")].map(random);
    let step = jit(|operands: &[NamedArray; 3]| {
        let attention = Attention::new("key", "d").causal("position");
        grad(operands, |[query, key, value]| attention.apply(query, key, value)?.square()?.sum(..))
    });
    time(bencher, "causal_gradient", || step.call(&operands));
}
