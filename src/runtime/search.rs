//! Finding a plugin that works, and recording why the others do not.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use super::attempt::{Attempt, AttemptOutcome};
use super::config::{Config, Platform};
use super::hardware::Hardware;
use super::install::install;
use super::integrity::Installation;
use super::package::{InstallScope, Package};
use super::{address_space, environment, nvidia, python, settings};
use crate::error::{Error, Result, err, list};
use crate::pjrt::{self, Client, LoadError, Plugin};

/// Why one plugin library cannot be used.
struct PluginFailure {
    outcome: AttemptOutcome,
    detail: String,
}

impl PluginFailure {
    fn new(outcome: AttemptOutcome, detail: impl Into<String>) -> Self {
        Self { outcome, detail: detail.into() }
    }

    /// A failure with the outcome `Busy` if `detail` says that the TPU is in use, and with `outcome` otherwise.
    ///
    /// libtpu takes a lock when it is initialized, and opens the chips when a client is created. If either step fails,
    /// only the text of the error tells why.
    fn busy_or(outcome: AttemptOutcome, detail: String) -> Self {
        let phrases = ["TPU is already in use", "libtpu multi-process lockfile", "Device or resource busy"];
        let is_busy = phrases.iter().any(|phrase| detail.contains(phrase));
        Self::new(if is_busy { AttemptOutcome::Busy } else { outcome }, detail)
    }
}

/// A plugin that loaded and has a device.
pub(super) struct FoundPlugin {
    pub library: PathBuf,
    pub client: &'static Client,
    /// The warning to print if this is the CPU plugin and the machine has an accelerator that could not be used.
    pub warning: Option<String>,
}

/// One search for a plugin, with the attempts that it has made so far.
pub(super) struct Search<'a> {
    config: &'a Config,
    hardware: Hardware,
    /// Python's import path. Starting the interpreter is slow, so that waits until no other folder has the plugin.
    python_path: OnceCell<Vec<PathBuf>>,
    /// The folder into which axtree installs plugins.
    cache: Option<PathBuf>,
    pub attempts: Vec<Attempt>,
}

impl<'a> Search<'a> {
    pub fn new(config: &'a Config) -> Self {
        let cache = settings::plugin_cache().ok();
        Self { config, hardware: Hardware::detect(), python_path: OnceCell::new(), cache, attempts: Vec::new() }
    }

    /// Creates a client of the best plugin that has a device. The CPU plugin is installed if it is needed and missing.
    pub fn client(&mut self) -> Result<FoundPlugin> {
        let config = self.config;
        if let Some(library) = &config.plugin {
            return self.client_of_named_library(library);
        }
        // What the user can do about each plugin that failed.
        let mut advice = Vec::new();
        for package in self.hardware.order(config.platform, config.fallback.unwrap_or(true)) {
            let open = |library: &Path| create_client(config, Some(package), library);
            let mut working = self.first_working_copy(package, &[InstallScope::Full], open);
            // A job that was started twice by mistake should stop, instead of running slowly on the CPU.
            if self.is_device_busy() {
                return Err(self.error("no XLA plugin can be used", &[]));
            }
            let is_cpu = package == Package::Cpu;
            if working.is_none() && is_cpu && !self.is_blocked_by_process() {
                match install(package, InstallScope::Full) {
                    Ok(library) if self.has_tried(&library) => {}
                    Ok(library) => working = self.attempt(Some(package), &library, open),
                    Err(error) => advice.push(error.to_string()),
                }
            }
            if let Some((library, client)) = working {
                let warning = (is_cpu && !advice.is_empty()).then(|| {
                    format!(
                        "using the CPU, although this machine has an accelerator. {} Set AXTREE_PLATFORM=cpu to \
                         silence this warning.",
                        advice.join(" ")
                    )
                });
                return Ok(FoundPlugin { library, client, warning });
            }
            if !is_cpu {
                // Both versions of CUDA give the same advice.
                let next_step = self.advice_for(package, "");
                if !advice.contains(&next_step) {
                    advice.push(next_step);
                }
            }
        }
        Err(self.error("no XLA plugin can be used", &advice))
    }

    /// Creates a client of the library that the user named. No other plugin is tried.
    fn client_of_named_library(&mut self, library: &Path) -> Result<FoundPlugin> {
        let config = self.config;
        let Some((library, client)) = self.attempt(None, library, |library| create_client(config, None, library))
        else {
            let advice = "Give the path of another plugin in AXTREE_PLUGIN or `Config::plugin`, or set neither to let \
                          axtree search for one.";
            return Err(self.error("cannot use the XLA plugin that was specified", &[advice.into()]));
        };
        Ok(FoundPlugin { library, client, warning: None })
    }

