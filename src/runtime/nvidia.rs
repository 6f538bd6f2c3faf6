//! NVIDIA's libraries and compiler, in the wheels beside the CUDA plugin's or anywhere on Python's path.

use std::cell::LazyCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::package::{InstallScope, Package};
use super::settings;
use crate::pjrt;

const TOOLKIT_FLAG: &str = "xla_gpu_cuda_data_dir";

/// The folder that has `ptxas` and `libdevice`. Like the loaded libraries, it belongs to the whole process.
static TOOLKIT: OnceLock<String> = OnceLock::new();

/// Loads the libraries that `plugin` will ask for by name, so that it gets these copies, and finds its toolkit.
/// Call it before the plugin is loaded: it asks for the first one as it loads.
/// `python` gives Python's path, and is called only if something is not beside the plugin.
pub(super) fn prepare(plugin: &Path, extent: InstallScope, python: impl FnOnce() -> Vec<PathBuf>) {
    let (beside, python) = (plugin.ancestors().nth(3).map(Path::to_owned), LazyCell::new(python));
    let find = |in_root: &dyn Fn(&Path) -> Option<PathBuf>| {
        beside.as_deref().and_then(in_root).or_else(|| python.iter().find_map(|root| in_root(root)))
    };
    // A plugin that is not in its wheel does not tell its version of CUDA.
    let mut packages = vec![Package::Cuda13, Package::Cuda12];
    if let Some(&known) = packages.iter().find(|package| plugin.ends_with(package.library())) {
        packages = vec![known];
    }
    for package in packages {
        for name in package.nvidia_libraries(extent) {
            if let Some(file) = find(&|root| in_any_wheel(root, name)) {
                let loaded = pjrt::preload(&file);
                tracing::debug!(library = %file.display(), loaded, "tried a library of NVIDIA's");
            }
        }
        let folder = if package == Package::Cuda13 { "nvidia/cu13" } else { "nvidia/cuda_nvcc" };
        let toolkit = find(&|root| Some(root.join(folder)).filter(|toolkit| toolkit.join("bin/ptxas").is_file()));
        if let Some(toolkit) = toolkit.as_deref().and_then(Path::to_str) {
            TOOLKIT.get_or_init(|| toolkit.into());
        }
    }
}

fn in_any_wheel(root: &Path, library: &str) -> Option<PathBuf> {
    let wheels = fs::read_dir(root.join("nvidia")).into_iter().flatten().flatten();
    wheels.map(|wheel| wheel.path().join("lib").join(library)).find(|file| file.is_file())
}

/// `flags`, and for CUDA the one that names the toolkit, unless the user has. Without it XLA first tries a folder in
/// the working one, and then the system's toolkit, which may be of any version.
pub(super) fn with_toolkit<'a>(platform: &str, flags: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    let is_named =
        || settings::variable("XLA_FLAGS").is_some_and(|flags| flags.to_string_lossy().contains(TOOLKIT_FLAG));
    let toolkit = TOOLKIT.get().filter(|_| platform == "cuda" && !is_named());
    flags.iter().copied().chain(toolkit.map(|toolkit| (TOOLKIT_FLAG, toolkit.as_str()))).collect()
}
