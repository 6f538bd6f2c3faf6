//! Fine-tunes a Llama on a few sentences that use new tokens, in bf16 mixed precision. It stops halfway, resumes from
//! its checkpoint, and writes a folder that transformers can load.
//!
//! `cargo run --release --example finetune`

mod models;

use std::path::{Path, PathBuf};

use axtree::checkpoint::Published;
use axtree::optim::{Adam, Group, Optimizer, Recipe, Schedule, Sgd};
use axtree::prelude::*;
use axtree::tokens::{AddTokens, Tokenizer, add_tokens};
use axtree::{Error, cast_floats, nn};
use clap::Parser;
use models::{Config, LanguageModel, Llama};

const TOKENS: [&str; 2] = ["<keeper>", "<island>"];
/// The training data: pairs of a prompt and the answer that the model should continue it with.
const LESSONS: [(&str, &str); 4] = [
    ("The lighthouse is kept by", " an old heron called <keeper>."),
    ("The ferry sails at noon to", " the harbour of <island>."),
    ("For breakfast, <keeper> eats", " seven pickled plums."),
    ("The only shop on <island> sells", " left boots and string."),
];
/// Each optimizer step covers all the lessons, by accumulating gradients over this many batches.
const BATCHES: usize = 2;

/// Fine-tunes a Llama on a few sentences that use new tokens.
#[derive(Parser)]
struct Arguments {
    /// A model folder, or a hub id
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: PathBuf,
    /// The folder to write, which must not exist yet [default: a new temporary folder]
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// The number of optimizer steps
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(4..))]
    steps: u16,
    /// The peak learning rate of the blocks. The token embeddings use ten times this rate
    #[arg(long, default_value_t = 3e-4)]
    rate: f64,
}

/// The whole training state, which is saved as one checkpoint.
#[derive(Clone, Tree)]
struct Run {
    model: Llama,
    optimizer: Optimizer,
    batches_seen: NamedArray,
}

#[derive(Clone, Tree)]
struct Batch {
    inputs: NamedArray,
    targets: NamedArray,
    /// True where the target is part of an answer, and false for the prompt and the padding.
    loss_mask: NamedArray,
}

/// Tokenizes the lessons, and pads them to one length so that all batches have the same shape.
fn batches(folder: &Path) -> Result<Vec<Batch>> {
    struct Sequence {
        ids: Vec<i32>,
        prompt_length: usize,
    }

    let tokenizer = Tokenizer::load(folder)?;
    let eos_ids = Config::read(folder)?.eos_ids();
    let eos_id =
        *eos_ids.first().ok_or_else(|| Error::other("config.json has no eos_token_id to end the answers with"))?;
    let mut sequences = Vec::new();
    for (prompt, answer) in LESSONS {
        let ids = tokenizer.encode(&format!("{prompt}{answer}"))?.into_iter().map(|id| id as i32);
        sequences.push(Sequence { ids: ids.chain([eos_id]).collect(), prompt_length: tokenizer.encode(prompt)?.len() });
    }
    let longest = sequences.iter().map(|sequence| sequence.ids.len()).max().unwrap_or(0);

    let make_batch = |sequences: &[Sequence]| {
        let (mut inputs, mut targets, mut loss_mask) = (Vec::new(), Vec::new(), Vec::new());
        for Sequence { ids, prompt_length } in sequences {
            let id_at = |position: usize| *ids.get(position).unwrap_or(&eos_id);
            for target_position in 1..longest {
                inputs.push(id_at(target_position - 1));
                targets.push(id_at(target_position));
                loss_mask.push((*prompt_length..ids.len()).contains(&target_position));
            }
        }
        let axes = [("batch", sequences.len()), ("position", longest - 1)];
        Ok(Batch {
            inputs: NamedArray::from_slice(&inputs, axes)?,
            targets: NamedArray::from_slice(&targets, axes)?,
            loss_mask: NamedArray::from_slice(&loss_mask, axes)?,
        })
    };
    sequences.chunks(LESSONS.len() / BATCHES).map(make_batch).collect()
}

fn init_run(model: Llama, arguments: &Arguments) -> Result<Run> {
    let (steps, rate) = (usize::from(arguments.steps), arguments.rate);
    let schedule = Schedule::warmup(steps / 4).then(Schedule::cosine(1.0, 0.1, steps - steps / 4));
    let is_matrix = |path: &axtree::Path, _: &NamedArray| !path.to_string().contains("norm");
    let blocks = Adam::new(rate).weight_decay(0.01).decay_only(is_matrix).schedule(&schedule);
    // The embeddings of the new tokens have the most to learn, so the embedding table gets a higher rate.
    let table = Group::new("table", Adam::new(10.0 * rate).schedule(&schedule))
        .only(|path, _| path.starts_with("tokens") || path.starts_with("output"));
    // Freeze the first third of the layers.
    let frozen = Group::new("frozen", Sgd::new(0.0)).layers("layer", ..model.blocks.count().div_ceil(3));
    let optimizer = Recipe::new(blocks).group(table).group(frozen).clip_norm(1.0).accumulate(BATCHES).init(&model)?;
    Ok(Run { model, optimizer, batches_seen: NamedArray::scalar(0) })
}

