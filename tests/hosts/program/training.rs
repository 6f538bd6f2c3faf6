//! A small language model, trained with Adam. Each step prints its loss.

use std::ops::Range;

use axtree::checkpoint::SaveOptions;
use axtree::devices::{Device, Mesh, Sharding, shard, shard_parts};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;

use crate::on_line;

const VOCAB: usize = 32;
const BATCH: usize = 16;
const STEPS: usize = 8;

#[derive(Clone, Tree)]
struct Block {
    up: NamedArray,
    down: NamedArray,
}

#[derive(Clone, Tree)]
struct Lm {
    table: NamedArray,
    blocks: Stacked<Block>,
}

#[derive(Clone, Tree)]
struct Run {
    model: Lm,
    optimizer: Optimizer,
}

impl Lm {
    /// The weights come from a formula, since compiling random initialization takes longer than all the rest.
    fn new() -> Result<Self> {
        let [layer, vocab, embed, mlp] = [("layer", 2), ("vocab", VOCAB), ("embed", 16), ("mlp", 24)].map(Axis::from);
        let weight = |axes: &[Axis], seed: f32| {
            let values =
                (0..axes.iter().map(Axis::size).product()).map(|at: usize| (seed * (at * at) as f32).sin() * 0.3);
            NamedArray::from_slice(&values.collect::<Vec<_>>(), axes)
        };
        let blocks = Block { up: weight(&[layer, embed, mlp], 2.0)?, down: weight(&[layer, mlp, embed], 3.0)? };
        Ok(Self { table: weight(&[vocab, embed], 1.0)?, blocks: Stacked::new(layer, blocks)? })
    }

    fn loss(&self, ids: &NamedArray, next: &NamedArray) -> Result<NamedArray> {
        let hidden = self.blocks.fold(&self.table.take("vocab", ids)?, |x, block| {
            x + x.dot(&block.up, "embed")?.tanh()?.dot(&block.down, "mlp")?
        })?;
        hidden.dot(&self.table, "embed")?.log_softmax("vocab")?.take("vocab", next)?.mean(..)? * -1.0
    }
}

fn sharding(way: &str) -> Result<Sharding> {
    match way {
        "fully-sharded" => on_line(&[("batch", "data"), ("embed", "data")]),
        "tensor-parallel" => on_line(&[("mlp", "data"), ("vocab", "data")]),
        "both" => {
            let mesh = Mesh::new([("data", Device::of_all_hosts()?.len() / 2), ("model", 2)])?;
            Sharding::new(&mesh, [("batch", "data"), ("embed", "data"), ("mlp", "model"), ("vocab", "model")])
        }
        _ => panic!("no way `{way}`"),
    }
}

fn fresh(sharding: &Sharding) -> Result<Run> {
    let model = shard(&Lm::new()?, sharding)?;
    Ok(Run { optimizer: Adam::new(0.02).init(&model)?, model })
}

fn train(run: &mut Run, sharding: &Sharding, steps: Range<usize>) -> Result<()> {
    let step = jit(|run: &mut Run, batch: &(NamedArray, NamedArray)| {
        let (loss, gradient) = value_and_grad(&run.model, |model| model.loss(&batch.0, &batch.1))?;
        run.optimizer.update(&mut run.model, &gradient)?;
        Ok(loss)
    });
    let (part, parts) = sharding.host_part("batch")?;
    for number in steps {
        // Each row counts up from a different number. This host creates only its own rows.
        let rows = |shift: usize| {
            let id = |at: usize| ((number + 5 * (at / 4) + at % 4 + shift) % VOCAB) as i32;
            let ids: Vec<i32> = (part * 4 * BATCH / parts..(part + 1) * 4 * BATCH / parts).map(id).collect();
            NamedArray::from_slice(&ids, [("batch", BATCH / parts), ("position", 4)])
        };
        let loss = step.call(run, &shard_parts(&(rows(0)?, rows(1)?), sharding)?)?;
        println!("loss {}", loss.item::<f32>()?);
    }
    Ok(())
}

pub fn from_the_start(way: &str, save: Option<&str>) -> Result<()> {
    let sharding = sharding(way)?;
    let mut run = fresh(&sharding)?;
    train(&mut run, &sharding, 0..STEPS)?;
    save.map_or(Ok(()), |path| checkpoint::save_with(&run, path, &SaveOptions::new().shard_bytes(8 << 10)))
}

pub fn resume(way: &str, path: &str) -> Result<()> {
    let sharding = sharding(way)?;
    let mut run = checkpoint::load(&fresh(&sharding)?, path)?;
    println!("{} {}", run.model.table.axis("vocab")?, run.model.blocks.stacked().up.axis("mlp")?);
    train(&mut run, &sharding, STEPS..2 * STEPS)
}
