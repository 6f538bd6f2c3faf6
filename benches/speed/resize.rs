//! Benchmarks on large leaves, with GPT-2's sizes.

use axtree::prelude::*;
use divan::Bencher;

use crate::time;

fn uniform(seed: usize, axes: &[(&str, usize)]) -> NamedArray {
    random::uniform(&Key::new(seed as u64), axes, DType::F32, 0.0..1.0).unwrap()
}

#[divan::bench(sample_count = 20)]
fn resize_vocab(bencher: Bencher) {
    let table = uniform(0, &[("vocab", 50_257), ("embed", 768)]);
    time(bencher, "resize_vocab", || resize_axis(&table, "vocab", 50_304, Fill::truncated_normal(&Key::new(1))));
}

#[divan::bench(sample_count = 20)]
fn stacked_normalize(bencher: Bencher) {
    let (layer, mut leaves) = (("layer", 12), Vec::new());
    for (inputs, outputs) in [(768, 2304), (768, 768), (768, 3072), (3072, 768)] {
        leaves.push(uniform(leaves.len(), &[layer, ("in", inputs), ("out", outputs)]));
        leaves.push(uniform(leaves.len(), &[layer, ("out", outputs)]));
    }
    for _ in 0..4 {
        leaves.push(uniform(leaves.len(), &[layer, ("embed", 768)]));
    }
    let blocks = Stacked::new(layer, leaves).unwrap();
    time(bencher, "stacked_normalize", || stacked_map(&blocks, |x| x / x.norm()));
}

/// Resizes and prints a small array. The peer script times this in a fresh process, including start-up.
pub fn first() -> Result<()> {
    let table = random::normal(&Key::new(0), [("vocab", 8), ("embed", 4)], DType::F32)?;
    let grown = resize_axis(&table, "vocab", 10, Fill::truncated_normal(&Key::new(1)))?;
    grown.to_vec::<f32>()?.iter().for_each(|value| println!("{value}"));
    Ok(())
}