    /// Loads a plugin of `platform` for compiling only. The machine need not have a device of that platform.
    pub fn compiler(&mut self, platform: Platform) -> Result<Plugin> {
        let packages = Hardware::default().packages(platform);
        let scopes = [InstallScope::Full, InstallScope::Compiler];
        let open = |library: &Path| {
            if platform == Platform::Cuda {
                nvidia::prepare(library, InstallScope::Compiler, python::import_path);
            }
            load_plugin(library, None)
        };
        for &package in packages {
            if let Some((_, plugin)) = self.first_working_copy(package, &scopes, open) {
                return Ok(plugin);
            }
        }
        let install_flags = if platform == Platform::Cuda { " --compile-only" } else { "" };
        let advice = self.advice_for(packages[0], install_flags);
        Err(self.error(&format!("no XLA plugin can compile for {platform}"), &[advice]))
    }

    /// The folders to search for `package` before Python's import path, in order.
    fn preferred_folders(&self, package: Package, scopes: &[InstallScope]) -> Vec<PathBuf> {
        let mut folders = self.config.folders.clone();
        if let Ok(executable) = std::env::current_exe() {
            folders.extend(executable.parent().map(Path::to_owned));
        }
        // axtree's wheel pins the version of the CPU plugin. An accelerator's plugin in the same environment was
        // installed for another program, so the version in the cache comes first.
        if package == Package::Cpu {
            folders.extend(python::own_site_packages());
        }
        if let Some(cache) = &self.cache {
            folders.extend(scopes.iter().map(|&scope| cache.join(package.folder(scope))));
        }
        folders.dedup();
        folders
    }

    /// Tries `open` on each copy of `package` in the order of the search, and returns the first copy that works.
    fn first_working_copy<T>(
        &mut self,
        package: Package,
        scopes: &[InstallScope],
        open: impl Fn(&Path) -> Result<T, PluginFailure>,
    ) -> Option<(PathBuf, T)> {
        let preferred_folders = self.preferred_folders(package, scopes);
        let preferred_copies = copies_in(&preferred_folders, package);
        if let Some(working) = self.attempt_each(package, &preferred_copies, &open) {
            return Some(working);
        }
        let python_copies = copies_in(self.python_path.get_or_init(python::import_path), package);
        if preferred_copies.is_empty() && python_copies.is_empty() {
            let searched = list(preferred_folders.iter().map(|folder| folder.display()));
            self.record(Attempt {
                package: Some(package.name()),
                library: None,
                outcome: AttemptOutcome::Absent,
                detail: format!("not in {searched} or Python's path"),
            });
        }
        self.attempt_each(package, &python_copies, &open)
    }

    /// Tries `open` on each of `libraries` that has not been tried, until one works or the device turns out to be busy.
    fn attempt_each<T>(
        &mut self,
        package: Package,
        libraries: &[PathBuf],
        open: &impl Fn(&Path) -> Result<T, PluginFailure>,
    ) -> Option<(PathBuf, T)> {
        libraries.iter().find_map(|library| {
            if self.has_tried(library) || self.is_device_busy() {
                return None;
            }
            self.attempt(Some(package), library, open)
        })
    }

    /// Whether trying `library` again is pointless. A broken file does not count, since it may have been reinstalled.
    fn has_tried(&self, library: &Path) -> bool {
        let library = std::path::absolute(library).ok();
        self.attempts.iter().any(|attempt| attempt.library == library && attempt.outcome != AttemptOutcome::Broken)
    }

    /// Tries `open` on one library and records the outcome. On success, returns the absolute path and the result.
    fn attempt<T>(
        &mut self,
        package: Option<Package>,
        library: &Path,
        open: impl Fn(&Path) -> Result<T, PluginFailure>,
    ) -> Option<(PathBuf, T)> {
        // Given a bare file name, the dynamic loader would search the system's folders for it.
        let library = std::path::absolute(library).unwrap_or_else(|_| library.into());
        let result = if library.is_file() {
            self.check_integrity(package, &library).and_then(|()| open(&library))
        } else {
            Err(PluginFailure::new(AttemptOutcome::Absent, "no such file"))
        };
        let (outcome, detail) = match &result {
            Ok(_) => (AttemptOutcome::Loaded, String::new()),
            Err(failure) => (failure.outcome, failure.detail.clone()),
        };
        self.record(Attempt { package: package.map(Package::name), library: Some(library.clone()), outcome, detail });
        Some((library, result.ok()?))
    }

