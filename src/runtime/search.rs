//! Finding a plugin that works, and keeping account of those that do not.

use std::cell::OnceCell;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Serialize;

use super::config::{Config, Platform};
use super::hardware::Hardware;
use super::install::install;
use super::integrity::Installation;
use super::package::{InstallScope, Package};
use super::{address_space, environment, nvidia, settings};
use crate::error::{Error, Result, err, list};
use crate::pjrt::{self, Client, LoadError, Plugin};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Loaded,
    Absent,
    MissingDependency,
    WrongApiVersion,
    NoDevice,
    /// Another process has the device.
    Busy,
    WrongPlatform,
    Broken,
    /// A limit on the process leaves no room for it.
    OutOfMemory,
    /// It was not safe to load.
    Refused,
}

/// One plugin that was looked for or tried.
#[derive(Clone, Serialize)]
pub(crate) struct Attempt {
    /// The name of its wheel, unless the user named the library.
    package: Option<&'static str>,
    #[serde(serialize_with = "lossy")]
    library: Option<PathBuf>,
    outcome: Outcome,
    detail: String,
}

fn lossy<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = match self.outcome {
            Outcome::Loaded => "loaded",
            Outcome::Absent => "absent",
            Outcome::MissingDependency => "missing dependency",
            Outcome::WrongApiVersion => "wrong C API version",
            Outcome::NoDevice => "no device",
            Outcome::Busy => "busy",
            Outcome::WrongPlatform => "wrong platform",
            Outcome::Broken => "broken",
            Outcome::OutOfMemory => "out of memory",
            Outcome::Refused => "refused",
        };
        match &self.library {
            Some(library) => write!(f, "{}: {outcome}", library.display())?,
            None => write!(f, "{}: {outcome}", self.package.unwrap_or_default())?,
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, " ({})", self.detail) }
    }
}

type SearchFailure = (Outcome, String);

pub(super) struct FoundPlugin {
    pub library: PathBuf,
    pub client: &'static Client,
    /// Set if this is the CPU, beside an accelerator that could not be used.
    pub warning: Option<String>,
}

pub(super) struct Search<'a> {
    config: &'a Config,
    hardware: Hardware,
    /// Asked of the interpreter only if nothing nearer has the plugin, since that takes a while.
    python: OnceCell<Vec<PathBuf>>,
    cache: Option<PathBuf>,
    pub attempts: Vec<Attempt>,
}

impl<'a> Search<'a> {
    pub fn new(config: &'a Config) -> Self {
        let cache = settings::plugin_cache().ok();
        Self { config, hardware: Hardware::detect(), python: OnceCell::new(), cache, attempts: Vec::new() }
    }

    /// A client of the best plugin that has a device.
    pub fn client(&mut self) -> Result<FoundPlugin> {
        let config = self.config;
        if let Some(library) = &config.plugin {
            let mend = ["Name another in AXTREE_PLUGIN or `Config::plugin`, or name none to have one found.".into()];
            let found = self.attempt(None, library, |library| connect(config, None, library));
            let (library, client) =
                found.ok_or_else(|| self.failure("cannot use the XLA plugin that was named", &mend))?;
            return Ok(FoundPlugin { library, client, warning: None });
        }
        let order = self.hardware.order(config.platform, config.fallback.unwrap_or(true));
        let mut mends = Vec::new();
        for package in order {
            let connect = |library: &Path| connect(config, Some(package), library);
            let mut found = self.first_working(package, &[InstallScope::Full], connect);
            // A job that was started twice should stop, and not crawl along on the CPU.
            if self.is_busy() {
                return Err(self.failure("no XLA plugin can be used", &[]));
            }
            if found.is_none() && package == Package::Cpu && !self.is_stopped_by_process() {
                match install(package, InstallScope::Full) {
                    Ok(library) if !self.has_tried(&library) => found = self.attempt(Some(package), &library, connect),
                    Ok(_) => {}
                    Err(error) => mends.push(error.to_string()),
                }
            }
            if let Some((library, client)) = found {
                let fell_back = package == Package::Cpu && !mends.is_empty();
                let warning = fell_back.then(|| {
                    format!(
                        "using the CPU, although there is an accelerator. {} AXTREE_PLATFORM=cpu keeps this quiet.",
                        mends.join(" ")
                    )
                });
                return Ok(FoundPlugin { library, client, warning });
            }
            mends.extend(self.mend(package, "").filter(|mend| package != Package::Cpu && !mends.contains(mend)));
        }
        Err(self.failure("no XLA plugin can be used", &mends))
    }

