//! `axtree add-tokens`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use axtree::tokens::{self, AddTokens, AddTokensReport, Init, NewToken, SkipReason, Skipped, TokenRole};
use clap::{ArgGroup, ValueEnum};
use serde_json::{Value, json};

use crate::failure::{CommandFailure, CommandResult};
use crate::output::{OutputArguments, take_warning_lines};
use crate::terminal::{self, ReportFormat};
use crate::vocabulary::VocabularyArguments;
use crate::{progress, source};

const AFTER_HELP: &str = "\
New tokens first use the spare rows of a padded embedding, and vocab grows only as far as needed.
Duplicates, blank lines and words that are already one token are skipped, and the report lists them.

Examples:
  axtree add-tokens distilbert/distilgpt2 '<tool>' '</tool>' --special -o with-tools
  axtree add-tokens ./model --from terms.txt --init pieces --multiple-of vocab=64 -o with-terms
  axtree add-tokens ./model '<rex>' --like ' a small dog' -o with-rex
  axtree add-tokens ./model kubernetes Größe --words --init pieces -o with-words
  axtree add-tokens ./model --role 'pad=<pad>' -o with-padding";

/// Write a copy of a model with new tokens in its tokenizer and its weights
#[derive(clap::Args)]
#[command(
    after_help = AFTER_HELP,
    override_usage = "axtree add-tokens [OPTIONS] <SRC> [TOKEN]... --output <OUT>",
    group(ArgGroup::new("new_tokens").required(true).multiple(true))
)]
pub struct AddTokensArguments {
    #[arg(value_name = "SRC", help = source::FOLDER_HELP)]
    source: PathBuf,
    /// The tokens to add, exactly as written; put `--` before any that start with a hyphen
    #[arg(group = "new_tokens", value_name = "TOKEN")]
    tokens: Vec<String>,
    #[command(flatten)]
    output: OutputArguments,
    /// Read more tokens from a file, one per line; `-` is standard input. After a tab, a line can give a text to
    /// initialize its token from, as --like does
    #[arg(long, group = "new_tokens", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Add them as special tokens, which decoding can skip
    #[arg(long)]
    special: bool,
    /// Add them to the tokenizer's model instead of its list of added tokens, so that spaces and bytes are handled as
    /// for any other word
    #[arg(long, conflicts_with = "special")]
    words: bool,
    /// Make a new or existing token the pad, eos, bos, mask or unk token, in the tokenizer and the configs
    #[arg(long, group = "new_tokens", value_name = "ROLE=TOKEN", value_parser = parse_role)]
    role: Vec<RoleArgument>,
    /// How to initialize the rows of the new tokens
    #[arg(long, default_value = "mean")]
    init: InitChoice,
    /// Initialize the new rows to the mean of the rows of this text's tokens
    #[arg(long, value_name = "TEXT", conflicts_with = "init")]
    like: Option<String>,
    #[command(flatten)]
    vocabulary: VocabularyArguments,
}

#[derive(Clone, Copy, ValueEnum)]
enum InitChoice {
    /// The mean of the rows of all old tokens
    Mean,
    /// The mean of the rows of the tokens that the new token's text was split into before
    Pieces,
}

/// A parsed `ROLE=TOKEN`.
#[derive(Clone)]
struct RoleArgument {
    role: TokenRole,
    token: String,
}

fn parse_role(text: &str) -> Result<RoleArgument, String> {
    const ROLES: [TokenRole; 5] = [TokenRole::Pad, TokenRole::Eos, TokenRole::Bos, TokenRole::Mask, TokenRole::Unk];
    let (name, token) = text.split_once('=').ok_or("expected a role, `=` and a token, as in 'pad=<pad>'")?;
    // transformers calls the roles `pad_token` and so on.
    let short_name = name.trim().trim_end_matches("_token");
    match ROLES.into_iter().find(|role| role.name() == short_name) {
        Some(role) => Ok(RoleArgument { role, token: token.into() }),
        None => Err(format!("unknown role `{}`; the roles are pad, eos, bos, mask and unk", name.escape_debug())),
    }
}

/// Reads the tokens in a file, each with the text to initialize it from if its line has one.
fn read_token_list(path: &Path) -> CommandResult<Vec<(String, Option<String>)>> {
    let bytes = if path == "-" {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(path)
    };
    let bytes = bytes.map_err(|cause| CommandFailure::cannot_read(path, &cause))?;
    axtree::__private::parse_list_with_texts(&bytes)
        .map_err(|error| CommandFailure::from(error).context(format_args!("cannot read {}", path.display())))
}

/// A warning if the `entries` of a file look like the rows of a table, such as a list of words with their counts.
fn table_warning(path: &Path, entries: &[(String, Option<String>)]) -> Option<String> {
    let texts = || entries.iter().filter_map(|(_, text)| text.as_deref());
    let numbers = texts().filter(|text| text.trim().parse::<f64>().is_ok()).count();
    let is_csv = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
    let effect = if numbers > 0 && 2 * numbers >= texts().count() {
        "has numbers after its tabs, and each token is initialized from the text after its tab"
    } else if is_csv && entries.iter().any(|(token, _)| token.contains(',')) {
        "has commas, but each whole line is taken as one token"
    } else {
        return None;
    };
    Some(format!("{} {effect}; if the file is a table, keep only its column of tokens", path.display()))
}

