//! axtree's side of the GPU benchmarks: `--accelerator FOLDER WORK VARIANT`. `benches/peers/accelerator` writes a model
//! and the sizes to the folder. It then reads the JSON that this prints: the times, and the results that the peers must
//! match.

use std::path::Path;
use std::time::Instant;

use axtree::devices::Device;
use axtree::nn::{self, Attention};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use axtree::{Error, cast_floats, vjp};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::models::definitions::{Greedy, LanguageModel, Llama, Storage};

/// `Sizes` in `benches/peers/accelerator/task.py` documents these fields.
#[derive(Deserialize)]
struct Sizes {
    runs: usize,
    batch: usize,
    positions: usize,
    learning_rate: f64,
    prompt: usize,
    steps: usize,
    attention_heads: [usize; 3],
    attention_lengths: [usize; 2],
    transfer_bytes: usize,
}

struct Task<'a> {
    folder: &'a Path,
    sizes: Sizes,
}

/// The seconds that each run took, and named results.
type Measured = (Vec<f64>, Value);

/// About a thousand evenly spaced values. The step is odd, so that it cycles through all columns of a matrix whose
/// width is a power of two.
fn sample<T: Copy>(values: &[T]) -> Vec<T> {
    values.iter().copied().step_by((values.len() / 1000) | 1).collect()
}

fn floats(x: &NamedArray) -> Result<Vec<f32>> {
    x.cast(DType::F32)?.to_vec()
}

fn tokens(count: usize, model: &Llama) -> Result<Vec<i32>> {
    let vocab = model.tokens.weight.axis("vocab")?.size();
    Ok((0..count).map(|index| (index * 389 % vocab) as i32).collect())
}

fn loss_from_whole_logits(model: &Llama, ids: &NamedArray) -> Result<NamedArray> {
    let logits = model.logits(&ids.slice("position", ..ids.axis("position")?.size() - 1)?)?;
    nn::cross_entropy(&logits, "vocab", &ids.slice("position", 1..)?)?.mean(..)
}

