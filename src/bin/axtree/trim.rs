//! `axtree trim`, and `axtree resize --mend-tokenizer`, which is a trim to a given list or number of token ids.

use std::path::{Path, PathBuf};

use axtree::checkpoint::{self, Change, Resize};
use axtree::tokens::{self, Trim};
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use serde_json::json;

use crate::failure::{CommandFailure, CommandResult};
use crate::output::{OutputArguments, take_warning_lines};
use crate::progress::{self, ByteProgressBar};
use crate::source;
use crate::terminal::{self, ReportFormat};
use crate::vocabulary::VocabularyArguments;

const AFTER_HELP: &str = "\
Special tokens, bytes and single characters are kept too, so that any other text can still be
encoded. Without --size and --min-count, the corpus is tokenized exactly as before. The tokenizer's
files and the token ids in the configs are updated.

Examples:
  axtree trim FacebookAI/xlm-roberta-base --corpus german.txt -o xlm-r-german
  axtree trim ./model --corpus train.jsonl test.jsonl --field text --size 16000 -o small
  zcat web.txt.gz | axtree trim ./model --corpus - --min-count 5 -o small";

/// Write a copy of a model that keeps only the tokens that a corpus uses
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, override_usage = "axtree trim <SRC> --corpus <FILE>... [OPTIONS] --output <OUT>")]
pub struct TrimArguments {
    #[arg(value_name = "SRC", help = source::FOLDER_HELP)]
    source: PathBuf,
    #[command(flatten)]
    output: OutputArguments,
    /// The corpus: plain text files, or JSON Lines files if --field is given; `-` is standard input
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    corpus: Vec<PathBuf>,
    /// The field of each JSON record that holds the text, such as text or messages.content; may be repeated
    #[arg(long, value_name = "NAME")]
    field: Vec<String>,
    /// Keep exactly N tokens: those that the corpus uses most
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    size: Option<usize>,
    /// Drop the tokens that occur fewer than N times in the corpus
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    min_count: u64,
    #[command(flatten)]
    vocabulary: VocabularyArguments,
}

impl TrimArguments {
    /// The request, without the options for writing the weights.
    fn request(&self) -> CommandResult<Trim> {
        let mut files = Vec::new();
        for path in &self.corpus {
            let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
            // Report a mistyped name now, and not after the model has been downloaded.
            path.metadata().map_err(|cause| CommandFailure::cannot_read(path, &cause))?;
            files.push(path.to_owned());
        }
        let mut request = Trim::new().corpus(files).min_count(self.min_count);
        for name in &self.field {
            request = request.field(name);
        }
        if let Some(size) = self.size {
            request = request.size(size);
        }
        Ok(request)
    }
}

pub fn run(arguments: &TrimArguments, format: ReportFormat) -> CommandResult {
    let (request, output) = (arguments.request()?, &arguments.output);
    let resize = arguments.vocabulary.add_to(output.request(), &arguments.source)?;

    // A corpus on standard input can be read only once, so this dry run only checks that the vocabulary can shrink.
    let vocabulary_axis = arguments.vocabulary.axis_name(&arguments.source)?;
    let dry_run = resize.clone().dry_run().cut_tokens().axis(&vocabulary_axis, Change::To(1));
    let output_path = output.path().to_owned();
    let source = source::fetch_after_dry_run(&arguments.source, move |headers| {
        checkpoint::resize(headers, &output_path, &dry_run)
    })?;

    let bar = ByteProgressBar::new();
    let request = request.on_progress(move |done, total| {
        bar.show("reading the corpus", done, total);
        Ok(())
    });
    trim_and_report(&source, output, request, resize, format)
}

/// Runs `axtree resize --mend-tokenizer`.
pub fn resize_with_tokenizer(
    source: &Path,
    output: &OutputArguments,
    resize: Resize,
    format: ReportFormat,
) -> CommandResult {
    let (dry_run, output_path) = (Trim::new().resize(resize.clone().dry_run()), output.path().to_owned());
    let source = source::fetch_after_dry_run(source, move |headers| tokens::trim(headers, &output_path, &dry_run))?;
    trim_and_report(&source, output, Trim::new(), resize, format)
}

fn trim_and_report(
    source: &Path,
    output: &OutputArguments,
    request: Trim,
    resize: Resize,
    format: ReportFormat,
) -> CommandResult {
    let request = request.resize(resize.on_progress(progress::while_writing()));
    let mut report = tokens::trim(source, output.path(), &request)?;
    // The request owns the progress bars, so dropping it clears them before the report is printed.
    drop(request);

    match format {
        ReportFormat::Text => {
            let warnings = take_warning_lines(&mut report.resize);
            terminal::print(&report)?;
            warnings.iter().for_each(terminal::print_to_stderr);
            let saved_bytes = report.old_bytes.saturating_sub(report.resize.bytes);
            let percent = 100.0 * saved_bytes as f64 / report.old_bytes.max(1) as f64;
            let summary = output.summary(report.resize.bytes);
            terminal::print(format_args!("{summary}, which saves {} or {percent:.0}%", HumanBytes(saved_bytes)))?;
        }
        ReportFormat::Json => {
            let extra_keys = json!({
                "old_bytes": report.old_bytes,
                "old_token_count": report.old_tokens,
                "corpus_tokens": report.corpus.map(|length| json!({ "old": length.old, "new": length.new })),
                "tokenizer_files": report.files,
                "kept_ids": report.kept,
            });
            output.print_json(report.resize, extra_keys)?;
        }
    }
    Ok(())
}
