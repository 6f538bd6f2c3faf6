//! Fused attention on a mesh.

#[path = "../api/cudnn/calls.rs"]
mod cudnn;

use axtree::__private::fused_stablehlo;
use axtree::devices::{Mesh, Sharding, shard};
use axtree::nn::Attention;
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};

use crate::{by, devices};

#[test]
fn a_gpu_calls_cudnn_on_each_devices_share_of_the_batch() -> Result<()> {
    devices();
    let sharding = Sharding::new(&Mesh::new([("data", 2)])?, [("batch", "data")])?;
    let text = fused_stablehlo(&cudnn::lowered("sharded", Some(&sharding))?, "cuda")?;
    assert_eq!(cudnn::calls_in(&text), cudnn::known_calls()["sharded"]);
    Ok(())
}

#[test]
fn sharded_attention_gives_the_results_of_one_device() -> Result<()> {
    let step = jit(|(x, lengths): &(NamedArray, NamedArray)| {
        value_and_grad(x, |x| {
            let (keys, mask) = (x.rename("position", "key")?, (lengths % 7)?.gt(0)?);
            let attention = Attention::new("key", "d").causal("position").key_lengths(lengths).mask(&mask);
            attention.apply(x, &keys.sin()?, &keys)?.sin()?.mean(..)
        })
    });
    devices();
    let x = random::normal(&Key::new(0), [("batch", 4), ("position", 520), ("head", 2), ("d", 8)], DType::F32)?;
    let inputs = (x, NamedArray::from_slice(&[520, 3, 70, 300], [("batch", 4)])?);
    let expected = step.call(&inputs)?;
    // The kernel runs on each share of the batch and the heads. Split positions take the portable form.
    for (mapping, has_kernel) in [(&[("batch", "data"), ("head", "model")][..], true), (&[("position", "data")], false)]
    {
        let sharded = shard(&inputs, &by(mapping))?;
        assert_eq!(fused_stablehlo(&step.lower(&sharded)?, "cpu")?.contains("manual_computation"), has_kernel);
        assert_close(&step.call(&sharded)?, &expected, Tolerance::new(1e-8, 1e-3));
    }
    Ok(())
}
