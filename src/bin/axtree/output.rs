//! What the subcommands that write a checkpoint share: the options for the output, and the common part of the report.

use std::io;
use std::path::{Path, PathBuf};

use axtree::checkpoint::{Resize, ResizeReport};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{json, terminal};

/// The output of a dry run without `-o`. The library checks an output even in a dry run, and this one passes: nothing
/// can exist at this path, and its file system reports no size, so the check for free space is skipped.
const NO_OUTPUT: &str = "/proc/axtree-dry-run";

#[derive(clap::Args)]
#[group(skip)]
pub struct OutputArguments {
    /// The folder to write, or the file to write if the source is one file
    #[arg(short, long, value_name = "OUT", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Run all checks and print the report, but write nothing; -o is then optional
    #[arg(long)]
    pub dry_run: bool,
    /// Replace an earlier checkpoint at OUT
    #[arg(long)]
    pub force: bool,
}

impl OutputArguments {
    /// The output to pass to the library.
    pub fn path(&self) -> &Path {
        self.output.as_deref().unwrap_or(Path::new(NO_OUTPUT))
    }

    /// An empty request, with `--dry-run` and `--force` applied.
    pub fn request(&self) -> Resize {
        let mut request = Resize::new();
        if self.dry_run {
            request = request.dry_run();
        }
        if self.force {
            request = request.force();
        }
        request
    }

    /// The last line of the text report, such as "wrote out (1.50 MiB)".
    pub fn summary(&self, bytes: u64) -> String {
        let verb = if self.dry_run { "would write" } else { "wrote" };
        match &self.output {
            Some(output) => format!("{verb} {} ({})", output.display(), HumanBytes(bytes)),
            None => format!("{verb} {}", HumanBytes(bytes)),
        }
    }

    /// Prints the text report of a subcommand that has nothing to add to `report`.
    pub fn print_text(&self, mut report: ResizeReport) -> io::Result<()> {
        let warnings = take_warning_lines(&mut report);
        terminal::print(&report)?;
        warnings.iter().for_each(terminal::print_to_stderr);
        terminal::print(self.summary(report.bytes))
    }

    /// Prints the JSON report, with the subcommand's `extra_keys` after the common ones.
    pub fn print_json(&self, mut report: ResizeReport, extra_keys: Value) -> io::Result<()> {
        let common_keys = self.common_keys(&report);
        take_warning_lines(&mut report).iter().for_each(terminal::print_to_stderr);
        json::print(json::merge(common_keys, extra_keys))
    }

    fn common_keys(&self, report: &ResizeReport) -> Value {
        let axes = report
            .axes
            .iter()
            .map(|axis| json!({ "name": axis.name, "old": axis.old, "new": axis.new, "changed": axis.changed }));
        let settings = report.settings.iter().map(|setting| {
            let [old, new] = [&setting.old, &setting.new].map(|text| json::setting_value(text.as_deref()));
            json!({ "file": setting.file, "key": setting.key, "old": old, "new": new })
        });
        let warnings = report.warnings.iter().map(|message| {
            let impact = report.impacts.iter().find(|impact| impact.warning == *message);
            json::warning(message, impact)
        });
        json!({
            "output": self.output.as_deref().map(Path::to_string_lossy),
            "dry_run": self.dry_run,
            "bytes": report.bytes,
            "axes": axes.collect::<Value>(),
            "changed_tensors": report.changed,
            "added_tensors": report.added,
            "removed_tensors": report.removed,
            "settings": settings.collect::<Value>(),
            "left_out": report.left_out,
            "notes": report.notes,
            "warnings": warnings.collect::<Value>(),
        })
    }
}

/// Removes the warnings from `report`, so that it prints without them, and returns their lines for standard error.
pub fn take_warning_lines(report: &mut ResizeReport) -> Vec<String> {
    let mut only_warnings = ResizeReport::default();
    only_warnings.warnings = std::mem::take(&mut report.warnings);
    only_warnings.impacts = std::mem::take(&mut report.impacts);
    only_warnings.to_string().lines().map(String::from).collect()
}
