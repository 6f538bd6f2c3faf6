//! `axtree add-tokens`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use axtree::checkpoint::{Change, Resize};
use axtree::tokens::{self, AddTokens, Init};
use axtree::{Error, Result};
use clap::{ArgGroup, ValueEnum};

use crate::{changes, progress, source, terminal};

const EXAMPLES: &str = "\
New tokens take the model's padding rows first, and vocab grows only as far as needed. Words that
are already one token, duplicates and blank lines are skipped and reported.

Examples:
  axtree add-tokens distilbert/distilgpt2 '<tool>' '</tool>' --special -o with-tools
  axtree add-tokens ./model --from terms.txt --init pieces --multiple-of vocab=64 -o with-terms
  axtree add-tokens ./model '<rex>' --like ' a small dog' -o with-rex";

/// Write a copy of a model whose tokenizer and weights have more tokens
#[derive(clap::Args)]
#[command(
    after_help = EXAMPLES,
    override_usage = "axtree add-tokens [OPTIONS] <SRC> [TOKEN]... --output <OUT>",
    group(ArgGroup::new("words").required(true).multiple(true))
)]
pub struct Arguments {
    /// A model folder, or a hub id such as owner/name or owner/name@revision
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The tokens, exactly as written; put `--` before any that start with a hyphen
    #[arg(group = "words", value_name = "TOKEN")]
    tokens: Vec<String>,
    /// The folder to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Read more tokens from a file, one on each line; `-` is standard input
    #[arg(long, group = "words", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Make them special tokens, which decoding can leave out
    #[arg(long)]
    special: bool,
    /// Where the new rows start
    #[arg(long, default_value = "mean")]
    init: Start,
    /// Start the new rows at the mean of this text's pieces
    #[arg(long, value_name = "TEXT", conflicts_with = "init")]
    like: Option<String>,
    /// Then pad the vocabulary to a multiple of N
    #[arg(long, value_name = "vocab=N", value_parser = vocab_multiple)]
    multiple_of: Option<Change>,
    /// Name the axes by this axis map: a TOML file, or a built-in model type
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    /// Check and report, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace an earlier checkpoint at OUT
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Start {
    /// At the mean of the old tokens
    Mean,
    /// At the mean of the pieces that each token's text had
    Pieces,
}

fn vocab_multiple(text: &str) -> Result<Change, String> {
    let (name, change) = changes::multiple(text)?;
    if name == "vocab" {
        Ok(change)
    } else {
        Err("only vocab is padded here; `axtree resize` changes other axes".into())
    }
}

fn read_list(path: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    let read = match path == "-" {
        true => io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    let failed = |cause: &dyn std::fmt::Display| Error::other(format!("cannot read {}: {cause}", path.display()));
    read.map_err(|cause| failed(&cause))?;
    tokens::parse_list(&bytes).map_err(|cause| failed(&cause))
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { source, tokens: mut words, output, from, special, init, like, multiple_of, map, dry_run, force } =
        arguments;
    for path in from {
        words.extend(read_list(&path)?);
    }
    let mut resize = Resize::new();
    if let Some(multiple) = multiple_of {
        resize = resize.axis("vocab", multiple);
    }
    if let Some(map) = map {
        resize = resize.map(source::map(&map)?);
    }
    resize = if dry_run { resize.dry_run() } else { resize };
    resize = if force { resize.force() } else { resize };
    let init = match (like, init) {
        (Some(text), _) => Init::Like(text),
        (None, Start::Mean) => Init::Mean,
        (None, Start::Pieces) => Init::Pieces,
    };
    let request = AddTokens::new(words).init(init);
    let request = if special { request.special() } else { request };
    let (trial, trial_output) = (request.clone().resize(resize.clone().dry_run()), output.clone());
    let source = source::fetch_if(&source, move |outline| tokens::add_tokens(outline, &trial_output, &trial))?;
    let request = request.resize(resize.on_progress(progress::writing()));
    let report = tokens::add_tokens(source, &output, &request)?;
    // The progress bar is cleared with the request that holds it.
    drop(request);
    let verb = if dry_run { "would write" } else { "wrote" };
    let size = indicatif::HumanBytes(report.resize.bytes);
    terminal::print(format_args!("{report}\n{verb} {} ({size})", output.display()))
}
