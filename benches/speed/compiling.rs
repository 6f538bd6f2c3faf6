//! The time to trace and compile a large program, with the disk cache off. Each measurement is a separate process,
//! `--compile WORK COUNT`, which prints the time of the first call.

use std::time::Instant;

use axtree::nn;
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;

use crate::record;

/// A transformer block with one head and no mask.
#[derive(Clone, Tree)]
struct Block {
    scales: [NamedArray; 2],
    /// For the query, the key, the value, the attention's output, and both layers of the MLP.
    weights: [NamedArray; 6],
}

/// Small deterministic values. The peer computes the same ones.
fn numbers(axes: &[(&str, usize)], seed: usize) -> Result<NamedArray> {
    let count: usize = axes.iter().map(|axis| axis.1).product();
    let values: Vec<f32> = (seed..seed + count).map(|index| (index * 389 % 101) as f32 / 1000.0 - 0.05).collect();
    NamedArray::from_slice(&values, axes)
}

impl Block {
    fn new(seed: usize) -> Result<Self> {
        let scale = || numbers(&[("embed", 64)], seed)? + 1.0;
        let weight = |index: usize| numbers(&[("embed", 64), ("inner", 64)], seed + index);
        let weights = [weight(0)?, weight(1)?, weight(2)?, weight(3)?, weight(4)?, weight(5)?];
        Ok(Self { scales: [scale()?, scale()?], weights })
    }

    fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        let norm = |x: &NamedArray, scale| (x * ((x * x)?.mean("embed")? + 1e-5)?.rsqrt()?)? * scale;
        let [query, key, value, out, up, down] = &self.weights;
        let h = norm(x, &self.scales[0])?;
        let keys = h.rename("position", "key")?;
        let scores = h.dot(query, "embed")?.dot(&keys.dot(key, "embed")?, "inner")?;
        let x = (x + scores.softmax("key")?.dot(&keys.dot(value, "embed")?, "key")?.dot(out, "inner")?)?;
        &x + nn::gelu_tanh(&norm(&x, &self.scales[1])?.dot(up, "embed")?)?.dot(down, "inner")?
    }
}

fn adam_step(layers: usize) -> Result<f64> {
    let mut model = (0..layers).map(Block::new).collect::<Result<Vec<_>>>()?;
    let (mut optimizer, x) = (Adam::new(1e-3).init(&model)?, numbers(&[("position", 32), ("embed", 64)], 0)?);
    let step = jit(|model: &mut Vec<Block>, optimizer: &mut Optimizer, x: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| {
            let y = model.iter().try_fold(x.clone(), |x, block| block.forward(&x))?;
            (&y * &y)?.mean(..)
        })?;
        optimizer.update(model, &grads)?;
        Ok(loss)
    });
    block_until_ready(&optimizer)?;
    let start = Instant::now();
    let loss = step.call(&mut model, &mut optimizer, &x)?;
    block_until_ready(&loss)?;
    let time = start.elapsed().as_secs_f64();
    record("compiled", &loss);
    Ok(time)
}

fn map(leaves: usize) -> Result<f64> {
    let tree = (0..leaves).map(|seed| numbers(&[("in", 8), ("out", 8)], seed)).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let doubled = jit(|tree: &Vec<NamedArray>| tree_map(tree, |x| x * 2.0)).call(&tree)?;
    block_until_ready(&doubled)?;
    let time = start.elapsed().as_secs_f64();
    record("compiled", &doubled);
    Ok(time)
}

pub fn run(work: &str, count: usize) -> Result<()> {
    println!("{}", if work == "map" { map(count)? } else { adam_step(count)? });
    Ok(())
}
