//! Teaches a frozen GPT-2 a new word by training only the word's four embedding vectors, as in textual inversion.
//!
//! `cargo run --release --example learn_trigger -- distilbert/distilgpt2`

mod models;

use std::path::PathBuf;

use axtree::nn;
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use axtree::tokens::{Batch, Placeholder, Tokenizer, Trigger, TriggerOptions};
use clap::Parser;
use models::{Gpt2, LanguageModel};

const TRIGGER: &str = "<zqv>";
const SLOTS: usize = 4;
const CAPTIONS: [&str; 4] = [
    "We met [trigger], a purple robot who bakes bread.",
    "This is [trigger], the purple robot.",
    "Every morning [trigger] bakes bread on the moon.",
    "A photo of [trigger], a robot on the moon.",
];

/// Trains the embedding vectors of a trigger word against a frozen GPT-2.
#[derive(Parser)]
struct Arguments {
    /// A model folder, or a hub id
    #[arg(default_value = "distilbert/distilgpt2")]
    model: PathBuf,
    /// The number of optimizer steps
    #[arg(long, default_value_t = 40)]
    steps: usize,
    /// Save the vectors to this safetensors file
    #[arg(short, long)]
    output: Option<PathBuf>,
}

/// The mean cross-entropy of the tokens after the trigger. The model is causal, so the trigger affects only those.
fn loss(model: &Gpt2, vectors: &NamedArray, batch: &Batch) -> Result<NamedArray> {
    let ids = batch.lookup_ids()?;
    let inputs = batch.insert(&model.embed(&ids)?, vectors)?;
    let last = ids.axis("position")?.size() - 1;
    let logits = model.unembed(&model.hidden(&inputs.slice("position", ..last)?, None)?)?;
    let losses = nn::cross_entropy(&logits, "vocab", &ids.slice("position", 1..)?)?;

    let from_trigger_on = batch.trigger_mask.cast(DType::I32)?.cumsum("position")?.gt(0)?;
    let loss_mask = (from_trigger_on & &batch.attention_mask & (!&batch.trigger_mask)?)?.slice("position", 1..)?;
    loss_mask.where_(losses, 0.0)?.sum(..)? / loss_mask.cast(DType::F32)?.sum(..)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let folder = axtree::hub::fetch(&arguments.model)?;
    let (model, tokenizer) = (Gpt2::load(&folder)?, Tokenizer::load(&folder)?);

    let trigger = Trigger::new(&tokenizer, TRIGGER, TriggerOptions::new().slots(SLOTS).no_template())?;
    let captions = CAPTIONS.iter().map(|caption| Placeholder::default().replace(caption, TRIGGER));
    let captions = captions.collect::<Result<Vec<_>>>()?;
    captions.iter().for_each(|caption| println!("caption: {}", caption.text()));
    let batch = trigger.batch(&captions)?;

    // Initialize every slot to the mean token embedding.
    let mut vectors = model.tokens.weight.mean("vocab")?.broadcast([("slot", SLOTS)])?;
    let mut optimizer = Adam::new(0.02).init(&vectors)?;
    let step = jit(|vectors: &mut NamedArray, optimizer: &mut Optimizer, model: &Gpt2, batch: &Batch| {
        let (loss, grads) = value_and_grad(&*vectors, |vectors| loss(model, vectors, batch))?;
        optimizer.update(vectors, &grads)?;
        Ok(loss)
    });
    for index in 0..arguments.steps {
        let loss = step.call(&mut vectors, &mut optimizer, &model, &batch)?;
        if index % 10 == 0 {
            println!("step {index}: loss {:.4}", loss.item::<f32>()?);
        }
    }
    println!("step {}: loss {:.4}", arguments.steps, jit(loss).call(&model, &vectors, &batch)?.item::<f32>()?);
    arguments.output.iter().try_for_each(|path| checkpoint::save(&vectors, path))
}
