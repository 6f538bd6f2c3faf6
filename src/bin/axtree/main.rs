//! The `axtree` command. It parses arguments and prints reports; the library does the work.

mod add_tokens;
mod changes;
mod completions;
mod diff;
mod doctor;
mod entries;
mod failure;
mod inspect;
mod install;
mod json;
mod labels;
mod limits;
mod logged;
mod merge_adapter;
mod models;
mod output;
mod progress;
mod resize;
mod rope;
mod source;
mod terminal;
mod trim;
mod vocabulary;

use std::process::ExitCode;

use axtree::devices::{Config, Platform};
use clap::{CommandFactory, Parser, Subcommand};

use crate::failure::{CommandFailure, CommandResult};
use crate::terminal::ReportFormat;

/// Inspect, resize and compare model checkpoints
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct CommandLine {
    #[command(subcommand)]
    action: CommandAction,
    /// Print the full report, or the error, as one JSON object
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum CommandAction {
    Inspect(inspect::InspectArguments),
    Resize(resize::ResizeArguments),
    AddTokens(add_tokens::AddTokensArguments),
    Trim(trim::TrimArguments),
    MergeAdapter(merge_adapter::MergeAdapterArguments),
    Diff(diff::DiffArguments),
    Models(models::ModelsArguments),
    Doctor(doctor::DoctorArguments),
    Install(install::InstallArguments),
    Completions(completions::CompletionsArguments),
}

/// Work on checkpoints is limited by the disk, so it is not worth starting CUDA or locking a TPU for it.
fn use_cpu_by_default() -> axtree::Result<()> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if is_set("AXTREE_PLATFORM") || is_set("AXTREE_PLUGIN") {
        Ok(())
    } else {
        Config::new().platform(Platform::Cpu).apply()
    }
}

fn run(action: CommandAction, format: ReportFormat) -> CommandResult {
    if !matches!(action, CommandAction::Doctor(_)) {
        use_cpu_by_default()?;
    }
    match action {
        CommandAction::Inspect(arguments) => inspect::run(&arguments, format),
        CommandAction::Resize(arguments) => resize::run(&arguments, format),
        CommandAction::AddTokens(arguments) => add_tokens::run(&arguments, format),
        CommandAction::Trim(arguments) => trim::run(&arguments, format),
        CommandAction::MergeAdapter(arguments) => merge_adapter::run(&arguments, format),
        CommandAction::Diff(arguments) => diff::run(&arguments, format),
        CommandAction::Models(arguments) => models::run(&arguments, format),
        CommandAction::Doctor(arguments) => doctor::run(&arguments, format),
        CommandAction::Install(arguments) => install::run(&arguments, format),
        CommandAction::Completions(arguments) => completions::run(&arguments, CommandLine::command(), format),
    }
}

/// Ends a run whose arguments did not parse. clap reports `--help` and `--version` in this way too.
fn exit_without_running(error: &clap::Error) -> ExitCode {
    // The arguments could not be parsed, so look for the flag itself. After `--` it would be a value.
    let mut options = std::env::args_os().skip(1).take_while(|argument| argument != "--");
    if !error.use_stderr() || !options.any(|argument| argument == "--json") {
        error.exit();
    }
    let text = error.to_string();
    let first_paragraph = text.split("\n\n").next().unwrap_or_default();
    CommandFailure::usage(first_paragraph.trim_start_matches("error: ").trim_end()).report(ReportFormat::Json)
}

fn main() -> ExitCode {
    let CommandLine { action, json } = match CommandLine::try_parse() {
        Ok(command_line) => command_line,
        Err(error) => return exit_without_running(&error),
    };
    let format = if json { ReportFormat::Json } else { ReportFormat::Text };
    limits::explain_aborts(format);
    if json {
        logged::collect_warnings();
    }
    match run(action, format) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(format),
    }
}
