//! Benchmarks of the models in `examples/`. Peak memory is measured per process, so each benchmark is a separate mode,
//! `--model WORK`, which prints its measurements as JSON.

#[path = "../../examples/models/mod.rs"]
pub mod definitions;

use std::time::Instant;

use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use definitions::{Gpt2, Gpt2Config, Greedy, LanguageModel, Llama, Storage};

use crate::record;

const RUNS: usize = 10;

fn tokens(count: i32) -> Vec<i32> {
    (0..count).map(|index| index * 389 % 50_257).collect()
}

fn ids(count: i32) -> Result<NamedArray> {
    NamedArray::from_slice(&tokens(count), [("position", count as usize)])
}

fn published(id: &str) -> Result<Gpt2> {
    Gpt2::load(&axtree::hub::fetch(id)?)
}

fn step(model: &mut Gpt2, optimizer: &mut Optimizer, ids: &NamedArray) -> Result<NamedArray> {
    let (loss, grads) = value_and_grad(&*model, |model| model.loss(ids))?;
    optimizer.update(model, &grads)?;
    Ok(loss)
}

fn adamw(model: &Gpt2) -> Result<Optimizer> {
    Adam::new(1e-4).weight_decay(0.01).init(model)
}

fn megabytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// The median time of `work`. The peak memory counter is reset first, so that loading is not counted.
fn median_time(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    work()?;
    let timed = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    let mut times = (0..RUNS).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok((times[RUNS / 2 - 1] + times[RUNS / 2]) / 2.0)
}

fn forward() -> Result<f64> {
    let (model, ids, logits) = (published("distilbert/distilgpt2")?, ids(128)?, jit(Gpt2::logits));
    record("forward", &logits.call(&model, &ids)?);
    median_time(|| block_until_ready(&logits.call(&model, &ids)?))
}

fn train() -> Result<f64> {
    let mut model = published("distilbert/distilgpt2")?;
    let (mut optimizer, ids, step) = (adamw(&model)?, ids(129)?, jit(step));
    let mut run =
        || step.call(&mut model, &mut optimizer, &ids).and_then(|loss| block_until_ready(&model).map(|()| loss));
    record("train", &[run()?, run()?, run()?]);
    median_time(|| run().map(drop))
}

/// The time per token to generate 64 tokens after a prompt of 8, including the time to process the prompt.
fn decode(model: &impl LanguageModel) -> Result<f64> {
    let greedy = Greedy::new()?;
    let run = || -> Result<Vec<i32>> {
        let mut ids = Vec::new();
        greedy.generate(model, &tokens(8), 64, |id, _| {
            ids.push(id);
            Ok(true)
        })?;
        Ok(ids)
    };
    record("decode", &NamedArray::from_slice(&run()?, [("position", 64)])?);
    Ok(median_time(|| run().map(drop))? / 64.0)
}

/// Rounding may change which token is chosen, so the peer checks the probabilities of a fixed text instead.
fn decode_smollm2(dtype: DType) -> Result<f64> {
    let model = Llama::load_as(&axtree::hub::fetch("HuggingFaceTB/SmolLM2-135M")?, Storage::for_decoding(dtype)?)?;
    record("probabilities", &jit(Llama::logits).call(&model, &ids(8)?)?.cast(DType::F32)?.softmax("vocab")?);
    decode(&model)
}

/// The time to trace and compile the training step of a narrow GPT-2. The call returns before the step has run.
fn compile(n_layer: usize) -> Result<f64> {
    let (vocab_size, n_positions, layer_norm_epsilon) = (50_257, 1024, 1e-5);
    let config =
        Gpt2Config { vocab_size, n_positions, n_embd: 96, n_inner: None, n_head: 12, n_layer, layer_norm_epsilon };
    let shapes = eval_shape(|| Gpt2::init(&config, &Key::new(0)))?;
    let mut model = tree_map(&shapes, |leaf| NamedArray::zeros(leaf.axes(), leaf.dtype()))?;
    let (mut optimizer, ids) = (adamw(&model)?, ids(129)?);
    block_until_ready(&optimizer)?;
    let start = Instant::now();
    jit(step).call(&mut model, &mut optimizer, &ids)?;
    Ok(start.elapsed().as_secs_f64())
}

/// `work` is the name of one of the functions above, or a number of layers to compile.
pub fn run(work: &str) -> Result<()> {
    block_until_ready(&(NamedArray::ones([("i", 2)], DType::F32)? + 1.0)?)?;
    let idle = megabytes("VmRSS");
    let time = match work {
        "forward" => forward()?,
        "train" => train()?,
        "decode" => {
            decode(&Gpt2::load_as(&axtree::hub::fetch("openai-community/gpt2")?, Storage::for_decoding(DType::F32)?)?)?
        }
        "decode-smollm2-bf16" => decode_smollm2(DType::BF16)?,
        "decode-smollm2-f32" => decode_smollm2(DType::F32)?,
        "load" => {
            let start = Instant::now();
            published("openai-community/gpt2").map(|_| start.elapsed().as_secs_f64())?
        }
        layers => compile(layers.parse().map_err(axtree::Error::other)?)?,
    };
    println!("{}", serde_json::json!({ "time": time, "memory": megabytes("VmHWM") - idle }));
    Ok(())
}