    /// A plugin of `platform` to compile with. It need not have a device.
    pub fn compiler(&mut self, platform: Platform) -> Result<Plugin> {
        let packages = Hardware::default().packages(platform);
        let extents = [InstallScope::Full, InstallScope::Compiler];
        let open = |library: &Path| {
            if platform == Platform::Cuda {
                nvidia::prepare(library, InstallScope::Compiler, python_folders);
            }
            load(library, None)
        };
        let found = packages.iter().find_map(|&package| self.first_working(package, &extents, open));
        found.map(|(_, plugin)| plugin).ok_or_else(|| {
            let mend = self.mend(packages[0], if platform == Platform::Cuda { " --compile-only" } else { "" });
            self.failure(&format!("no XLA plugin can compile for {platform}"), mend.as_slice())
        })
    }

    /// Tries each copy of `package`, nearest first.
    fn first_working<T>(
        &mut self,
        package: Package,
        extents: &[InstallScope],
        open: impl Fn(&Path) -> Result<T, SearchFailure>,
    ) -> Option<(PathBuf, T)> {
        let beside = std::env::current_exe().ok().and_then(|executable| Some(executable.parent()?.to_owned()));
        let cached = extents.iter().filter_map(|&extent| Some(self.cache.as_ref()?.join(package.folder(extent))));
        let mut near: Vec<PathBuf> = self.config.folders.iter().cloned().chain(beside).chain(cached).collect();
        near.dedup();
        let mut present = false;
        let mut look_in = |search: &mut Self, folders: &[PathBuf]| {
            let library = package.library();
            let places = [library.as_os_str(), library.file_name()?];
            let copies = folders.iter().flat_map(|folder| places.map(|place| folder.join(place)));
            copies.filter(|copy| copy.is_file()).find_map(|copy| {
                present = true;
                if search.has_tried(&copy) || search.is_busy() {
                    None
                } else {
                    search.attempt(Some(package), &copy, &open)
                }
            })
        };
        let found = look_in(self, &near).or_else(|| {
            let python = self.python.get_or_init(python_folders).clone();
            look_in(self, &python)
        });
        if !present {
            let detail = format!("not in {} or Python's path", list(near.iter().map(|folder| folder.display())));
            self.record(Attempt { package: Some(package.name()), library: None, outcome: Outcome::Absent, detail });
        }
        found
    }

    fn has_tried(&self, library: &Path) -> bool {
        let library = std::path::absolute(library).ok();
        // A file that was damaged may have been replaced since.
        self.attempts.iter().any(|attempt| attempt.library == library && attempt.outcome != Outcome::Broken)
    }

    fn attempt<T>(
        &mut self,
        package: Option<Package>,
        library: &Path,
        open: impl Fn(&Path) -> Result<T, SearchFailure>,
    ) -> Option<(PathBuf, T)> {
        // The system's loader would search its own folders for a bare file name.
        let library = std::path::absolute(library).unwrap_or_else(|_| library.into());
        let opened = match library.is_file() {
            true => self.check_if_cached(package, &library).and_then(|()| open(&library)),
            false => Err((Outcome::Absent, "no such file".into())),
        };
        let (outcome, detail) = opened.as_ref().err().cloned().unwrap_or((Outcome::Loaded, String::new()));
        self.record(Attempt { package: package.map(Package::name), library: Some(library.clone()), outcome, detail });
        Some((library, opened.ok()?))
    }