/// A warning if a token on the command line is the name of a file, which suggests that `--from` was forgotten.
fn file_name_warning(token: &str) -> Option<String> {
    let path = Path::new(token);
    (path.extension().is_some() && path.is_file())
        .then(|| format!("`{token}` is taken as a token; to add the tokens in that file, pass `--from {token}`"))
}

impl AddTokensArguments {
    /// The request, without the options for writing the weights, and warnings about likely mistakes in its tokens.
    fn request(&self) -> CommandResult<(AddTokens, Vec<String>)> {
        let mut entries: Vec<_> = self.tokens.iter().map(|token| (token.clone(), None)).collect();
        let mut warnings: Vec<_> = self.tokens.iter().filter_map(|token| file_name_warning(token)).collect();
        for path in &self.from {
            let listed = read_token_list(path)?;
            warnings.extend(table_warning(path, &listed));
            entries.extend(listed);
        }
        let init = match (&self.like, self.init) {
            (Some(text), _) => Init::Like(text.clone()),
            (None, InitChoice::Mean) => Init::Mean,
            (None, InitChoice::Pieces) => Init::Pieces,
        };
        let mut request = AddTokens::new(entries.iter().map(|(token, _)| token)).init(init);
        for (token, text) in &entries {
            if let Some(text) = text {
                request = request.like(token, text);
            }
        }
        for RoleArgument { role, token } in &self.role {
            request = request.role(*role, token);
        }
        if self.special {
            request = request.special();
        }
        if self.words {
            request = request.words();
        }
        Ok((request, warnings))
    }

    /// Whether a token that does not survive encoding and decoding could have been added with `--words` instead.
    fn would_gain_from_words(&self, report: &AddTokensReport) -> bool {
        let has_role = |token: &str| self.role.iter().any(|argument| argument.token == token);
        !self.special && !self.words && report.damaged.iter().any(|failure| !has_role(&failure.token))
    }
}

pub fn run(arguments: &AddTokensArguments, format: ReportFormat) -> CommandResult {
    let (request, list_warnings) = arguments.request()?;
    let output = &arguments.output;
    let resize = arguments.vocabulary.add_to(output.request(), &arguments.source)?;
    let (dry_run, output_path) = (request.clone().resize(resize.clone().dry_run()), output.path().to_owned());
    let source = source::fetch_after_dry_run(&arguments.source, move |headers| {
        tokens::add_tokens(headers, &output_path, &dry_run)
    })?;

    let request = request.resize(resize.on_progress(progress::while_writing()));
    let mut report = tokens::add_tokens(source, output.path(), &request)?;
    // The request owns the progress bar, so dropping it clears the bar before the report is printed.
    drop(request);
    report.resize.warnings.extend(list_warnings);
    if arguments.would_gain_from_words(&report) {
        report.resize.notes.push("--words adds ordinary words so that encoding and decoding leaves them intact".into());
    }

    match format {
        ReportFormat::Text => {
            let warnings = take_warning_lines(&mut report.resize);
            terminal::print(&report)?;
            warnings.iter().for_each(terminal::print_to_stderr);
            terminal::print(output.summary(report.resize.bytes))?;
        }
        ReportFormat::Json => {
            let extra_keys = token_keys(&report);
            output.print_json(report.resize, extra_keys)?;
        }
    }
    Ok(())
}

/// The keys that the JSON report has in addition to those of `axtree resize`.
fn token_keys(report: &AddTokensReport) -> Value {
    let token_json = |token: &NewToken| json!({ "text": token.text, "id": token.id, "pieces": token.pieces });
    let round_trip_failures = report
        .damaged
        .iter()
        .map(|failure| json!({ "token": failure.token, "text": failure.text, "decoded": failure.decoded }));
    json!({
        "added_tokens": report.added.iter().map(token_json).collect::<Value>(),
        "intermediate_tokens": report.parts.iter().map(token_json).collect::<Value>(),
        "skipped_tokens": report.skipped.iter().map(skipped_json).collect::<Value>(),
        "round_trip_failures": round_trip_failures.collect::<Value>(),
        "tokenizer_files": report.files,
    })
}

fn skipped_json(skipped: &Skipped) -> Value {
    let (reason, id) = match skipped.reason {
        SkipReason::Blank => ("blank", None),
        SkipReason::Duplicate => ("duplicate", None),
        SkipReason::OneToken(id) => ("already_a_token", Some(id)),
        SkipReason::Piece(id) => ("already_a_piece", Some(id)),
        SkipReason::Cut(_) => ("not_one_word", None),
        _ => ("other", None),
    };
    json!({ "text": skipped.text, "reason": reason, "id": id })
}
