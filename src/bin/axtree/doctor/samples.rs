//! The programs that `--compile-for` compiles. They are traced from shapes alone, so they need no device.

use axtree::Lowered;
use axtree::devices::{Sharding, Target, shard};
use axtree::nn::{self, Attention, Embedding, LayerNorm, Linear};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;

/// A small language model with tied embeddings.
#[derive(Clone, Tree)]
struct SampleModel {
    tokens: Embedding,
    blocks: Stacked<SampleBlock>,
}

/// The parameters of one layer: an MLP. The layer's attention has no parameters.
#[derive(Clone, Tree)]
struct SampleBlock {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl SampleModel {
    fn init(embed: usize, key: &Key) -> Result<Self> {
        let (embed, mlp) = (("embed", embed), ("mlp", 2 * embed));
        let init_block = |key: &Key| {
            let [up_key, down_key] = key.split()?;
            let (up, down) = (Linear::init([embed], [mlp], &up_key)?, Linear::init([mlp], [embed], &down_key)?);
            Ok(SampleBlock { norm: LayerNorm::init(embed, 1e-5)?, up, down })
        };
        let [tokens_key, blocks_key] = key.split()?;
        Ok(Self {
            tokens: Embedding::init(("vocab", 1000), embed, &tokens_key)?,
            blocks: Stacked::init(("layer", 2), &blocks_key, init_block)?,
        })
    }

    fn loss(&self, ids: &NamedArray) -> Result<NamedArray> {
        let layer = |x: &NamedArray, block: &SampleBlock| {
            let keys = x.rename("position", "key")?;
            let x = (x + Attention::new("key", "embed").apply(x, &keys, &keys))?;
            let activations = nn::gelu(&block.up.forward(&block.norm.forward(&x)?)?)?;
            &x + block.down.forward(&activations)
        };
        let hidden = fold("layer", &self.tokens.forward(ids)?, self.blocks.stacked(), layer)?;
        nn::cross_entropy(&self.tokens.unembed(&hidden)?, "vocab", ids)?.mean(..)
    }
}

/// Traces and lowers each sample program, and returns it with its name. With several devices, one program is sharded.
pub fn lower_all(target: &Target) -> Result<Vec<(&'static str, Lowered)>> {
    let (key, devices) = (Key::new(0), target.device_count());
    let model = eval_shape(|| SampleModel::init(128usize.next_multiple_of(devices), &key))?;
    let ids = NamedArray::placeholder([("batch", 2 * devices), ("position", 32)], DType::I32)?;
    let adam = Adam::new(1e-3).clip_norm(1.0);

    let resize = jit(|model: &SampleModel, key: &Key| resize_axis(model, "vocab", 1024, Fill::truncated_normal(key)));
    let normalize = jit(|model: &SampleModel| stacked_map(model, |x| x / x.norm()?));
    let train_step = jit(|model: &mut SampleModel, optimizer: &mut Optimizer, ids: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
        optimizer.update(model, &grads).map(|()| loss)
    });
    let mut programs = vec![
        ("resize_axis in bf16", resize.lower(&axtree::cast_floats(&model, DType::BF16)?, &key)?),
        ("stacked map", normalize.lower(&model)?),
        ("training step", train_step.lower(&model, &adam.init(&model)?, &ids)?),
    ];
    if devices > 1 {
        let sharding = Sharding::new(&target.mesh([("data", devices)])?, [("batch", "data"), ("embed", "data")])?;
        let (model, ids) = shard(&(model, ids), &sharding)?;
        programs.push(("sharded training step", train_step.lower(&model, &adam.init(&model)?, &ids)?));
    }
    Ok(programs)
}
