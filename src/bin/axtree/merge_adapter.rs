//! `axtree merge-adapter`.

use std::path::PathBuf;

use axtree::checkpoint::{self, MergeOptions};
use serde_json::json;

use crate::failure::CommandResult;
use crate::output::OutputArguments;
use crate::terminal::ReportFormat;
use crate::{progress, source};

const AFTER_HELP: &str = "\
The merged model computes what peft computes with the adapter loaded. If the adapter has embeddings
of another size, the vocabulary gets that size. If it has a tokenizer, that replaces the base's.

Example:
  axtree merge-adapter HuggingFaceTB/SmolLM2-135M-Instruct ./adapter -o merged";

/// Write a copy of a model with a LoRA or DoRA adapter merged into it
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, override_usage = "axtree merge-adapter [OPTIONS] <BASE> <ADAPTER> --output <OUT>")]
pub struct MergeAdapterArguments {
    /// The model that the adapter was trained on: a folder or a hub id
    base: PathBuf,
    /// The adapter, as peft saves it: a folder or a hub id
    adapter: PathBuf,
    #[command(flatten)]
    output: OutputArguments,
    /// Name the base model's axes with this axis map: a TOML file, or the model type of a built-in map
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
}

pub fn run(arguments: &MergeAdapterArguments, format: ReportFormat) -> CommandResult {
    let output = &arguments.output;
    let mut options = MergeOptions::new();
    if let Some(map) = &arguments.map {
        options = options.map(source::read_map(map)?);
    }
    if output.force {
        options = options.force();
    }
    if output.dry_run {
        options = options.dry_run();
    }

    let adapter = source::fetch(&arguments.adapter)?;
    let base = {
        let (adapter, output_path, dry_run) = (adapter.clone(), output.path().to_owned(), options.clone().dry_run());
        source::fetch_after_dry_run(&arguments.base, move |headers| {
            checkpoint::merge_adapter(headers, &adapter, &output_path, &dry_run)
        })?
    };
    let report =
        checkpoint::merge_adapter(base, adapter, output.path(), &options.on_progress(progress::while_writing()))?;
    match format {
        ReportFormat::Text => output.print_text(report)?,
        ReportFormat::Json => output.print_json(report, json!({}))?,
    }
    Ok(())
}
