//! The code that only accelerators reach, run on the stand-in plugin of `tests/standin`. It shows that axtree keeps
//! PJRT's rules, and says nothing of a real device's speed.

mod failures;
mod tpu;
mod transfers;

use std::fs;
use std::time::Duration;

use assert_cmd::Command;
use axtree::Axes;
use axtree::devices::Platform;
use axtree::prelude::*;

const MIB: usize = 1 << 20;

fn is_on_standin() -> bool {
    std::env::var_os("STANDIN_PLUGIN").is_some()
}

/// Runs this test again, in a process whose plugin is the stand-in with these `behaviours`, and gives its log.
#[track_caller]
fn on_standin(behaviours: &[(&str, &str)]) -> String {
    let (binary, log) = (std::env::current_exe().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let mut command = Command::new(&binary);
    command.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command.timeout(Duration::from_secs(600));
    command.env("AXTREE_PLUGIN", binary.with_file_name("libaxtree_standin.so")).env_remove("AXTREE_PLATFORM");
    command.env("STANDIN_PLUGIN", Platform::Cpu.install().unwrap()).env("STANDIN_LOG", log.path());
    command.env("STANDIN_PLATFORM", "standin").env("STANDIN_DEVICES", "2").env_remove("AXTREE_DMA");
    let run = command.envs(behaviours.iter().copied()).assert().success();
    assert!(String::from_utf8_lossy(&run.get_output().stdout).contains("1 passed"), "{run}");
    fs::read_to_string(log).unwrap()
}

/// The numbers at the end of the log's lines that begin with `start`.
fn logged(log: &str, start: &str) -> Vec<usize> {
    log.lines().filter_map(|line| line.strip_prefix(start)?.trim().parse().ok()).collect()
}

/// 0, 1, 2, … in row-major order, made on the device.
fn counted_on_device(axes: impl Axes + Copy) -> Result<NamedArray> {
    let size = NamedArray::placeholder(axes, DType::U32)?.size();
    jit(move |first: &NamedArray| NamedArray::arange(("all", size), DType::U32)? + first)
        .call(&NamedArray::scalar(0u32))?
        .unflatten_axis("all", axes)
}

fn counted_on_host(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

/// Compares on the device, so that a fault of uploads cannot hide one of downloads.
#[track_caller]
fn assert_same(found: &NamedArray, expected: &NamedArray) {
    assert!(found.eq(expected).and_then(|same| same.all(..)?.item::<bool>()).unwrap(), "{found} is not {expected}");
}