impl Task<'_> {
    /// Times `work`, which must wait for its result, after one run to warm up. Dropping a result is not timed.
    fn times<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<Vec<f64>> {
        work()?;
        let timed = |_| {
            let start = Instant::now();
            work().map(|_result| start.elapsed().as_secs_f64())
        };
        (0..self.sizes.runs).map(timed).collect()
    }

    fn model(&self, dtype: DType) -> Result<Llama> {
        let model = Llama::load_as(&self.folder.join("model"), Storage { dtype, is_separate: true })?;
        block_until_ready(&model).map(|()| model)
    }

    fn train(&self, loss: fn(&Llama, &NamedArray) -> Result<NamedArray>) -> Result<Measured> {
        let Sizes { batch, positions, learning_rate, .. } = self.sizes;
        let mut model = self.model(DType::F32)?;
        let mut optimizer = Adam::new(learning_rate).weight_decay(0.01).init(&model)?;
        let ids = tokens(batch * (positions + 1), &model)?;
        let ids = NamedArray::from_slice(&ids, [("batch", batch), ("position", positions + 1)])?;
        let step = jit(|model: &mut Llama, optimizer: &mut Optimizer, ids: &NamedArray| {
            let (loss, grads) = value_and_grad(&*model, |model| loss(&cast_floats(model, DType::BF16)?, ids))?;
            optimizer.update(model, &grads).map(|()| loss)
        });
        let mut losses = Vec::new();
        let times = self.times(|| {
            losses.push(step.call(&mut model, &mut optimizer, &ids)?.item::<f32>()?);
            block_until_ready(&model)
        })?;
        Ok((times, json!({ "first loss": [losses[0]], "first descent": [losses[0] - losses[1]] })))
    }

    fn attention(&self, work: &str, length: usize) -> Result<Measured> {
        let [heads, kv_heads, size] = self.sizes.attention_heads;
        let random = |seed, positions, heads| {
            let axes = [("batch", 1), (positions, length), heads, ("d", size)];
            random::normal(&Key::new(seed), axes, DType::F32)?.cast(DType::BF16)
        };
        let kv_head = ("kv_head", kv_heads);
        let operands =
            vec![random(0, "position", ("head", heads))?, random(1, "key", kv_head)?, random(2, "key", kv_head)?];
        checkpoint::save(&operands, self.folder.join(format!("{work}.safetensors")))?;
        let both_passes = jit(|operands: &Vec<NamedArray>| {
            let attention = Attention::new("key", "d").grouped("head", "kv_head").causal("position");
            let (out, pullback) = vjp(operands, |x| attention.apply(&x[0], &x[1], &x[2]))?;
            // Any array with the output's shape and dtype can serve as its cotangent.
            Ok([vec![out], pullback.call(&operands[0])?].concat())
        });
        let times = self.times(|| block_until_ready(&both_passes.call(&operands)?))?;
        let names = ["output", "query's gradient", "key's gradient", "value's gradient"];
        let results = names.into_iter().zip(both_passes.call(&operands)?);
        Ok((times, results.map(|(name, x)| Ok((name, sample(&floats(&x)?)))).collect::<Result<_>>()?))
    }

    /// Each reported time is the mean interval between the arrivals of two tokens on the host.
    fn decode(&self) -> Result<Measured> {
        let (model, greedy, steps) = (self.model(DType::BF16)?, Greedy::new()?, self.sizes.steps);
        let prompt = tokens(self.sizes.prompt, &model)?;
        let (mut times, mut chosen, mut last_logits) = (Vec::new(), Vec::new(), NamedArray::scalar(f32::NAN));
        for _ in 0..=self.sizes.runs {
            let mut arrivals = Vec::new();
            chosen.clear();
            greedy.generate(&model, &prompt, steps + 1, |id, logits| {
                arrivals.push(Instant::now());
                chosen.push(id);
                last_logits = logits.clone();
                Ok(true)
            })?;
            times.push((arrivals[steps] - arrivals[0]).as_secs_f64() / steps as f64);
        }
        // Rounding may change which token is chosen, so the peers compute their last logits from our tokens.
        std::fs::write(self.folder.join("chosen.json"), json!(chosen[..steps]).to_string()).map_err(Error::other)?;
        Ok((times.split_off(1), json!({ "last logits": sample(&floats(&last_logits)?) })))
    }

    fn load(&self) -> Result<Measured> {
        let times = self.times(|| self.model(DType::BF16))?;
        Ok((times, json!({ "table": sample(&floats(&self.model(DType::BF16)?.tokens.weight)?) })))
    }

    fn transfer(&self, is_upload: bool) -> Result<Measured> {
        let values: Vec<i32> = (0..(self.sizes.transfer_bytes / 4) as i32).collect();
        let upload = || {
            let x = NamedArray::from_slice(&values, [("i", values.len())])?;
            block_until_ready(&x).map(|()| x)
        };
        let x = upload()?;
        let times = if is_upload { self.times(upload)? } else { self.times(|| x.to_vec::<i32>())? };
        Ok((times, json!({ "values": sample(&x.to_vec::<i32>()?) })))
    }
}

pub fn run(arguments: &[String]) -> Result<()> {
    let [folder, work, variant] = arguments else { return Err(Error::other("expected FOLDER WORK VARIANT")) };
    let folder = Path::new(folder);
    let sizes = std::fs::read(folder.join("sizes.json")).map_err(Error::other)?;
    let task = Task { folder, sizes: serde_json::from_slice(&sizes).map_err(Error::other)? };
    let (times, results) = match (work.as_str(), variant.as_str()) {
        ("train", "whole-logits") => task.train(loss_from_whole_logits),
        ("train", _) => task.train(Llama::loss),
        ("attention", _) => task.attention(work, task.sizes.attention_lengths[0]),
        ("long-attention", _) => task.attention(work, task.sizes.attention_lengths[1]),
        ("decode", _) => task.decode(),
        ("load", _) => task.load(),
        ("upload" | "download", _) => task.transfer(work == "upload"),
        _ => Err(Error::other(format!("there is no work called `{work}`"))),
    }?;
    let platform = Device::all()?[0].platform().to_string();
    println!(
        "{}",
        json!({ "work": work, "variant": variant, "platform": platform, "times": times, "results": results })
    );
    Ok(())
}
