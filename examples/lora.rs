//! Adds LoRA adapters to every projection in a stack of blocks, and trains only the adapters.
//!
//! `cargo run --release --example lora`

use axtree::nn::{self, Linear};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use axtree::stacked_map_nodes;

/// A linear layer with an optional adapter, which is a down projection followed by an up projection.
#[derive(Clone, Tree)]
struct Projection {
    base: Linear,
    lora: Option<[Linear; 2]>,
}

impl Projection {
    fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        match &self.lora {
            Some([down, up]) => self.base.forward(x)? + up.forward(&down.forward(x)?),
            None => self.base.forward(x),
        }
    }

    /// Returns this layer with a new adapter. Its up projection starts at zero, so the output does not change yet.
    fn adapted(&self, rank: usize, key: &Key) -> Result<Self> {
        let down = Linear::init(self.base.inputs(), [("rank", rank)], key)?.without_bias();
        let up = Linear::init([("rank", rank)], self.base.outputs(), key)?.without_bias();
        Ok(Self { base: self.base.clone(), lora: Some([down, tree_map(&up, NamedArray::zeros_like)?]) })
    }
}

type Model = Stacked<[Projection; 2]>;

const EMBED: (&str, usize) = ("embed", 32);
const MLP: (&str, usize) = ("mlp", 128);

fn init(key: &Key) -> Result<Model> {
    let plain = |from, to, key| Ok(Projection { base: Linear::init([from], [to], &key)?, lora: None });
    Stacked::init(("layer", 4), key, |key| {
        let [up_key, down_key] = key.split()?;
        Ok([plain(EMBED, MLP, up_key)?, plain(MLP, EMBED, down_key)?])
    })
}

fn forward(model: &Model, x: &NamedArray) -> Result<NamedArray> {
    model.fold(x, |x, [up, down]| x + down.forward(&nn::gelu(&up.forward(x)?)?))
}

fn main() -> Result<()> {
    let [weight_key, adapter_key, data_key] = Key::new(0).split()?;
    let base = init(&weight_key)?;
    // The task: the base model's output, plus the input's first feature added to every output feature.
    let x = random::normal(&data_key, [("batch", 256), EMBED], DType::F32)?;
    let target = (forward(&base, &x) + x.take("embed", 0)?)?;

    // The function receives the node of a single layer, with a different key for each layer.
    let model = stacked_map_nodes::<Projection, _>(&base, &adapter_key, |_, node, key| node.adapted(4, key))?;
    let (mut trained, frozen) = partition(&model, |path, _| path.contains("lora"))?;
    println!("training only these:\n{}", trained.display());

    let step = jit(|trained: &mut Part<Model>, optimizer: &mut Optimizer, frozen: &Part<Model>| {
        let mean_squared_error =
            |trained: &Part<Model>| (forward(&combine(trained, frozen)?, &x) - &target)?.square()?.mean(..);
        let (loss, grads) = value_and_grad(&*trained, mean_squared_error)?;
        optimizer.update(trained, &grads)?;
        Ok(loss)
    });
    let mut optimizer = Adam::new(1e-2).init(&trained)?;
    let mut losses = Vec::new();
    for index in 0..=200 {
        losses.push(step.call(&mut trained, &mut optimizer, &frozen)?.item::<f32>()?);
        if index % 50 == 0 {
            println!("step {index:>3}  loss {:.4}", losses[index]);
        }
    }
    assert!(losses[200] < 0.1 * losses[0]);

    // Removing the adapters gives back the original weights, in the same buffers.
    let plain = map_nodes::<Projection, _>(&combine(&trained, &frozen)?, |_, node| {
        Ok(Projection { base: node.base.clone(), lora: None })
    })?;
    assert!(tree_leaves(&plain)?.iter().zip(tree_leaves(&base)?).all(|(now, before)| now.shares_memory(before)));
    Ok(())
}
