//! What the compilers report: the memory of the forms that exist to save it, and the collectives.

use axtree::devices::{Mesh, Sharding, Target, shard};
use axtree::nn::{self, Attention};
use axtree::prelude::*;
use axtree::{Cost, Lowered, vjp};

use crate::Targets;

const MIB: u64 = 1 << 20;

/// Causal attention and its gradient in bf16, with 32 heads of 128 on 8.
fn attention(length: usize) -> Result<Lowered> {
    let query = NamedArray::placeholder([("position", length), ("head", 32), ("d", 128)], DType::BF16)?;
    let key = NamedArray::placeholder([("key", length), ("kv_head", 8), ("d", 128)], DType::BF16)?;
    let both_passes = jit(|operands: &[NamedArray; 3]| {
        let attention = Attention::new("key", "d").grouped("head", "kv_head").causal("position");
        let (out, pullback) = vjp(operands, |[query, key, value]| attention.apply(query, key, value))?;
        Ok((out, pullback.call(&operands[0])?))
    });
    both_passes.lower(&[query, key.clone(), key])
}

pub fn portable_attention_takes_memory_in_proportion_to_the_length(targets: &Targets) -> Result<()> {
    let name = targets.unsharded;
    let target = Target::new(name)?;
    let [short, long] = [attention(8192)?.cost_for(&target)?, attention(32768)?.cost_for(&target)?];
    println!("{name}: attention at 8192:\n{short}\nand at 32768:\n{long}");
    // The query, the key and the value have 48 heads in all, and the results 80.
    assert_eq!((long.argument_bytes / MIB, long.result_bytes / MIB), (48 * 8, 80 * 8), "{name}");
    // The scores of one head alone would take 4 GiB in f32, and 16 times what they take at 8192.
    assert!(long.temporary_bytes < 2048 * MIB, "{name}: {long}");
    assert!(long.memory() < 5 * short.memory(), "{name}: {short}\n{long}");
    Ok(())
}

/// The loss of Llama 3.2 1B's output layer on 8192 tokens, and its gradient.
fn loss(block: usize) -> Result<Lowered> {
    let hidden = NamedArray::placeholder([("position", 8192), ("embed", 2048)], DType::BF16)?;
    let table = NamedArray::placeholder([("vocab", 128_256), ("embed", 2048)], DType::BF16)?;
    let both_passes = jit(|floats: &[NamedArray; 2], targets: &NamedArray| {
        value_and_grad(floats, |[hidden, table]| {
            nn::blocked_cross_entropy(hidden, table, ("vocab", block), targets)?.mean(..)
        })
    });
    both_passes.lower(&[hidden, table], &NamedArray::placeholder([("position", 8192)], DType::I32)?)
}

pub fn the_blocked_loss_never_holds_all_logits(targets: &Targets) -> Result<()> {
    let all_logits_in_bf16 = 8192 * 128_256 * 2;
    let name = targets.unsharded;
    let target = Target::new(name)?;
    let [blocked, whole] = [loss(4096)?.cost_for(&target)?, loss(128_256)?.cost_for(&target)?];
    println!("{name}: the loss in blocks:\n{blocked}\nand whole:\n{whole}");
    assert!(blocked.temporary_bytes < all_logits_in_bf16 / 2, "{name}: {blocked}");
    assert!(whole.temporary_bytes >= all_logits_in_bf16, "{name}: {whole}");
    Ok(())
}

type ShardedFn = fn(&NamedArray, &Sharding) -> Result<NamedArray>;

/// Lowers `f` for an f32 argument with these axes. Its `batch`, or else its `embed`, is sharded over `mesh`.
fn lower_sharded(mesh: &Mesh, axes: &[(&str, usize)], f: ShardedFn) -> Result<Lowered> {
    let sharding = Sharding::new(mesh, [("batch", "data"), ("embed", "data")])?;
    jit(|x: &NamedArray| f(x, &sharding)).lower(&shard(&NamedArray::placeholder(axes, DType::F32)?, &sharding)?)
}

fn collectives(cost: &Cost) -> Vec<(&str, u64, u64)> {
    cost.collectives.iter().map(|collective| (collective.kind, collective.count, collective.bytes)).collect()
}

/// A collective in nested loops counts once for each step, and its bytes are those that each device ends with.
fn check_all_reduce_and_all_gather(mesh: &Mesh, cost_of: impl Fn(Lowered) -> Result<Cost>) -> Result<()> {
    let axes = [("batch", 32), ("mlp", 128)];
    let centre_often = |x: &NamedArray, _: &Sharding| {
        let steps = NamedArray::zeros([("outer", 7), ("inner", 11)], DType::F32)?;
        fold("outer", x, &steps, |x, steps| fold("inner", &x.tanh()?, steps, |x, _| (x - x.sum("batch"))?.tanh()))
    };
    let cost = cost_of(lower_sharded(mesh, &axes, centre_often)?)?;
    assert_eq!(collectives(&cost), [("all-reduce", 77, 77 * 128 * 4)]);
    assert_eq!(cost.argument_bytes, 8 * 128 * 4);

    let gather = |x: &NamedArray, sharding: &Sharding| shard(&x.tanh()?, &Sharding::new(&sharding.mesh(), [])?);
    assert_eq!(collectives(&cost_of(lower_sharded(mesh, &axes, gather)?)?), [("all-gather", 1, 32 * 128 * 4)]);
    Ok(())
}

/// It needs AXTREE_CPU_DEVICES=4.
#[test]
fn collectives_are_counted_on_the_cpu() -> Result<()> {
    check_all_reduce_and_all_gather(&Mesh::new([("data", 4)])?, |lowered| lowered.cost())
}

pub fn collectives_are_counted(targets: &Targets) -> Result<()> {
    let target = Target::new(targets.four_devices)?;
    let mesh = target.mesh([("data", 4)])?;
    check_all_reduce_and_all_gather(&mesh, |lowered| lowered.cost_for(&target))?;

    let scatter = |x: &NamedArray, sharding: &Sharding| shard(&x.sum("batch")?, sharding);
    let cost = lower_sharded(&mesh, &[("batch", 8), ("embed", 1024), ("mlp", 1024)], scatter)?.cost_for(&target)?;
    assert_eq!(collectives(&cost), [("reduce-scatter", 1, 256 * 1024 * 4)]);
    Ok(())
}