    /// Checks a library that axtree installed. A damaged one could crash, or give wrong answers.
    fn check_if_cached(&self, package: Option<Package>, library: &Path) -> Result<(), SearchFailure> {
        let Some((package, cache)) = package.zip(self.cache.as_ref()) else { return Ok(()) };
        for folder in [InstallScope::Full, InstallScope::Compiler].map(|extent| cache.join(package.folder(extent))) {
            let installation = Installation { folder: &folder, package };
            if std::path::absolute(installation.library()).is_ok_and(|cached| cached == library) {
                return installation.check_library().map_err(|damage| (Outcome::Broken, damage));
            }
        }
        Ok(())
    }

    /// Whether the last attempt failed for a reason that no other copy of the plugin would mend.
    fn is_stopped_by_process(&self) -> bool {
        self.attempts.last().is_some_and(|last| matches!(last.outcome, Outcome::OutOfMemory | Outcome::Refused))
    }

    /// Whether the last attempt found the device in use. Any other copy of the plugin would too.
    fn is_busy(&self) -> bool {
        self.attempts.last().is_some_and(|last| last.outcome == Outcome::Busy)
    }

    fn record(&mut self, attempt: Attempt) {
        tracing::info!(package = attempt.package, outcome = ?attempt.outcome, "XLA plugin {attempt}");
        self.attempts.push(attempt);
    }

    fn mend(&self, package: Package, flags: &str) -> Option<String> {
        if self.is_stopped_by_process() {
            return Some(format!("The {} plugin was not loaded, as `axtree doctor` explains.", package.platform()));
        }
        let platform = package.platform();
        let of_platform = |attempt: &&Attempt| {
            Hardware::default().packages(platform).iter().any(|package| attempt.package == Some(package.name()))
        };
        if self.attempts.iter().filter(of_platform).any(|attempt| attempt.outcome == Outcome::NoDevice) {
            return Some(format!("The {platform} plugin found no device: check the driver, and see `axtree doctor`."));
        }
        package.unpublished().or_else(|| Some(format!("Run `axtree install {platform}{flags}`.")))
    }

    fn failure(&self, what: &str, mends: &[String]) -> Error {
        let attempts: String = self.attempts.iter().map(|attempt| format!("\n  {attempt}")).collect();
        if self.attempts.last().is_some_and(|last| last.outcome == Outcome::OutOfMemory) {
            return err!(OutOfMemory, "{what}:{attempts}");
        }
        if self.is_busy() {
            let mend = "One process at a time can use a TPU, or its compiler. Wait for the other one, or end it. \
                        AXTREE_PLATFORM=cpu runs on the CPU meanwhile.";
            return err!(Plugin, "{what}:{attempts}\n{mend}");
        }
        let mends: String = mends.iter().map(|mend| format!("\n{mend}")).collect();
        err!(Plugin, "{what}:{attempts}{mends}")
    }
}

