//! `axtree doctor`.

mod attention;
mod compile_for;
mod round_trip;
mod samples;

use axtree::devices::{Device, Report};
use axtree::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use self::round_trip::TransferSpeeds;
use crate::failure::{CommandFailure, CommandResult};
use crate::json;
use crate::terminal::{self, ReportFormat};

/// Show the hardware, XLA's plugin and the devices, and check that they work
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  axtree doctor\n  axtree doctor --compile-for tpu:v5e:2x2")]
pub struct DoctorArguments {
    /// Also compare fused attention with the unfused form; on a GPU this is always done
    #[arg(long)]
    attention: bool,
    /// Compile sample programs for devices that this machine need not have, and show their memory, operations and
    /// collectives. TARGET is cuda:h100, cuda:h100:HOSTSxGPUS, or a TPU slice
    #[arg(long, value_name = "TARGET")]
    compile_for: Option<String>,
}

/// The results of the checks that go beyond the library's report. A check that did not run is `None`.
#[derive(Default)]
struct DeviceChecks {
    /// The largest relative error of fused attention.
    attention: Option<Result<f32>>,
    round_trip: Option<Result<TransferSpeeds>>,
}

impl DeviceChecks {
    /// Runs the checks that suit the platform. XLA must have started.
    fn run(always_check_attention: bool) -> Result<Self> {
        let device = Device::all()?[0];
        Ok(Self {
            attention: (always_check_attention || device.platform() == "cuda").then(attention::largest_error),
            round_trip: (device.platform() != "cpu").then(round_trip::measure),
        })
    }

    fn attention_error(&self) -> Option<f32> {
        self.attention.as_ref()?.as_ref().ok().copied()
    }

    fn transfer_speeds(&self) -> Option<&TransferSpeeds> {
        self.round_trip.as_ref()?.as_ref().ok()
    }

    /// The first check that failed, if any did.
    fn failure(&self) -> Option<CommandFailure> {
        if let Some(Err(error)) = &self.round_trip {
            let message =
                format!("a round trip to the device failed: {error}; set AXTREE_DMA=0 to use plain transfers");
            return Some(CommandFailure::new(ErrorKind::Xla, message));
        }
        let problem = match self.attention.as_ref()? {
            Ok(error) if *error <= attention::TOLERANCE => return None,
            Ok(error) => format!("has a relative error of {error}, expected at most {}", attention::TOLERANCE),
            Err(error) => format!("failed: {error}"),
        };
        let message = format!("fused attention {problem}; set AXTREE_FUSED_KERNELS=0 to use the portable form");
        Some(CommandFailure::new(ErrorKind::Xla, message))
    }
}

pub fn run(arguments: &DoctorArguments, format: ReportFormat) -> CommandResult {
    if let Some(target) = &arguments.compile_for {
        return compile_for::run(target, format);
    }
    let report = Report::gather();
    let checks =
        if report.error().is_none() { DeviceChecks::run(arguments.attention)? } else { DeviceChecks::default() };

    let mut facts: Value = serde_json::from_str(&report.to_json()).map_err(Error::other)?;
    facts["attention_error"] = json!(checks.attention_error());
    facts["round_trip"] = json!(checks.transfer_speeds());
    let failure = match report.error() {
        Some(message) if facts["plugin"].is_null() => Some(CommandFailure::new(ErrorKind::Plugin, message)),
        Some(message) => Some(CommandFailure::new(ErrorKind::Xla, message)),
        None => checks.failure(),
    };

    if format == ReportFormat::Text {
        terminal::print(&report)?;
        if let Some(speeds) = checks.transfer_speeds() {
            terminal::print(format_args!("{:12}{speeds}", "round trip"))?;
        }
        if let Some(error) = checks.attention_error() {
            terminal::print(format_args!("{:12}differs from the unfused form by {error:.4}", "attention"))?;
        }
    }
    if let Some(failure) = failure {
        return Err(failure.with_partial_report(facts));
    }
    if format == ReportFormat::Json {
        json::print(facts)?;
    }
    Ok(())
}
