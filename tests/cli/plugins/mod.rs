//! Finding, installing and checking XLA's plugin, on a machine that each test makes up.

mod accelerators;
mod damage;
mod doctor;
mod install;
mod process;
mod round_trip;
mod wheel;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use axtree::devices::Platform;
use serde_json::Value;
use tempfile::TempDir;

const IN_WHEEL: &str = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so";

fn real_plugin() -> PathBuf {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| Platform::Cpu.install().unwrap());
    LIBRARY.clone()
}

/// A folder with an empty cache, and a `PATH` that has only what the test puts there.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A path in the folder, whose parents exist.
    fn path(&self, relative: &str) -> PathBuf {
        let path = self.0.path().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn script(&self, relative: &str, body: &str) {
        let header = format!("#!/bin/sh\nPATH=/usr/bin:/bin HERE='{}'\n", self.0.path().display());
        fs::write(self.path(relative), header + body).unwrap();
        fs::set_permissions(self.path(relative), fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn link_plugin(&self, relative: &str) -> PathBuf {
        std::os::unix::fs::symlink(real_plugin(), self.path(relative)).unwrap();
        self.path(relative)
    }

    fn axtree(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_axtree"));
        command.args(arguments).current_dir(self.0.path()).env_clear().env("AXTREE_PLATFORM", "cpu");
        command.env("PATH", self.path("bin")).env("AXTREE_CACHE_DIR", self.path("cache"));
        command
    }

    fn doctor(&self) -> Command {
        self.axtree(&["doctor", "--json"])
    }
}

/// Builds a shared library from C.
fn library(machine: &Machine, name: &str, source: &str, needs: Option<&PathBuf>) -> PathBuf {
    let (path, file) = (machine.path(name), machine.path("source.c"));
    fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    assert!(compiler.args(["-shared", "-fPIC", "-o"]).args([&path, &file]).args(needs).status().unwrap().success());
    path
}

/// The JSON that `command` prints, if any, and its standard error.
#[track_caller]
fn outcome(command: &mut Command, code: i32) -> (Value, String) {
    let output = command.output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{errors}");
    (serde_json::from_slice(&output.stdout).unwrap_or_default(), errors)
}

fn outcomes(report: &Value) -> Vec<&str> {
    report["attempts"].as_array().unwrap().iter().map(|attempt| attempt["outcome"].as_str().unwrap()).collect()
}
