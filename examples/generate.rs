//! Continues a text with GPT-2 or Llama, greedily.
//!
//! `cargo run --release --example generate -- openai-community/gpt2 --prompt "The capital of France is" --tokens 20`

mod models;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use axtree::Error;
use axtree::prelude::*;
use clap::{Parser, ValueEnum};
use models::{Config, Gpt2, Greedy, LanguageModel, Llama, Storage};
use tokenizers::Tokenizer;

/// Continues a text with GPT-2 or Llama.
#[derive(Parser)]
struct Arguments {
    /// A model folder, or a hub id
    model: PathBuf,
    /// The text to continue
    #[arg(long)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// The type of the weights. Decoding reads them all for each token, so bf16 is faster
    #[arg(long, value_enum, default_value_t = Float::F32)]
    dtype: Float,
    /// Save the logits of each new token, in f32, to this safetensors file
    #[arg(long)]
    logits: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    Bf16,
    F32,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let folder = axtree::hub::fetch(&arguments.model)?;
    let config = Config::read(&folder)?;
    let storage = Storage::for_decoding(match arguments.dtype {
        Float::Bf16 => DType::BF16,
        Float::F32 => DType::F32,
    })?;
    match config.0["model_type"].as_str() {
        Some("gpt2") => generate(&Gpt2::load_as(&folder, storage)?, &folder, &config, &arguments),
        Some("llama") => generate(&Llama::load_as(&folder, storage)?, &folder, &config, &arguments),
        _ => Err(Error::other(format!("the model type is {}, not gpt2 or llama", config.0["model_type"]))),
    }
}

fn generate(model: &impl LanguageModel, folder: &Path, config: &Config, arguments: &Arguments) -> Result<()> {
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"))
        .map_err(|cause| Error::other(format!("tokenizer.json: {cause}")))?;
    let prompt = tokenizer.encode(arguments.prompt.as_str(), true).map_err(Error::other)?;
    let prompt: Vec<i32> = prompt.get_ids().iter().map(|&id| id as i32).collect();
    if prompt.is_empty() {
        return Err(Error::other("the prompt is empty"));
    }
    let end = &config.0["eos_token_id"];
    let is_end = |id: i32| *end == id || end.as_array().is_some_and(|ids| ids.contains(&id.into()));

    let (greedy, mut text, mut out) = (Greedy::new()?, tokenizer.decode_stream(true), std::io::stdout());
    let mut print = |id: i32| {
        let piece = text.step(id as u32).map_err(Error::other)?.unwrap_or_default();
        out.write_all(piece.as_bytes()).and_then(|()| out.flush()).map_err(Error::other)
    };
    prompt.iter().try_for_each(|&id| print(id))?;
    let (mut times, mut kept) = (Vec::new(), Vec::new());
    greedy.generate(model, &prompt, arguments.tokens, |id, logits| {
        times.push(Instant::now());
        kept.extend(arguments.logits.is_some().then(|| logits.clone()));
        print(id).map(|()| !is_end(id))
    })?;
    println!();

    // The first two tokens wait for the compiler.
    let speed = match &times[..] {
        [_, second, .., last] => {
            format!(", {:.1} a second", (times.len() - 2) as f64 / (*last - *second).as_secs_f64())
        }
        _ => String::new(),
    };
    eprintln!("{} tokens, {} compilations{speed}", times.len(), greedy.compilations());
    arguments.logits.iter().try_for_each(|path| checkpoint::save(&kept, path))
}
