//! The Python environments that may hold the wheel of a plugin.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::settings;

/// The folders that the active Python environment imports from. This starts an interpreter, which is slow.
pub(super) fn import_path() -> Vec<PathBuf> {
    let interpreter = match settings::variable("VIRTUAL_ENV") {
        Some(environment) => Path::new(&environment).join("bin/python"),
        None => "python3".into(),
    };
    let program = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(interpreter).args(["-c", program]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // The empty entry means the working folder, and no library should be loaded from there unless the user asks.
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}