/// Where the active Python environment imports from.
fn python_folders() -> Vec<PathBuf> {
    let interpreter =
        settings::variable("VIRTUAL_ENV").map_or("python3".into(), |env| Path::new(&env).join("bin/python"));
    let program = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(interpreter).args(["-c", program]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // The empty entry is the working folder, from which no library should be loaded unasked.
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

/// libtpu takes a lock as it is initialized, and opens the chips for a client. Only its words tell why either failed.
fn busy_or(otherwise: Outcome, detail: String) -> SearchFailure {
    let signs = ["TPU is already in use", "libtpu multi-process lockfile", "Device or resource busy"];
    (if signs.iter().any(|sign| detail.contains(sign)) { Outcome::Busy } else { otherwise }, detail)
}

/// `cpu_devices` is given if the library is the CPU's plugin.
fn load(library: &Path, cpu_devices: Option<usize>) -> Result<Plugin, SearchFailure> {
    environment::prepare_for(library).map_err(|detail| (Outcome::Refused, detail))?;
    address_space::make_room(library, cpu_devices).map_err(|detail| (Outcome::OutOfMemory, detail))?;
    Plugin::load(library).map_err(|error| match error {
        LoadError::Dependency(detail) => (Outcome::MissingDependency, detail),
        LoadError::Version(detail) => (Outcome::WrongApiVersion, detail),
        LoadError::Broken(detail) => busy_or(Outcome::Broken, detail),
    })
}

fn connect(config: &Config, package: Option<Package>, library: &Path) -> Result<&'static Client, SearchFailure> {
    // A client's options depend on its platform, which a plugin tells only once it has a client.
    let name = library.file_name().unwrap_or_default().to_string_lossy().replace("gpu", "cuda");
    let named = Platform::ALL.into_iter().find(|platform| name.contains(&platform.to_string()));
    let platform = package.map(Package::platform).or(named).or(config.platform);
    if platform == Some(Platform::Cuda) {
        nvidia::prepare(library, InstallScope::Full, python_folders);
    }
    // In a job, both a TPU's plugin and any client wait for the other hosts as they start.
    let _working = pjrt::working();
    let plugin = load(library, (platform == Some(Platform::Cpu)).then(|| config.cpu_device_count()))?;
    let mut settings = platform.map(|platform| config.client_settings(platform)).unwrap_or_default();
    settings.extend(config.job_settings(platform));
    let client = Client::create(plugin, &settings).map_err(|error| busy_or(Outcome::NoDevice, error.to_string()))?;
    if let Some(wanted) = config.platform.filter(|wanted| wanted.to_string() != client.platform) {
        return Err((Outcome::WrongPlatform, format!("it is for {}, and {wanted} was asked for", client.platform)));
    }
    match package.map_or(&[][..], Package::needs).iter().find(|needed| !pjrt::preload(Path::new(needed))) {
        Some(needed) => Err((Outcome::MissingDependency, format!("{needed} is not installed"))),
        None => Ok(client),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A search on a machine with a GPU, where only the CPU's plugin is at hand.
    fn beside_a_gpu(config: Config) -> (Result<FoundPlugin>, Vec<Outcome>) {
        let library = install(Package::Cpu, InstallScope::Full).unwrap();
        let config = config.search_folder(library.parent().unwrap());
        let hardware = Hardware { tpu: false, gpu: true, gpu_driver: Some(580) };
        let mut search =
            Search { config: &config, hardware, python: Vec::new().into(), cache: None, attempts: Vec::new() };
        (search.client(), search.attempts.iter().map(|attempt| attempt.outcome).collect())
    }

    #[test]
    fn falling_back_to_the_cpu_warns_with_the_mend() {
        let (found, outcomes) = beside_a_gpu(Config::new());
        assert_eq!(outcomes, [Outcome::Absent, Outcome::Absent, Outcome::Loaded]);
        assert_eq!(found.unwrap().warning.unwrap().matches("`axtree install cuda`").count(), 1);
    }

    #[test]
    fn a_busy_tpu_is_an_error_and_the_cpu_is_not_tried() {
        let (config, hardware) = (Config::new(), Hardware { tpu: true, gpu: false, gpu_driver: None });
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("libtpu.so");
        std::fs::write(&library, "").unwrap();
        let (outcome, detail) = busy_or(Outcome::Broken, "The TPU is already in use by process with pid 7.".into());
        let attempts = vec![Attempt { package: Some("libtpu"), library: Some(library), outcome, detail }];
        let mut search =
            Search { config: &config, hardware, python: vec![folder.path().into()].into(), cache: None, attempts };
        assert!(search.client().err().unwrap().to_string().contains("Wait for the other one"));
        assert_eq!(search.attempts.len(), 1);
    }

    #[test]
    fn choosing_the_cpu_does_not_warn() {
        let (found, outcomes) = beside_a_gpu(Config::new().platform(Platform::Cpu));
        assert_eq!((found.unwrap().warning, outcomes), (None, vec![Outcome::Loaded]));
    }

    #[test]
    fn without_fallback_one_error_lists_the_attempts_and_the_mend() {
        let error = beside_a_gpu(Config::new().fallback(false)).0.err().unwrap().to_string();
        for part in ["jax-cuda13-pjrt: absent", "jax-cuda12-pjrt: absent", "`axtree install cuda`"] {
            assert!(error.contains(part), "{error}");
        }
    }
}