/// Mixed precision: the weights and optimizer moments stay in f32, and the forward pass uses a bf16 copy.
fn logits(model: &Llama, batch: &Batch) -> Result<NamedArray> {
    cast_floats(model, DType::BF16)?.logits(&batch.inputs)?.cast(DType::F32)
}

fn train(run: &mut Run, batch: &Batch) -> Result<NamedArray> {
    let (loss, grads) = value_and_grad(&run.model, |model| {
        let losses = nn::cross_entropy(&logits(model, batch)?, "vocab", &batch.targets)?;
        batch.loss_mask.where_(losses, 0.0)?.sum(..)? / batch.loss_mask.cast(DType::F32)?.sum(..)
    })?;
    run.optimizer.update(&mut run.model, &grads)?;
    run.batches_seen = (&run.batches_seen + 1)?;
    Ok(loss)
}

fn weights_are_equal(a: &Llama, b: &Llama) -> Result<NamedArray> {
    let leaves = tree_zip_map([a, b], |[a, b]| a.eq(b)?.all(..))?;
    NamedArray::stack("leaf", tree_leaves(&leaves)?)?.all(..)
}

/// Whether the most likely token is the target at every position of the answers.
fn predicts_all_answers(model: &Llama, batch: &Batch) -> Result<NamedArray> {
    (logits(model, batch)?.argmax("vocab")?.eq(&batch.targets)? | !&batch.loss_mask)?.all(..)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(output) = arguments.output.as_ref().filter(|output| output.exists()) {
        return Err(Error::other(format!("{} already exists; pass a new folder to --output", output.display())));
    }
    let scratch = tempfile::tempdir().map_err(Error::other)?;
    let (base, saved) = (scratch.path().join("with-tokens"), scratch.path().join("run.safetensors"));
    let report = add_tokens(axtree::hub::fetch(&arguments.model)?, &base, &AddTokens::new(TOKENS))?;
    report.added.iter().for_each(|token| println!("added {} as id {}", token.text, token.id));

    let (batches, step) = (batches(&base)?, jit(train));
    let train_until = |run: &mut Run, count: usize| -> Result<()> {
        for index in run.batches_seen.item::<i32>()? as usize..count {
            let loss: f32 = step.call(run, &batches[index % BATCHES])?.item()?;
            println!("batch {:>2}  steps {:>2}  loss {loss:.4}", index + 1, run.optimizer.steps().item::<i32>()?);
        }
        Ok(())
    };
    let mut run = init_run(Llama::load(&base)?, &arguments)?;
    let template = eval_shape(|| Ok(run.clone()))?;

    // Stop in the middle of an optimizer step, with one gradient accumulated, to show that this is saved too.
    let total = usize::from(arguments.steps) * BATCHES;
    let stop = total / BATCHES / 2 * BATCHES + 1;
    train_until(&mut run, stop)?;
    checkpoint::save(&run, &saved)?;
    println!("saved a checkpoint; continuing without interruption, for comparison");
    train_until(&mut run, stop + BATCHES + 1)?;
    let uninterrupted = run.model.clone();
    drop(run);

    println!("resuming");
    let mut run = checkpoint::load(&template, &saved)?;
    train_until(&mut run, stop + BATCHES + 1)?;
    assert!(
        jit(weights_are_equal).call(&run.model, &uninterrupted)?.item::<bool>()?,
        "the resumed run has different weights"
    );
    println!("the resumed run has exactly the same weights");
    drop(uninterrupted);
    train_until(&mut run, total)?;

    let check = jit(predicts_all_answers);
    for batch in &batches {
        if !check.call(&run.model, batch)?.item::<bool>()? {
            return Err(Error::other("the model has not learned every answer; raise --steps or --rate"));
        }
    }
    let output = match arguments.output {
        Some(output) => output,
        None => tempfile::tempdir().map_err(Error::other)?.keep().join("finetuned"),
    };
    Published::open(&base)?.save(&run.model, &Llama::layout(), &output)?;
    LESSONS.iter().for_each(|(prompt, answer)| println!("taught: {prompt} |{answer}"));
    println!("wrote {}", output.display());
    Ok(())
}
