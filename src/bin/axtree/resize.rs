//! `axtree resize`.

use std::path::PathBuf;

use axtree::checkpoint::{self, FillRule, Ranking, Resize};
use clap::{ArgGroup, ValueEnum};
use serde_json::json;

use crate::changes::{self, AxisArgument};
use crate::failure::CommandResult;
use crate::labels::LabelArguments;
use crate::output::OutputArguments;
use crate::rope::RopeArguments;
use crate::terminal::ReportFormat;
use crate::{progress, source, trim};

const AFTER_HELP: &str = "\
The usual axes are vocab, position, layer, mlp, label, head and embed; `axtree inspect` shows those
of a model. Without --fill, growing an axis leaves the model's outputs for old inputs unchanged.
Where that is not possible, a warning says so; `axtree models` lists those cases.

Examples:
  axtree resize distilbert/distilgpt2 --multiple-of vocab=64 -o padded
  axtree resize FacebookAI/roberta-base --axis position=2048 -o long
  axtree resize ./model --axis layer=+2 --axis mlp=4096 -o larger
  axtree resize ./model --axis embed=720 --insert layer=9,19 -o grown
  axtree resize ./model --axis mlp=-256 --by magnitude -o pruned
  axtree resize ./model --keep layer=0,2,4-5 --dry-run";

/// Write a copy of a checkpoint with some of its axes grown or shrunk
#[derive(clap::Args)]
#[command(
    after_help = AFTER_HELP,
    override_usage = "axtree resize [OPTIONS] <SRC> --output <OUT>",
    group(ArgGroup::new("changes").required(true).multiple(true))
)]
pub struct ResizeArguments {
    #[arg(value_name = "SRC", help = source::HELP)]
    source: PathBuf,
    #[command(flatten)]
    output: OutputArguments,
    /// Set the size of an axis, or grow or shrink it by N; shrinking keeps the first entries
    #[arg(long, group = "changes", value_name = "NAME=SIZE|+N|-N", value_parser = changes::parse_size)]
    axis: Vec<AxisArgument>,
    /// Grow an axis to the next multiple of N, after any other change to it
    #[arg(long, group = "changes", value_name = "NAME=N", value_parser = changes::parse_multiple)]
    multiple_of: Vec<AxisArgument>,
    /// Keep only these entries of an axis, in this order, counting from 0; a file can hold a long list, or a list for
    /// each layer
    #[arg(long, group = "changes", value_name = "NAME=0,2,4-7|@FILE", value_parser = changes::parse_keep)]
    keep: Vec<AxisArgument>,
    /// Insert a new layer, which starts as the identity, after each of these layers
    #[arg(long, group = "changes", value_name = "NAME=9,19", value_parser = changes::parse_insert)]
    insert: Vec<AxisArgument>,
    /// When mlp, head or expert shrinks, rank its entries in each layer and keep the best, instead of the first
    #[arg(long, value_name = "HOW")]
    by: Option<RankingChoice>,
    /// Route each token to this many experts
    #[arg(long, group = "changes", value_name = "N")]
    top_k: Option<usize>,
    #[command(flatten)]
    labels: LabelArguments,
    #[command(flatten)]
    rope: RopeArguments,
    /// Initialize all new entries in this way, instead of each axis's default
    #[arg(long)]
    fill: Option<FillChoice>,
    /// The seed for the random values of new entries
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[arg(long, value_name = "FILE", help = source::MAP_HELP)]
    map: Option<PathBuf>,
    /// Allow removing or renumbering token ids that the tokenizer or a config uses, without updating those files
    #[arg(long)]
    cut_tokens: bool,
    /// When vocab shrinks, update the tokenizer and the configs to match, and also keep the tokens that they need
    #[arg(long, conflicts_with = "cut_tokens")]
    mend_tokenizer: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum FillChoice {
    /// The mean of the old entries
    Mean,
    /// Random values with the mean and standard deviation of the old entries
    Normal,
    /// Zeros
    Zeros,
    /// The old entries, repeated from the first
    Copy,
    /// Resample the whole axis linearly
    Interpolate,
}

#[derive(Clone, Copy, ValueEnum)]
enum RankingChoice {
    /// Keep the entries with the largest input and output weights
    Magnitude,
}

impl ResizeArguments {
    fn request(&self) -> CommandResult<Resize> {
        let mut request = self.output.request().seed(self.seed);
        for argument in self.axis.iter().chain(&self.keep).chain(&self.insert).chain(&self.multiple_of) {
            request = request.axis(&argument.name, argument.change.clone());
        }
        request = self.labels.add_to(request);
        request = self.rope.add_to(request);
        if let Some(fill) = self.fill {
            request = request.fill(match fill {
                FillChoice::Mean => FillRule::Mean,
                FillChoice::Normal => FillRule::Normal,
                FillChoice::Zeros => FillRule::Zeros,
                FillChoice::Copy => FillRule::Copy,
                FillChoice::Interpolate => FillRule::Interpolate,
            });
        }
        if let Some(RankingChoice::Magnitude) = self.by {
            request = request.by(Ranking::Magnitude);
        }
        if let Some(experts) = self.top_k {
            request = request.top_k(experts);
        }
        if let Some(map) = &self.map {
            request = request.map(source::read_map(map)?);
        }
        if self.cut_tokens {
            request = request.cut_tokens();
        }
        Ok(request)
    }
}

pub fn run(arguments: &ResizeArguments, format: ReportFormat) -> CommandResult {
    let (request, output) = (arguments.request()?, &arguments.output);
    if arguments.mend_tokenizer {
        return trim::resize_with_tokenizer(&arguments.source, output, request, format);
    }
    let (dry_run, output_path) = (request.clone().headers_only(), output.path().to_owned());
    let source = source::fetch_after_dry_run(&arguments.source, move |headers| {
        checkpoint::resize(headers, &output_path, &dry_run)
    })?;
    let report = checkpoint::resize(source, output.path(), &request.on_progress(progress::while_writing()))?;
    match format {
        ReportFormat::Text => output.print_text(report)?,
        ReportFormat::Json => output.print_json(report, json!({}))?,
    }
    Ok(())
}