    /// Checks `library` if it is in axtree's cache, because a damaged plugin could crash or give wrong answers.
    fn check_integrity(&self, package: Option<Package>, library: &Path) -> Result<(), PluginFailure> {
        let (Some(package), Some(cache)) = (package, &self.cache) else { return Ok(()) };
        for scope in [InstallScope::Full, InstallScope::Compiler] {
            let installation = Installation { folder: &cache.join(package.folder(scope)), package };
            if std::path::absolute(installation.library()).is_ok_and(|cached| cached == library) {
                return installation
                    .check_library()
                    .map_err(|damage| PluginFailure::new(AttemptOutcome::Broken, damage));
            }
        }
        Ok(())
    }

    fn last_outcome(&self) -> Option<AttemptOutcome> {
        self.attempts.last().map(|attempt| attempt.outcome)
    }

    /// Whether the last attempt failed because of this process's limits or environment, as any other copy would too.
    fn is_blocked_by_process(&self) -> bool {
        matches!(self.last_outcome(), Some(AttemptOutcome::OutOfMemory | AttemptOutcome::Refused))
    }

    /// Whether the last attempt found the device in use, as any other copy of the plugin would too.
    fn is_device_busy(&self) -> bool {
        self.last_outcome() == Some(AttemptOutcome::Busy)
    }

    fn record(&mut self, attempt: Attempt) {
        tracing::info!(package = attempt.package, outcome = ?attempt.outcome, "XLA plugin {attempt}");
        self.attempts.push(attempt);
    }

    /// A sentence that tells the user what to do, now that no copy of `package` has worked.
    fn advice_for(&self, package: Package, install_flags: &str) -> String {
        let platform = package.platform();
        if self.is_blocked_by_process() {
            return format!("The {platform} plugin was not loaded; `axtree doctor` shows why.");
        }
        let platform_packages = Hardware::default().packages(platform);
        let found_no_device = self.attempts.iter().any(|attempt| {
            let is_of_platform = platform_packages.iter().any(|package| attempt.package == Some(package.name()));
            is_of_platform && attempt.outcome == AttemptOutcome::NoDevice
        });
        if found_no_device {
            return format!("The {platform} plugin found no device: check the driver, and see `axtree doctor`.");
        }
        package.unpublished().unwrap_or_else(|| format!("Run `axtree install {platform}{install_flags}`."))
    }

    /// The error of a failed search: `summary`, a line for each attempt, and then the lines of `advice`.
    fn error(&self, summary: &str, advice: &[String]) -> Error {
        let attempts: String = self.attempts.iter().map(|attempt| format!("\n  {attempt}")).collect();
        match self.last_outcome() {
            Some(AttemptOutcome::OutOfMemory) => err!(OutOfMemory, "{summary}:{attempts}"),
            Some(AttemptOutcome::Busy) => err!(
                Plugin,
                "{summary}:{attempts}\nOnly one process at a time can use a TPU or its compiler. Wait for the other \
                 one to finish, or stop it. To run on the CPU meanwhile, set AXTREE_PLATFORM=cpu."
            ),
            _ => {
                let advice: String = advice.iter().map(|line| format!("\n{line}")).collect();
                err!(Plugin, "{summary}:{attempts}{advice}")
            }
        }
    }
}

/// The copies of `package`'s library in `folders`. A folder can hold the unpacked wheel or only the library.
fn copies_in(folders: &[PathBuf], package: Package) -> Vec<PathBuf> {
    let path_in_wheel = package.library();
    let file_name = path_in_wheel.file_name().unwrap_or_default();
    let candidates = folders.iter().flat_map(|folder| [folder.join(&path_in_wheel), folder.join(file_name)]);
    candidates.filter(|library| library.is_file()).collect()
}

/// Loads a plugin. `cpu_devices` is the number of devices if this is the CPU plugin, and `None` otherwise.
fn load_plugin(library: &Path, cpu_devices: Option<usize>) -> Result<Plugin, PluginFailure> {
    environment::prepare_for(library).map_err(|detail| PluginFailure::new(AttemptOutcome::Refused, detail))?;
    address_space::make_room(library, cpu_devices)
        .map_err(|detail| PluginFailure::new(AttemptOutcome::OutOfMemory, detail))?;
    Plugin::load(library).map_err(|error| match error {
        LoadError::Dependency(detail) => PluginFailure::new(AttemptOutcome::MissingDependency, detail),
        LoadError::Version(detail) => PluginFailure::new(AttemptOutcome::WrongApiVersion, detail),
        LoadError::Broken(detail) => PluginFailure::busy_or(AttemptOutcome::Broken, detail),
    })
}

