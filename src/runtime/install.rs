//! Installing the CPU plugin from its Python wheel.
//!
//! `pip` or `uv` fetches it, so that the user's mirror, proxy and certificates apply.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::settings;
use crate::error::{Error, Result, bail, ensure};

const REQUIREMENT: &str = "xla-cpu-pjrt==0.0.1";
const FOLDER: &str = "xla-cpu-pjrt-0.0.1";
const LIBRARY: &str = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so";
/// The wheels for x86-64 and arm64.
const SHA256: [&str; 2] = [
    "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
    "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
];
const STAGING_PREFIX: &str = ".installing-";

/// The CPU plugin in the user's cache, installed now if it is missing.
pub(super) fn cpu_plugin() -> Result<PathBuf> {
    let plugins = settings::cache_folder()?.join("plugins");
    let target = plugins.join(FOLDER);
    let library = target.join(LIBRARY);
    if library.is_file() {
        return Ok(library);
    }
    ensure!(
        cfg!(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))),
        Plugin,
        "XLA's CPU plugin is published only for Linux on x86-64 and arm64; build one and name it in AXTREE_PLUGIN"
    );
    let by_hand = format!("python3 -m pip install --no-deps --target '{}' {REQUIREMENT}", target.display());
    ensure!(
        !settings::offline(),
        Plugin,
        "XLA's CPU plugin is not installed, and AXTREE_OFFLINE forbids fetching it. Run:\n    {by_hand}"
    );

    fs::create_dir_all(&plugins).map_err(|e| Error::io("create", &plugins, e))?;
    // The kernel drops the lock with its holder, so a killed installer blocks nobody.
    let lock_path = plugins.join(".lock");
    let lock = File::create(&lock_path).map_err(|e| Error::io("create", &lock_path, e))?;
    lock.lock().map_err(|e| Error::io("lock", &lock_path, e))?;
    if library.is_file() {
        return Ok(library);
    }
    remove_abandoned(&plugins);
    let _ = writeln!(std::io::stderr(), "axtree: installing {REQUIREMENT} (63 MB, once) into {}", target.display());
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(&plugins);
    let staging = staging.map_err(|e| Error::io("write in", &plugins, e))?;
    let unpacked = fetch(staging.path(), &by_hand)?;
    let staged = unpacked.join(LIBRARY);
    File::open(&staged).and_then(|file| file.sync_all()).map_err(|e| Error::io("sync", &staged, e))?;
    // A folder with no library in it is what an interrupted manual install leaves.
    let _ = fs::remove_dir_all(&target);
    fs::rename(&unpacked, &target).map_err(|e| Error::io("create", &target, e))?;
    Ok(library)
}

fn remove_abandoned(plugins: &Path) {
    for entry in fs::read_dir(plugins).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Unpacks the wheel somewhere in `staging` with the first installer that works.
fn fetch(staging: &Path, by_hand: &str) -> Result<PathBuf> {
    const INSTALLERS: [&[&str]; 3] = [
        &["python3", "-m", "pip", "install", "--no-user", "--no-compile"],
        &["uv", "pip", "install"],
        &["pip", "install", "--no-user", "--no-compile"],
    ];
    let staging = std::path::absolute(staging).map_err(|e| Error::io("resolve", staging, e))?;
    let requirements = staging.join("requirements.txt");
    let pinned = format!("{REQUIREMENT} --hash=sha256:{} --hash=sha256:{}\n", SHA256[0], SHA256[1]);
    fs::write(&requirements, pinned).map_err(|e| Error::io("write", &requirements, e))?;
    let mut failures = String::new();
    for (attempt, installer) in INSTALLERS.iter().enumerate() {
        let target = staging.join(attempt.to_string());
        let outcome = Command::new(installer[0])
            .args(&installer[1..])
            .args(["--quiet", "--no-deps", "--only-binary", ":all:", "--require-hashes", "--target"])
            .arg(&target)
            .arg("-r")
            .arg(&requirements)
            // `python3 -m` would import a `pip.py` from the user's working folder.
            .current_dir(&staging)
            .env("TMPDIR", &staging)
            .env("PIP_REQUIRE_VIRTUALENV", "false")
            .stdin(Stdio::null())
            .output();
        let cause = match outcome {
            Ok(output) if output.status.success() && target.join(LIBRARY).is_file() => return Ok(target),
            Ok(output) => format!("{}; {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
            Err(error) => error.to_string(),
        };
        failures += &format!("\n  {}: {cause}", installer[0]);
    }
    bail!(
        Plugin,
        "cannot install XLA's CPU plugin; it takes pip or uv:{failures}\nTo install it yourself, run:\n    {by_hand}"
    )
}
