//! Checks whether a training step fits in the memory of a TPU slice or an H100 cluster. It uses the real compiler, and
//! needs no device.
//!
//! ```sh
//! axtree install tpu
//! cargo run --release --example plan -- --target tpu:v5e:16x16
//! ```
//!
//! The model is a Llama, by default with the sizes of Llama 3 70B. The weights and the AdamW moments are f32, the
//! arithmetic is bf16, and every layer is rematerialized. All arrays are placeholders, so nothing is allocated.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use axtree::devices::{Sharding, Target, shard};
use axtree::nn::{self, Attention, Embedding, Linear, RmsNorm, Rotary};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use axtree::{ErrorKind, LoopOptions, RematPolicy, cast_floats};
use clap::Parser;

/// Checks whether a Llama training step fits on a target. The exit status is 0 if it does, and 3 if it does not.
#[derive(Parser)]
struct Arguments {
    /// A TPU slice, or cuda:h100, or cuda:h100:HOSTSxGPUS
    #[arg(long, default_value = "tpu:v5e:16x16")]
    target: String,
    /// The mesh axes, as in data=64,model=4. `data` shards the batch and the weights; `model` shards the heads, the MLP
    /// and the vocabulary; `replica` shards only the batch [default: all devices along data]
    #[arg(long, value_delimiter = ',', value_parser = mesh_axis)]
    mesh: Vec<Axis>,
    /// The number of sequences in a step [default: one for each shard of the batch]
    #[arg(long)]
    batch: Option<NonZeroUsize>,
    /// The number of tokens in a sequence
    #[arg(long, default_value = "4096")]
    positions: NonZeroUsize,
    #[command(flatten, next_help_heading = "Sizes of the model")]
    sizes: Sizes,
}

#[derive(clap::Args)]
struct Sizes {
    #[arg(long, default_value = "80")]
    layers: NonZeroUsize,
    #[arg(long, default_value = "8192")]
    embed: NonZeroUsize,
    #[arg(long, default_value = "28672")]
    mlp: NonZeroUsize,
    #[arg(long, default_value = "64")]
    heads: NonZeroUsize,
    #[arg(long, default_value = "8")]
    kv_heads: NonZeroUsize,
    #[arg(long, default_value = "128")]
    head_dim: NonZeroUsize,
    #[arg(long, default_value = "128256")]
    vocab: NonZeroUsize,
}

/// The mesh axis that each array axis is sharded over. In an array that has both `batch` and `embed`, `batch` gets
/// `data`.
const MAPPING: [(&str, &str); 7] = [
    ("batch", "replica"),
    ("batch", "data"),
    ("embed", "data"),
    ("head", "model"),
    ("kv_head", "model"),
    ("mlp", "model"),
    ("vocab", "model"),
];

fn mesh_axis(text: &str) -> Result<Axis, &'static str> {
    let (name, size) = text.split_once('=').unwrap_or_default();
    match size.parse() {
        Ok(size) if MAPPING.iter().any(|&(_, mesh_name)| mesh_name == name) => Ok(Axis::new(name, size)),
        _ => Err("expected NAME=SIZE, where NAME is replica, data or model, as in data=64"),
    }
}

#[derive(Clone, Tree)]
struct Model {
    tokens: Embedding,
    blocks: Stacked<Block>,
    norm: RmsNorm,
    output: Embedding,
}

#[derive(Clone, Tree)]
struct Block {
    norms: [RmsNorm; 2],
    /// The query, key, value and output projections.
    attention: [Linear; 4],
    /// The gate, up and down projections.
    mlp: [Linear; 3],
}

impl Model {
    fn shapes(sizes: &Sizes) -> Result<Self> {
        let axis = |name, size: NonZeroUsize| Axis::new(name, size.get());
        let (vocab, embed, mlp) = (axis("vocab", sizes.vocab), axis("embed", sizes.embed), axis("mlp", sizes.mlp));
        let queries = [axis("head", sizes.heads), axis("head_dim", sizes.head_dim)];
        let keys = [axis("kv_head", sizes.kv_heads), queries[1]];
        let (key, norm) = (Key::new(0), || RmsNorm::init(embed, 1e-5));
        let linear = |inputs: &[Axis], outputs: &[Axis]| Linear::init(inputs, outputs, &key).map(Linear::without_bias);
        let from_embed = |outputs: &[Axis]| linear(&[embed], outputs);
        let to_embed = |inputs: &[Axis]| linear(inputs, &[embed]);
        let block = |_: &Key| {
            let attention = [from_embed(&queries)?, from_embed(&keys)?, from_embed(&keys)?, to_embed(&queries)?];
            Ok(Block {
                norms: [norm()?, norm()?],
                attention,
                mlp: [from_embed(&[mlp])?, from_embed(&[mlp])?, to_embed(&[mlp])?],
            })
        };
        eval_shape(|| {
            let (table, blocks) =
                (Embedding::init(vocab, embed, &key)?, Stacked::init(axis("layer", sizes.layers), &key, block)?);
            Ok(Self { tokens: table.clone(), blocks, norm: norm()?, output: table })
        })
    }

