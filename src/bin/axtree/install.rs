//! `axtree install`.

use axtree::devices::Platform;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use crate::failure::CommandResult;
use crate::json;
use crate::terminal::{self, ReportFormat};

/// Install XLA's plugin for a platform into axtree's cache, using pip or uv, or repair a damaged one
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  axtree install cuda\n  axtree install cuda --compile-only")]
pub struct InstallArguments {
    /// The platform. For cuda, the version is chosen to match the driver; the tpu plugin has Google's own licence terms
    #[arg(value_parser = PossibleValuesParser::new(["cpu", "cuda", "tpu"]).try_map(|name| name.parse::<Platform>()))]
    platform: Platform,
    /// Leave out the large libraries that are needed only to run programs; the rest is enough for `doctor --compile-for`
    #[arg(long)]
    compile_only: bool,
}

pub fn run(&InstallArguments { platform, compile_only }: &InstallArguments, format: ReportFormat) -> CommandResult {
    let library = if compile_only { platform.install_compiler()? } else { platform.install()? };
    match format {
        ReportFormat::Text => terminal::print(library.display())?,
        ReportFormat::Json => {
            json::print(json!({ "platform": platform.to_string(), "library": library.to_string_lossy() }))?;
        }
    }
    Ok(())
}
