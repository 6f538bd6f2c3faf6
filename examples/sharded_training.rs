//! Trains one small GPT-2 on one device, and then on eight in four ways. Only the mapping from axis
//! names to the mesh changes.
//!
//!     cargo run --release --example sharded_training

mod models;

use axtree::devices::{Config, Device, Mesh, Sharding, bytes_per_device, shard};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use models::{Gpt2, Gpt2Config, LanguageModel};

const CONFIG: Gpt2Config = Gpt2Config {
    vocab_size: 64,
    n_positions: 32,
    n_embd: 64,
    n_inner: None,
    n_head: 8,
    n_layer: 2,
    layer_norm_epsilon: 1e-5,
};

/// The last loss, and the bytes of weights and optimizer state on one device.
fn train(sharding: &Sharding) -> Result<(f32, usize)> {
    // Sharded inside `jit`, the model never exists whole on any device.
    let mut model = jit(|key: &Key| shard(&Gpt2::init(&CONFIG, key)?, sharding)).call(&Key::new(0))?;
    let mut optimizer = Adam::new(3e-3).init(&model)?;
    let step = jit(|model: &mut Gpt2, optimizer: &mut Optimizer, ids: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
        optimizer.update(model, &grads)?;
        Ok(loss)
    });
    let mut loss = NamedArray::scalar(f32::NAN);
    for first in 0..30 {
        // Each row counts upwards from a number of its own.
        let ids: Vec<i32> = (0..16).flat_map(|row| (0..17).map(move |at| (first + 5 * row + at) % 64)).collect();
        let ids = NamedArray::from_slice(&ids, [("batch", 16), ("position", 17)])?;
        loss = step.call(&mut model, &mut optimizer, &shard(&ids, sharding)?)?;
    }
    Ok((loss.item()?, bytes_per_device(&(model, optimizer))?.into_values().max().unwrap_or(0)))
}

fn main() -> Result<()> {
    // On a machine with GPUs or TPUs this changes nothing, and eight of those are used.
    Config::new().cpu_devices(8).apply()?;
    println!("devices: {:?}", Device::all()?);
    let (line, square) = (Mesh::new([("data", 8)])?, Mesh::new([("data", 2), ("model", 4)])?);
    let by_model = [("head", "model"), ("mlp", "model"), ("vocab", "model")];
    let ways = [
        ("one device", Sharding::new(&Mesh::new(())?, [])?),
        ("data parallel", Sharding::new(&line, [("batch", "data")])?),
        ("fully sharded", Sharding::new(&line, [("batch", "data"), ("embed", "data")])?),
        ("tensor parallel", Sharding::new(&Mesh::new([("model", 8)])?, by_model)?),
        ("both, 2 by 4", Sharding::new(&square, [("batch", "data"), ("embed", "data")].into_iter().chain(by_model))?),
    ];
    for (name, sharding) in ways {
        let (loss, bytes) = train(&sharding)?;
        println!("{name:16} loss {loss:.4}, {:4} KiB on each device", bytes / 1024);
    }
    Ok(())
}
