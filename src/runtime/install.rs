//! Installing a plugin from its Python wheel.
//!
//! `pip` or `uv` fetches it, so that the user's mirror, proxy and certificates apply.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::config::Platform;
use super::hardware::Hardware;
use super::integrity::Installation;
use super::package::{InstallScope, Package};
use super::settings;
use crate::error::{Error, Result, bail, ensure, err};

const STAGING_PREFIX: &str = ".installing-";

impl Platform {
    /// Installs this platform's plugin into the user's cache with `pip` or `uv`, unless it is there,
    /// and gives the path of its library. For CUDA, the version follows the driver's. A plugin that is
    /// there is read in full, and installed again if any of its files is damaged.
    ///
    /// Only the CPU's plugin is ever installed without this call.
    pub fn install(self) -> Result<PathBuf> {
        install(Hardware::detect().packages(self)[0], InstallScope::Full)
    }

    /// As [`install`](Self::install), but with only what a [`Target`](super::Target) needs. For
    /// CUDA that leaves out gigabytes of libraries.
    pub fn install_compiler(self) -> Result<PathBuf> {
        install(Hardware::default().packages(self)[0], InstallScope::Compiler)
    }
}

/// The plugin of `package` in the user's cache, installed now if it is missing or damaged.
pub(super) fn install(package: Package, extent: InstallScope) -> Result<PathBuf> {
    let plugins = settings::plugin_cache()?;
    let target = plugins.join(package.folder(extent));
    let installation = Installation { folder: &target, package };
    let library = installation.library();
    let Err(damage) = installation.check_all() else { return Ok(library) };
    let problem = if library.exists() { format!("is damaged ({damage})") } else { "is not installed".into() };
    if let Some(advice) = package.unpublished() {
        bail!(Plugin, "{advice}");
    }
    let (platform, requirements) = (package.platform(), package.requirements(extent));
    let quoted = target.display().to_string().replace('\'', r"'\''");
    let words = [python_flags(package, "pip"), requirements.clone()].concat().join(" ");
    let by_hand = format!("python3 -m pip install --no-deps --upgrade --target '{quoted}' {words}");
    ensure!(
        !settings::offline(),
        Plugin,
        "XLA's {platform} plugin {problem}, and AXTREE_OFFLINE forbids fetching it. Run:\n    {by_hand}"
    );

    fs::create_dir_all(&plugins).map_err(|e| Error::io("create", &plugins, e))?;
    // The kernel drops the lock with its holder, so a killed installer blocks nobody.
    let lock_path = plugins.join(".lock");
    let lock = File::create(&lock_path).map_err(|e| Error::io("create", &lock_path, e))?;
    lock.lock().map_err(|e| Error::io("lock", &lock_path, e))?;
    if installation.check_all().is_ok() {
        return Ok(library);
    }
    remove_abandoned(&plugins);
    let (name, size) = (package.requirement(), package.download_size(extent));
    let again = if library.exists() { format!(", because {damage}") } else { String::new() };
    let _ = writeln!(std::io::stderr(), "axtree: installing {name} ({size}, once) into {}{again}", target.display());
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(&plugins);
    let staging = staging.map_err(|e| Error::io("write in", &plugins, e))?;
    let unpacked = fetch(package, &requirements, staging.path(), &by_hand)?;
    let staged = Installation { folder: &unpacked, package };
    File::open(staged.library())
        .and_then(|file| file.sync_all())
        .map_err(|e| Error::io("sync", &staged.library(), e))?;
    staged.check_library().map_err(|damage| err!(Plugin, "XLA's {platform} plugin was not installed: {damage}"))?;
    // What is there is damaged, or was left by an interrupted manual install.
    let _ = fs::remove_dir_all(&target);
    fs::rename(&unpacked, &target).map_err(|e| Error::io("create", &target, e))?;
    Ok(library)
}

/// What makes `installer` take the wheel of `package` whichever Python it runs on.
fn python_flags(package: Package, installer: &str) -> Vec<&'static str> {
    let Some(version) = package.python_version() else { return Vec::new() };
    // An older pip chooses the wheel by the version that it is told, and then checks the wheel against its own.
    let unchecked = (installer != "uv").then_some("--ignore-requires-python");
    ["--python-version", version].into_iter().chain(unchecked).collect()
}

fn remove_abandoned(plugins: &Path) {
    for entry in fs::read_dir(plugins).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Unpacks the wheels somewhere in `staging` with the first installer that works.
fn fetch(package: Package, wheels: &[&str], staging: &Path, by_hand: &str) -> Result<PathBuf> {
    const INSTALLERS: [&[&str]; 3] = [
        &["python3", "-m", "pip", "install", "--no-user", "--no-compile"],
        &["uv", "pip", "install"],
        &["pip", "install", "--no-user", "--no-compile"],
    ];
    let staging = std::path::absolute(staging).map_err(|e| Error::io("resolve", staging, e))?;
    let requirements = staging.join("requirements.txt");
    let hashes: String = package.hashes().iter().map(|hash| format!(" --hash=sha256:{hash}")).collect();
    let pinned: String = wheels.iter().map(|wheel| format!("{wheel}{hashes}\n")).collect();
    fs::write(&requirements, pinned).map_err(|e| Error::io("write", &requirements, e))?;
    let mut failures = String::new();
    for (attempt, installer) in INSTALLERS.iter().enumerate() {
        let target = staging.join(attempt.to_string());
        let outcome = Command::new(installer[0])
            .args(&installer[1..])
            .args((!hashes.is_empty()).then_some("--require-hashes"))
            .args(python_flags(package, installer[0]))
            .args(["--quiet", "--no-deps", "--only-binary", ":all:", "--target"])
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
            Ok(output) if output.status.success() && target.join(package.library()).is_file() => return Ok(target),
            Ok(output) => format!("{}; {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
            Err(error) => error.to_string(),
        };
        failures += &format!("\n  {}: {cause}", installer[0]);
    }
    bail!(
        Plugin,
        "cannot install XLA's {} plugin; it takes pip or uv:{failures}\nTo install it yourself, run:\n    {by_hand}",
        package.platform()
    )
}