/// The platform that the file name of `library` suggests, if it suggests one.
fn platform_from_file_name(library: &Path) -> Option<Platform> {
    let name = library.file_name().unwrap_or_default().to_string_lossy().replace("gpu", "cuda");
    Platform::ALL.into_iter().find(|platform| name.contains(&platform.to_string()))
}

/// Loads a plugin and creates its client. `package` is `None` for a library that the user named.
fn create_client(config: &Config, package: Option<Package>, library: &Path) -> Result<&'static Client, PluginFailure> {
    // A client's options depend on the platform, but a plugin reports its platform only after a client exists.
    let platform = package.map(Package::platform).or_else(|| platform_from_file_name(library)).or(config.platform);
    if platform == Some(Platform::Cuda) {
        nvidia::prepare(library, InstallScope::Full, python::import_path);
    }
    // In a job of several hosts, loading the TPU plugin and creating any client both wait for the other hosts.
    let _working = pjrt::working();
    let cpu_devices = (platform == Some(Platform::Cpu)).then(|| config.cpu_device_count());
    let plugin = load_plugin(library, cpu_devices)?;

    let mut options = platform.map(|platform| config.client_settings(platform)).unwrap_or_default();
    options.extend(config.job_settings(platform));
    let client = Client::create(plugin, &options)
        .map_err(|error| PluginFailure::busy_or(AttemptOutcome::NoDevice, error.to_string()))?;
    if let Some(requested) = config.platform.filter(|requested| requested.to_string() != client.platform) {
        let detail = format!("it is a plugin for {}, but the platform {requested} was requested", client.platform);
        return Err(PluginFailure::new(AttemptOutcome::WrongPlatform, detail));
    }
    for dependency in package.map_or(&[][..], Package::needs) {
        if !pjrt::preload(Path::new(dependency)) {
            return Err(PluginFailure::new(
                AttemptOutcome::MissingDependency,
                format!("{dependency} is not installed"),
            ));
        }
    }
    Ok(client)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches as if on a machine that has a GPU, but only the CPU plugin.
    fn search_beside_a_gpu(config: Config) -> (Result<FoundPlugin>, Vec<AttemptOutcome>) {
        let library = install(Package::Cpu, InstallScope::Full).unwrap();
        let config = config.search_folder(library.parent().unwrap());
        let hardware = Hardware { tpu: false, gpu: true, gpu_driver: Some(580) };
        let mut search =
            Search { config: &config, hardware, python_path: Vec::new().into(), cache: None, attempts: Vec::new() };
        (search.client(), search.attempts.iter().map(|attempt| attempt.outcome).collect())
    }

    #[test]
    fn falling_back_to_the_cpu_warns_and_names_the_install_command() {
        let (found, outcomes) = search_beside_a_gpu(Config::new());
        assert_eq!(outcomes, [AttemptOutcome::Absent, AttemptOutcome::Absent, AttemptOutcome::Loaded]);
        assert_eq!(found.unwrap().warning.unwrap().matches("`axtree install cuda`").count(), 1);
    }

    #[test]
    fn a_busy_tpu_is_an_error_and_the_cpu_is_not_tried() {
        let (config, hardware) = (Config::new(), Hardware { tpu: true, gpu: false, gpu_driver: None });
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("libtpu.so");
        std::fs::write(&library, "").unwrap();
        let PluginFailure { outcome, detail } =
            PluginFailure::busy_or(AttemptOutcome::Broken, "The TPU is already in use by process with pid 7.".into());
        let attempts = vec![Attempt { package: Some("libtpu"), library: Some(library), outcome, detail }];
        let python_path = vec![folder.path().into()].into();
        let mut search = Search { config: &config, hardware, python_path, cache: None, attempts };
        assert!(search.client().err().unwrap().to_string().contains("Wait for the other one"));
        assert_eq!(search.attempts.len(), 1);
    }

    #[test]
    fn choosing_the_cpu_does_not_warn() {
        let (found, outcomes) = search_beside_a_gpu(Config::new().platform(Platform::Cpu));
        assert_eq!((found.unwrap().warning, outcomes), (None, vec![AttemptOutcome::Loaded]));
    }

    #[test]
    fn without_fallback_one_error_lists_the_attempts_and_the_install_command() {
        let error = search_beside_a_gpu(Config::new().fallback(false)).0.err().unwrap().to_string();
        for part in ["jax-cuda13-pjrt: absent", "jax-cuda12-pjrt: absent", "`axtree install cuda`"] {
            assert!(error.contains(part), "{error}");
        }
    }
}
