//! A small transformer trains on eight devices as it does on one.

use std::sync::LazyLock;

use axtree::cast_floats;
use axtree::devices::{Mesh, Sharding, bytes_per_device, shard};
use axtree::optim::{Adam, Optimizer, global_norm};
use axtree::prelude::*;

use crate::devices;
use crate::models::{Gpt2, Gpt2Config, LanguageModel};

const CONFIG: Gpt2Config = Gpt2Config {
    vocab_size: 32,
    n_positions: 8,
    n_embd: 32,
    n_inner: None,
    n_head: 8,
    n_layer: 2,
    layer_norm_epsilon: 1e-5,
};

/// The losses, and the trained state.
fn train(sharding: Option<&Sharding>) -> Result<(Vec<f32>, (Gpt2, Optimizer))> {
    let model = jit(|key: &Key| Gpt2::init(&CONFIG, key)).call(&Key::new(0))?;
    let ids = random::randint(&Key::new(1), [("batch", 8), ("position", 9)], 0..32)?;
    let (mut model, ids) = sharding.iter().try_fold((model, ids), |state, sharding| shard(&state, sharding))?;
    let mut optimizer = Adam::new(1e-2).clip_norm(1.0).init(&model)?;
    let at_first = bytes_per_device(&optimizer)?;
    let step = jit(|model: &mut Gpt2, optimizer: &mut Optimizer, ids: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
        optimizer.update(model, &grads).map(|()| loss)
    });
    let losses = (0..8).map(|_| step.call(&mut model, &mut optimizer, &ids)?.item()).collect::<Result<_>>()?;
    // The moments start as spread as they end. Only the step count has come to the devices since.
    assert!(bytes_per_device(&optimizer)?.iter().all(|(device, bytes)| *bytes == at_first[device] + 4));
    Ok((losses, (model, optimizer)))
}

/// Trains on eight devices, each of which must hold an eighth of the leaves that have a `split` axis.
fn check(mapping: &[&str], split: &[&str]) -> Result<()> {
    static ON_ONE: LazyLock<Vec<f32>> = LazyLock::new(|| train(None).unwrap().0);
    let devices = devices();
    let sharding = Sharding::new(&Mesh::new([("all", 8)])?, mapping.iter().map(|&axis| (axis, "all")))?;
    let (losses, state) = train(Some(&sharding))?;
    assert!(losses[7] < 0.7 * losses[0], "{losses:?}");
    assert!(losses.iter().zip(&*ON_ONE).all(|(a, b)| (a - b).abs() < 1e-4), "{losses:?} against {:?}", *ON_ONE);

    let share = |leaf: &NamedArray| 4 * leaf.size() / if split.iter().any(|axis| leaf.has_axis(axis)) { 8 } else { 1 };
    let expected: usize = tree_leaves(&state)?.into_iter().filter(|leaf| !leaf.devices().is_empty()).map(share).sum();
    assert_eq!(bytes_per_device(&state)?, devices.into_iter().map(|device| (device, expected)).collect());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn data_parallel_training_gives_the_one_device_losses() -> Result<()> {
    check(&["batch"], &[])
}

#[test]
fn fully_sharded_training_gives_the_one_device_losses() -> Result<()> {
    check(&["batch", "embed"], &["embed"])
}

#[test]
#[ignore = "slow"]
fn tensor_parallel_training_gives_the_one_device_losses() -> Result<()> {
    check(&["head", "mlp", "vocab"], &["head", "mlp", "vocab"])
}

#[test]
#[ignore = "slow"]
fn the_gradient_in_bf16_is_near_the_one_in_f32() -> Result<()> {
    devices();
    let model = jit(|key: &Key| Gpt2::init(&CONFIG, key)).call(&Key::new(0))?;
    let ids = random::randint(&Key::new(1), [("batch", 2), ("position", 9)], 0..32)?;
    let relative_error = jit(|model: &Gpt2| {
        let [wide, narrow] = [DType::F32, DType::BF16]
            .map(|dtype| grad(model, |model| cast_floats(model, dtype)?.loss(&ids)?.cast(DType::F32)));
        let wide = wide?;
        let difference = tree_zip_map([&wide, &narrow?], |[wide, narrow]| wide - narrow)?;
        global_norm(&difference)? / global_norm(&wide)
    });
    let error = relative_error.call(&model)?.item::<f32>()?;
    assert!(error > 0.0 && error < 0.05, "{error}");
    Ok(())
}