    fn loss(&self, ids: &NamedArray, targets: &NamedArray, sharding: &Sharding) -> Result<NamedArray> {
        let positions = NamedArray::arange(ids.axis("position")?, DType::I32)?;
        let rotary = Rotary::new(&positions, self.blocks.stacked().attention[0].weight.axis("head_dim")?, 500_000.0)?;
        let embedded = shard(&cast_floats(&self.tokens, DType::BF16)?.forward(ids)?, sharding)?;
        let hidden =
            self.blocks.fold_with(&LoopOptions::new().remat(RematPolicy::KeepNothing), &embedded, |x, block| {
                cast_floats(block, DType::BF16)?.forward(x, &rotary, sharding)
            })?;
        let (norm, output) = cast_floats(&(self.norm.clone(), self.output.clone()), DType::BF16)?;
        let hidden = shard(&norm.forward(&hidden)?, sharding)?;
        nn::blocked_cross_entropy(&hidden, &output.weight, ("vocab", 8192), targets)?.mean(..)
    }
}

impl Block {
    fn forward(&self, x: &NamedArray, rotary: &Rotary, sharding: &Sharding) -> Result<NamedArray> {
        // Sharding every activation by batch makes XLA all-gather each weight where it is used, instead of moving
        // activations.
        let apply = |layer: &Linear, x: &NamedArray| shard(&layer.forward(&shard(x, sharding)?)?, sharding);
        let ([query, key, value, out], [gate, up, down]) = (&self.attention, &self.mlp);
        let normed = self.norms[0].forward(x)?;
        let attended = Attention::new("key", "head_dim").grouped("head", "kv_head").causal("position").apply(
            &rotary.apply(&apply(query, &normed)?)?,
            &rotary.apply(&apply(key, &normed)?)?.rename("position", "key")?,
            &apply(value, &normed)?.rename("position", "key")?,
        )?;
        let x = (x + apply(out, &attended))?;
        let normed = self.norms[1].forward(&x)?;
        x + apply(down, &(nn::silu(&apply(gate, &normed)?)? * apply(up, &normed))?)
    }
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// Prints the cost of the step, and returns whether it fits.
fn plan(arguments: &Arguments) -> Result<bool> {
    let target = Target::new(&arguments.target)?;
    let default_axes = [Axis::new("data", target.device_count())];
    let mesh = target.mesh(if arguments.mesh.is_empty() { &default_axes[..] } else { &arguments.mesh[..] })?;
    let in_mesh = |(_, mesh_name): &(&str, &str)| mesh.axes().iter().any(|axis| axis.name() == *mesh_name);
    let sharding = Sharding::new(&mesh, MAPPING.into_iter().filter(in_mesh))?;

    let batch_shards = mesh.axes().iter().filter(|axis| axis.name() != "model").map(Axis::size).product();
    let (batch, positions) = (arguments.batch.map_or(batch_shards, NonZeroUsize::get), arguments.positions.get());
    let ids = shard(&NamedArray::placeholder([("batch", batch), ("position", positions)], DType::I32)?, &sharding)?;
    let model = shard(&Model::shapes(&arguments.sizes)?, &sharding)?;
    let optimizer = Adam::new(1e-4).weight_decay(0.1).clip_norm(1.0).init(&model)?;

    let parameters: usize = tree_leaves(&model)?.iter().map(|leaf| leaf.size()).sum();
    let axes: Vec<String> = mesh.axes().iter().map(Axis::to_string).collect();
    println!("{:24}{:.2} billion parameters", "model", parameters as f64 / 1e9);
    println!("{:24}{batch} sequences of {positions} tokens", "step");
    println!("{:24}{}, on {} devices of {}", "mesh", axes.join(", "), mesh.size(), arguments.target);

    let step = jit(|model: &mut Model, optimizer: &mut Optimizer, ids: &NamedArray, targets: &NamedArray| {
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids, targets, &sharding))?;
        optimizer.update(model, &shard(&grads, &sharding)?).map(|()| loss)
    });
    let cost = match step.lower(&model, &optimizer, &ids, &ids)?.cost_for(&target) {
        // A TPU's compiler rejects a program that does not fit. The first line of its message gives the bytes, and the
        // later lines list the largest arrays.
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            println!("It does not fit: {}", error.to_string().lines().next().unwrap_or_default());
            return Ok(false);
        }
        cost => cost?,
    };
    println!("{cost}");
    let Some(device_memory) = target.device_memory() else {
        println!("It fits, because the TPU's compiler accepted it. Nothing was run.");
        return Ok(true);
    };
    let fits = cost.memory() <= device_memory;
    let verdict = if fits { "It fits" } else { "It does not fit" };
    println!(
        "{verdict}: each device needs {}, and has {}. Nothing was run.",
        gibibytes(cost.memory()),
        gibibytes(device_memory)
    );
    if fits && arguments.target.starts_with("cuda") && cost.memory() > device_memory / 10 * 9 {
        println!("By default a run uses at most 90% of that memory; raise AXTREE_GPU_MEMORY_FRACTION to allow more.");
    }
    Ok(fits)
}

fn main() -> Result<ExitCode> {
    Ok(if plan(&Arguments::parse())? { ExitCode::SUCCESS } else { ExitCode::from(3) })
}
