//! `axtree add-tokens`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use axtree::tokens::{self, AddTokens, Init, RoundTripFailure, TokenRole};
use axtree::{Error, Result};
use clap::{ArgGroup, ValueEnum};

use crate::vocabulary::Writing;
use crate::{progress, source, terminal};

const EXAMPLES: &str = "\
New tokens take the model's padding rows first, and vocab grows only as far as needed. Words that
are already one token, duplicates and blank lines are skipped and reported.

Examples:
  axtree add-tokens distilbert/distilgpt2 '<tool>' '</tool>' --special -o with-tools
  axtree add-tokens ./model --from terms.txt --init pieces --multiple-of vocab=64 -o with-terms
  axtree add-tokens ./model '<rex>' --like ' a small dog' -o with-rex
  axtree add-tokens ./model kubernetes Größe --words --init pieces -o with-words
  axtree add-tokens ./model --role 'pad=<pad>' -o with-padding";

/// Write a copy of a model whose tokenizer and weights have more tokens
#[derive(clap::Args)]
#[command(
    after_help = EXAMPLES,
    override_usage = "axtree add-tokens [OPTIONS] <SRC> [TOKEN]... --output <OUT>",
    group(ArgGroup::new("given").required(true).multiple(true))
)]
pub struct Arguments {
    /// A model folder, or a hub id such as owner/name or owner/name@revision
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The tokens, exactly as written; put `--` before any that start with a hyphen
    #[arg(group = "given", value_name = "TOKEN")]
    tokens: Vec<String>,
    /// The folder to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Read more tokens from a file, one on each line, which may go on with a tab and a text to start like; `-` is
    /// standard input
    #[arg(long, group = "given", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Make them special tokens, which decoding can leave out
    #[arg(long)]
    special: bool,
    /// Put them into the tokenizer's own model, so that spaces and bytes work as for any other word
    #[arg(long, conflicts_with = "special")]
    words: bool,
    /// Make a token, new or old, the one for pad, eos, bos, mask or unk, in the tokenizer and the configs
    #[arg(long, group = "given", value_name = "ROLE=TOKEN", value_parser = role)]
    role: Vec<(TokenRole, String)>,
    /// Where the new rows start
    #[arg(long, default_value = "mean")]
    init: Start,
    /// Start the new rows at the mean of this text's pieces
    #[arg(long, value_name = "TEXT", conflicts_with = "init")]
    like: Option<String>,
    #[command(flatten)]
    writing: Writing,
}

#[derive(Clone, Copy, ValueEnum)]
enum Start {
    /// At the mean of the old tokens
    Mean,
    /// At the mean of the pieces that each token's text had
    Pieces,
}

fn role(text: &str) -> Result<(TokenRole, String), String> {
    const ROLES: [TokenRole; 5] = [TokenRole::Pad, TokenRole::Eos, TokenRole::Bos, TokenRole::Mask, TokenRole::Unk];
    let (name, token) = text.split_once('=').ok_or("expected a role, `=` and a token, as in 'pad=<pad>'")?;
    let role = ROLES.into_iter().find(|role| role.name() == name.trim().trim_end_matches("_token"));
    Ok((role.ok_or("the roles are pad, eos, bos, mask and unk")?, token.into()))
}

fn read_list(path: &Path) -> Result<Vec<(String, Option<String>)>> {
    let mut bytes = Vec::new();
    let read = match path == "-" {
        true => io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    let failed = |cause: &dyn std::fmt::Display| Error::other(format!("cannot read {}: {cause}", path.display()));
    read.map_err(|cause| failed(&cause))?;
    axtree::__private::parse_list_with_texts(&bytes).map_err(|cause| failed(&cause))
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { source, tokens, output, from, special, words, role, init, like, writing } = arguments;
    let mut entries: Vec<_> = tokens.into_iter().map(|token| (token, None)).collect();
    for path in from {
        entries.extend(read_list(&path)?);
    }
    let resize = writing.request(&source)?;
    let init = match (like, init) {
        (Some(text), _) => Init::Like(text),
        (None, Start::Mean) => Init::Mean,
        (None, Start::Pieces) => Init::Pieces,
    };
    let mut request = AddTokens::new(entries.iter().map(|entry| &entry.0)).init(init);
    for (token, text) in entries.iter().filter_map(|(token, text)| Some((token, text.as_ref()?))) {
        request = request.like(token, text);
    }
    request = role.iter().fold(request, |request, (role, token)| request.role(*role, token));
    request = if special { request.special() } else { request };
    request = if words { request.words() } else { request };
    let (trial, trial_output) = (request.clone().resize(resize.clone().dry_run()), output.clone());
    let source = source::fetch_if(&source, move |outline| tokens::add_tokens(outline, &trial_output, &trial))?;
    let request = request.resize(resize.on_progress(progress::writing()));
    let report = tokens::add_tokens(source, &output, &request)?;
    // The progress bar is cleared with the request that holds it.
    drop(request);
    terminal::print(&report)?;
    let is_word = |damage: &RoundTripFailure| role.iter().all(|role| role.1 != damage.token);
    if !special && !words && report.damaged.iter().any(is_word) {
        terminal::print("note: --words adds ordinary words without such damage")?;
    }
    let verb = if writing.dry_run { "would write" } else { "wrote" };
    terminal::print(format_args!("{verb} {} ({})", output.display(), indicatif::HumanBytes(report.resize.bytes)))
}
