//! Trains a small GPT-2 on one device, and then on eight devices with four parallelism strategies. Only the mapping
//! from array axes to mesh axes changes.
//!
//! ```sh
//! cargo run --release --example sharded_training
//! ```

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

/// Returns the final loss, and the bytes of weights and optimizer state on the fullest device.
fn train(sharding: &Sharding) -> Result<(f32, usize)> {
    // Sharding inside `jit` means that no device ever has to hold the whole model.
    let mut model = jit(|key: &Key| shard(&Gpt2::init(&CONFIG, key)?, sharding)).call(&Key::new(0))?;
    let mut optimizer = Adam::new(3e-3).init(&model)?;
    let step = jit(|model: &mut Gpt2, optimizer: &mut Optimizer, ids: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
        optimizer.update(model, &grads)?;
        Ok(loss)
    });
    let mut loss = NamedArray::scalar(f32::NAN);
    for offset in 0..30 {
        // Each row counts upwards from a different number.
        let row_ids = |row| (0..17).map(move |position| (offset + 5 * row + position) % 64);
        let ids: Vec<i32> = (0..16).flat_map(row_ids).collect();
        let ids = NamedArray::from_slice(&ids, [("batch", 16), ("position", 17)])?;
        loss = step.call(&mut model, &mut optimizer, &shard(&ids, sharding)?)?;
    }
    Ok((loss.item()?, bytes_per_device(&(model, optimizer))?.into_values().max().unwrap_or(0)))
}

fn main() -> Result<()> {
    // Simulate eight devices on the CPU. With GPUs or TPUs this has no effect, and eight of those are used.
    Config::new().cpu_devices(8).apply()?;
    println!("devices: {:?}", Device::all()?);
    let (data_mesh, data_model_mesh) = (Mesh::new([("data", 8)])?, Mesh::new([("data", 2), ("model", 4)])?);
    let tensor_parallel = [("head", "model"), ("mlp", "model"), ("vocab", "model")];
    let fully_sharded = [("batch", "data"), ("embed", "data")];
    let strategies = [
        ("one device", Sharding::new(&Mesh::new(())?, [])?),
        ("data parallel", Sharding::new(&data_mesh, [("batch", "data")])?),
        ("fully sharded", Sharding::new(&data_mesh, fully_sharded)?),
        ("tensor parallel", Sharding::new(&Mesh::new([("model", 8)])?, tensor_parallel)?),
        ("both, 2 by 4", Sharding::new(&data_model_mesh, fully_sharded.into_iter().chain(tensor_parallel))?),
    ];
    for (name, sharding) in strategies {
        let (loss, bytes) = train(&sharding)?;
        println!("{name:16} loss {loss:.4}, {:4} KiB on each device", bytes / 1024);
    }
    Ok(())
}
