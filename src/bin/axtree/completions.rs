//! `axtree completions`.

use serde_json::json;

use crate::failure::CommandResult;
use crate::json;
use crate::terminal::{self, ReportFormat};

/// Print a script that makes a shell complete axtree's commands and options
#[derive(clap::Args)]
#[command(after_help = "Example:\n  axtree completions bash > ~/.local/share/bash-completion/completions/axtree")]
pub struct CompletionsArguments {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

/// `command` is the definition of the whole command line.
pub fn run(arguments: &CompletionsArguments, mut command: clap::Command, format: ReportFormat) -> CommandResult {
    let mut bytes = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "axtree", &mut bytes);
    let script = String::from_utf8_lossy(&bytes);
    match format {
        ReportFormat::Text => terminal::print(script.trim_end())?,
        ReportFormat::Json => json::print(json!({ "shell": arguments.shell.to_string(), "script": script }))?,
    }
    Ok(())
}
