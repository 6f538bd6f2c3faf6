//! Installing a plugin from its Python wheel.
//!
//! `pip` or `uv` downloads the wheel, so that the user's mirror, proxy and certificates apply.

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
    /// Installs this platform's plugin into the user's cache with `pip` or `uv`, and returns the path of its library.
    /// For CUDA, the driver's version decides between CUDA 12 and 13.
    ///
    /// If the plugin is already installed, all its files are verified, and it is reinstalled only if one is damaged.
    /// Only the CPU plugin is ever installed automatically, without this call.
    ///
    /// ```no_run
    /// let library = axtree::devices::Platform::Cuda.install()?;
    /// assert!(library.ends_with("xla_cuda_plugin.so"));
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - No wheel is published for this operating system and processor.
    /// - `AXTREE_OFFLINE` is set, or neither `pip` nor `uv` can install the wheel. The error gives a command to run
    ///   instead.
    /// - The cache cannot be written, or the downloaded library is damaged.
    pub fn install(self) -> Result<PathBuf> {
        install(Hardware::detect().packages(self)[0], InstallScope::Full)
    }

    /// Like [`install`](Self::install), but installs only what is needed to compile for a [`Target`](super::Target).
    /// For CUDA, that omits gigabytes of libraries. See the example of [`Target`](super::Target).
    pub fn install_compiler(self) -> Result<PathBuf> {
        install(Hardware::default().packages(self)[0], InstallScope::Compiler)
    }
}

/// The path of `package`'s library in the user's cache. It is installed first if it is missing or damaged.
pub(super) fn install(package: Package, scope: InstallScope) -> Result<PathBuf> {
    let plugins = settings::plugin_cache()?;
    let target = plugins.join(package.folder(scope));
    let installation = Installation { folder: &target, package };
    let library = installation.library();
    let Err(damage) = installation.check_all() else { return Ok(library) };
    let problem = if library.exists() { format!("is damaged ({damage})") } else { "is not installed".into() };
    if let Some(advice) = package.unpublished() {
        bail!(Plugin, "{advice}");
    }
    let (platform, requirements) = (package.platform(), package.requirements(scope));
    let quoted = target.display().to_string().replace('\'', r"'\''");
    let arguments = [python_flags(package, "pip"), requirements.clone()].concat().join(" ");
    let manual_command = format!("python3 -m pip install --no-deps --upgrade --target '{quoted}' {arguments}");
    ensure!(
        !settings::offline(),
        Plugin,
        "XLA's {platform} plugin {problem}, and AXTREE_OFFLINE forbids downloading it. To install it yourself, \
         run:\n    {manual_command}"
    );

    fs::create_dir_all(&plugins).map_err(|cause| Error::io("create", &plugins, cause))?;
    // The kernel releases the lock when its holder dies, so a killed installer blocks nobody.
    let lock_path = plugins.join(".lock");
    let lock = File::create(&lock_path).map_err(|cause| Error::io("create", &lock_path, cause))?;
    lock.lock().map_err(|cause| Error::io("lock", &lock_path, cause))?;
    // Another process may have installed the plugin while this one waited for the lock.
    if installation.check_all().is_ok() {
        return Ok(library);
    }
    remove_abandoned(&plugins);
    let (name, size) = (package.requirement(), package.download_size(scope));
    let reinstall_reason = if library.exists() { format!(", because {damage}") } else { String::new() };
    let _ = writeln!(
        std::io::stderr(),
        "axtree: installing {name} ({size}, once) into {}{reinstall_reason}",
        target.display()
    );
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(&plugins);
    let staging = staging.map_err(|cause| Error::io("write in", &plugins, cause))?;
    let unpacked = run_installer(package, &requirements, staging.path(), &manual_command)?;
    let staged = Installation { folder: &unpacked, package };
    File::open(staged.library())
        .and_then(|file| file.sync_all())
        .map_err(|cause| Error::io("sync", &staged.library(), cause))?;
    staged.check_library().map_err(|damage| err!(Plugin, "XLA's {platform} plugin was not installed: {damage}"))?;
    // Anything at the target is damaged, or was left by an interrupted manual install.
    let _ = fs::remove_dir_all(&target);
    fs::rename(&unpacked, &target).map_err(|cause| Error::io("create", &target, cause))?;
    Ok(library)
}

/// The flags that make `installer` accept the wheel of `package`, whichever Python version it runs on.
fn python_flags(package: Package, installer: &str) -> Vec<&'static str> {
    let Some(version) = package.python_version() else { return Vec::new() };
    // An older pip selects the wheel by `--python-version`, but then checks it against the Python that runs pip.
    let skip_version_check = (installer != "uv").then_some("--ignore-requires-python");
    ["--python-version", version].into_iter().chain(skip_version_check).collect()
}

/// Removes the staging folders of installers that were killed. The caller holds the lock.
fn remove_abandoned(plugins: &Path) {
    for entry in fs::read_dir(plugins).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Unpacks the wheels with the first installer that works, and returns the folder inside `staging` that holds them.
fn run_installer(package: Package, wheels: &[&str], staging: &Path, manual_command: &str) -> Result<PathBuf> {
    const INSTALLERS: [&[&str]; 3] = [
        &["python3", "-m", "pip", "install", "--no-user", "--no-compile"],
        &["uv", "pip", "install"],
        &["pip", "install", "--no-user", "--no-compile"],
    ];
    let staging = std::path::absolute(staging).map_err(|cause| Error::io("resolve", staging, cause))?;
    let requirements = staging.join("requirements.txt");
    let hashes: String = package.hashes().iter().map(|hash| format!(" --hash=sha256:{hash}")).collect();
    let pinned: String = wheels.iter().map(|wheel| format!("{wheel}{hashes}\n")).collect();
    fs::write(&requirements, pinned).map_err(|cause| Error::io("write", &requirements, cause))?;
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
            // In the user's working folder, `python3 -m` would import any `pip.py` that is there.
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
        "cannot install XLA's {} plugin, which needs a working pip or uv; these were tried:{failures}\nTo install it \
         yourself, run:\n    {manual_command}",
        package.platform()
    )
}
