//! Generates text with GPT-2 or Llama, greedily or by sampling.
//!
//! `cargo run --release --example generate -- openai-community/gpt2 --prompt "The capital of France is" --tokens 20`

mod models;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use axtree::Error;
use axtree::nn::Sampler;
use axtree::prelude::*;
use clap::{Parser, ValueEnum};
use models::{Config, DecodeOptions, Decoder, Gpt2, LanguageModel, Llama, STEPS_PER_CALL, Storage};
use tokenizers::Tokenizer;

/// Generates text with GPT-2 or Llama.
#[derive(Parser)]
struct Arguments {
    /// A model folder, or a hub id
    model: PathBuf,
    /// The text to continue. Repeat the option to continue several texts in one batch
    #[arg(long, required = true)]
    prompt: Vec<String>,
    /// The maximum number of tokens to generate
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// The sampling temperature; 0 is greedy decoding [default: 1 with --top-k or --top-p, and 0 otherwise]
    #[arg(long)]
    temperature: Option<f64>,
    /// Sample only from this many of the most likely tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Sample only from the smallest set of most likely tokens whose probabilities add up to this
    #[arg(long)]
    top_p: Option<f64>,
    /// The seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A token that ends a text, in addition to the model's EOS token. The option can be repeated
    #[arg(long)]
    stop: Vec<String>,
    /// The dtype of the weights. Decoding reads all weights for every token, so bf16 is faster
    #[arg(long, value_enum, default_value_t = Float::F32)]
    dtype: Float,
    /// Print one line of JSON for each prompt, with the full text and the generated token ids
    #[arg(long)]
    json: bool,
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
        _ => Err(Error::other(format!(
            "config.json has the model_type {}, but this example supports only gpt2 and llama",
            config.0["model_type"]
        ))),
    }
}

fn decode_options(tokenizer: &Tokenizer, config: &Config, arguments: &Arguments) -> Result<DecodeOptions> {
    let Arguments { temperature, top_k, top_p, .. } = *arguments;
    let temperature = temperature.unwrap_or(if top_k.is_some() || top_p.is_some() { 1.0 } else { 0.0 });
    let sampler =
        Sampler::new().temperature(temperature).top_k(top_k.unwrap_or(usize::MAX)).top_p(top_p.unwrap_or(1.0));
    let mut stop_ids = config.eos_ids();
    for stop in &arguments.stop {
        match tokenizer.encode(stop.as_str(), false).map_err(Error::other)?.get_ids() {
            &[id] => stop_ids.push(id as i32),
            ids => {
                return Err(Error::other(format!(
                    "--stop must be a single token, but {stop:?} is {} tokens",
                    ids.len()
                )));
            }
        }
    }
    Ok(DecodeOptions { sampler, stop_ids, keeps_logits: arguments.logits.is_some() })
}

fn generate(model: &impl LanguageModel, folder: &Path, config: &Config, arguments: &Arguments) -> Result<()> {
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"))
        .map_err(|cause| Error::other(format!("tokenizer.json: {cause}")))?;
    let encode = |prompt: &String| match tokenizer.encode(prompt.as_str(), true).map_err(Error::other)?.get_ids() {
        [] => Err(Error::other("a --prompt has no tokens; pass some text")),
        ids => Ok(ids.iter().map(|&id| id as i32).collect()),
    };
    let prompts = arguments.prompt.iter().map(encode).collect::<Result<Vec<Vec<i32>>>>()?;
    let decoder = Decoder::new(decode_options(&tokenizer, config, arguments)?);

    // A single text is streamed token by token. Several texts are printed once they are complete.
    let is_streaming = prompts.len() == 1 && !arguments.json;
    let (mut stream, mut out) = (tokenizer.decode_stream(true), std::io::stdout());
    let mut show = |id: &i32| {
        let piece = stream.step(*id as u32).map_err(Error::other)?.filter(|_| is_streaming).unwrap_or_default();
        out.write_all(piece.as_bytes()).and_then(|()| out.flush()).map_err(Error::other)
    };
    prompts[0].iter().try_for_each(&mut show)?;
    let (mut generated, mut times, mut logits) = (vec![Vec::new(); prompts.len()], Vec::new(), Vec::new());
    decoder.generate(model, &prompts, arguments.tokens, &Key::new(arguments.seed), |tokens| {
        times.push(Instant::now());
        logits.extend(tokens.logits);
        generated.iter_mut().zip(&tokens.ids).for_each(|(ids, id)| ids.extend(*id));
        tokens.ids[0].iter().try_for_each(&mut show)
    })?;
    for (prompt, ids) in prompts.iter().zip(&generated) {
        let all_ids: Vec<u32> = prompt.iter().chain(ids).map(|&id| id as u32).collect();
        let text = if is_streaming { String::new() } else { tokenizer.decode(&all_ids, true).map_err(Error::other)? };
        println!("{}", if arguments.json { serde_json::json!({ "text": text, "ids": ids }).to_string() } else { text });
    }

    // Leave the first two calls out of the speed, because they include compilation.
    let speed = match times.get(STEPS_PER_CALL..) {
        Some(later @ [first, .., last]) => {
            format!(", {:.1} tokens per second", (later.len() - 1) as f64 / (*last - *first).as_secs_f64())
        }
        _ => String::new(),
    };
    eprintln!("{} tokens, {} compilations{speed}", times.len(), decoder.compilations());
    arguments.logits.iter().try_for_each(|path| checkpoint::save(&logits, path))
}
