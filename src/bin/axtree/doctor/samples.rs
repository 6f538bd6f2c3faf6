//! The programs that `--compile-for` compiles. They are traced from shapes, so they need no device.

use axtree::Lowered;
use axtree::devices::{Sharding, Target, shard};
use axtree::nn::{self, Attention, Embedding, LayerNorm, Linear};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Model {
    tokens: Embedding,
    blocks: Stacked<Block>,
}

#[derive(Clone, Tree)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Model {
    fn init(embed: usize, key: &Key) -> Result<Self> {
        let (embed, mlp) = (("embed", embed), ("mlp", 2 * embed));
        let block = |key: &Key| {
            let [a, b] = key.split()?;
            let (up, down) = (Linear::init([embed], [mlp], &a)?, Linear::init([mlp], [embed], &b)?);
            Ok(Block { norm: LayerNorm::init(embed, 1e-5)?, up, down })
        };
        let [a, b] = key.split()?;
        Ok(Self {
            tokens: Embedding::init(("vocab", 1000), embed, &a)?,
            blocks: Stacked::init(("layer", 2), &b, block)?,
        })
    }

    fn loss(&self, ids: &NamedArray) -> Result<NamedArray> {
        let layer = |x: &NamedArray, block: &Block| {
            let keys = x.rename("position", "key")?;
            let x = (x + Attention::new("key", "embed").apply(x, &keys, &keys))?;
            &x + block.down.forward(&nn::gelu(&block.up.forward(&block.norm.forward(&x)?)?)?)
        };
        let hidden = fold("layer", &self.tokens.forward(ids)?, self.blocks.stacked(), layer)?;
        nn::cross_entropy(&self.tokens.unembed(&hidden)?, "vocab", ids)?.mean(..)
    }
}

pub fn lowered(target: &Target) -> Result<Vec<(&'static str, Lowered)>> {
    let (key, devices) = (Key::new(0), target.device_count());
    let model = eval_shape(|| Model::init(128usize.next_multiple_of(devices), &key))?;
    let ids = NamedArray::placeholder([("batch", 2 * devices), ("position", 32)], DType::I32)?;
    let adam = Adam::new(1e-3).clip_norm(1.0);

    let resize = jit(|model: &Model, key: &Key| resize_axis(model, "vocab", 1024, Fill::truncated_normal(key)));
    let normalize = jit(|model: &Model| stacked_map(model, |x| x / x.norm()?));
    let step = jit(|model: &mut Model, optimizer: &mut Optimizer, ids: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
        optimizer.update(model, &grads).map(|()| loss)
    });
    let mut programs = vec![
        ("resize_axis in bf16", resize.lower(&axtree::cast_floats(&model, DType::BF16)?, &key)?),
        ("stacked map", normalize.lower(&model)?),
        ("training step", step.lower(&model, &adam.init(&model)?, &ids)?),
    ];
    if devices > 1 {
        let sharding = Sharding::new(&target.mesh([("data", devices)])?, [("batch", "data"), ("embed", "data")])?;
        let (model, ids) = shard(&(model, ids), &sharding)?;
        programs.push(("sharded training step", step.lower(&model, &adam.init(&model)?, &ids)?));
    }
    Ok(programs)
}
