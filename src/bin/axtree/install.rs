//! `axtree install`.

use axtree::Result;
use axtree::devices::Platform;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  axtree install cuda\n  axtree install cuda --compile-only")]
pub struct Arguments {
    /// The platform. For cuda, the version follows the driver's; tpu is under Google's own terms
    #[arg(value_parser = PossibleValuesParser::new(["cpu", "cuda", "tpu"]).try_map(|name| name.parse::<Platform>()))]
    platform: Platform,
    /// Leave out the large libraries that only running needs; enough for `doctor --compile-for`
    #[arg(long)]
    compile_only: bool,
}

pub fn run(&Arguments { platform, compile_only }: &Arguments) -> Result<()> {
    let library = if compile_only { platform.install_compiler()? } else { platform.install()? };
    terminal::print(library.display())
}
