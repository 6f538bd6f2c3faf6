//! The options that `add-tokens` and `trim` share.

use std::path::{Path, PathBuf};

use axtree::Result;
use axtree::checkpoint::{AxisMap, Resize};

use crate::changes::{self, AxisArgument};
use crate::failure::{CommandFailure, CommandResult};
use crate::source;

/// The role of the vocabulary axis, and also its name in every built-in map.
const VOCAB: &str = "vocab";

#[derive(clap::Args)]
#[group(skip)]
pub struct VocabularyArguments {
    /// Afterwards, pad the vocabulary to a multiple of N
    #[arg(long, value_name = "[vocab=]N", value_parser = parse_multiple)]
    multiple_of: Option<AxisArgument>,
    #[arg(long, value_name = "FILE", help = source::MAP_HELP)]
    map: Option<PathBuf>,
}

/// Parses `NAME=N`, or `N` alone, which means `vocab=N`.
fn parse_multiple(text: &str) -> Result<AxisArgument, String> {
    if text.contains('=') { changes::parse_multiple(text) } else { changes::parse_multiple(&format!("{VOCAB}={text}")) }
}

impl VocabularyArguments {
    /// Adds the padding and the axis map to `request`, which is for the model at `source`.
    pub fn add_to(&self, mut request: Resize, source: &Path) -> CommandResult<Resize> {
        if let Some(AxisArgument { name, change }) = &self.multiple_of {
            let axis = self.axis_name(source)?;
            if name != VOCAB && *name != axis {
                return Err(CommandFailure::usage(format_args!(
                    "--multiple-of names the axis `{}`, but this command pads only {}; use `axtree resize` for other axes",
                    name.escape_debug(),
                    axis.escape_debug()
                )));
            }
            request = request.axis(&axis, change.clone());
        }
        if let Some(map) = self.read_map()? {
            request = request.map(map);
        }
        Ok(request)
    }

    fn read_map(&self) -> Result<Option<AxisMap>> {
        self.map.as_deref().map(source::read_map).transpose()
    }

    /// The name of the vocabulary axis of `source`. It is `vocab`, unless a map given with `--map` names it otherwise.
    pub fn axis_name(&self, source: &Path) -> Result<String> {
        let Some(map) = self.read_map()? else { return Ok(VOCAB.into()) };
        let summary = axtree::hub::inspect(source, Some(&map))?;
        // A name with a dot belongs to another component of the model, such as its vision tower.
        let is_main_vocabulary = |name: &&str| summary.role(name) == Some(VOCAB) && !name.contains('.');
        let candidates: Vec<&str> = summary.axes.iter().map(|axis| axis.name()).filter(is_main_vocabulary).collect();
        Ok(match candidates.first() {
            Some(name) if !candidates.contains(&VOCAB) => (*name).into(),
            _ => VOCAB.into(),
        })
    }
}
