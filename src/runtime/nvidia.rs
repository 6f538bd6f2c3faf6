//! Finding NVIDIA's libraries and compiler, in the wheels next to the CUDA plugin or anywhere on Python's path.

use std::cell::LazyCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::package::{InstallScope, Package};
use super::settings;
use crate::pjrt;

const TOOLKIT_FLAG: &str = "xla_gpu_cuda_data_dir";

/// The folder that contains `ptxas` and `libdevice`. Like the loaded libraries, it is shared by the whole process.
static TOOLKIT: OnceLock<String> = OnceLock::new();

/// Preloads the libraries that `plugin` will open by name, so that it gets these copies, and finds its CUDA toolkit.
///
/// Call this before loading the plugin, which opens the first library while it loads. `python` returns Python's path,
/// and is called only if something is not found next to the plugin.
pub(super) fn prepare(plugin: &Path, scope: InstallScope, python: impl FnOnce() -> Vec<PathBuf>) {
    let (plugin_root, python) = (plugin.ancestors().nth(3).map(Path::to_owned), LazyCell::new(python));
    let find = |look_in: &dyn Fn(&Path) -> Option<PathBuf>| {
        plugin_root.as_deref().and_then(look_in).or_else(|| python.iter().find_map(|root| look_in(root)))
    };
    // Only the path within a wheel reveals a plugin's CUDA version. For any other path, try both.
    let mut packages = vec![Package::Cuda13, Package::Cuda12];
    if let Some(&matching) = packages.iter().find(|package| plugin.ends_with(package.library())) {
        packages = vec![matching];
    }
    for package in packages {
        for name in package.nvidia_libraries(scope) {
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

/// Looks for `library` in each of NVIDIA's wheels that is unpacked in `root`.
fn in_any_wheel(root: &Path, library: &str) -> Option<PathBuf> {
    let wheels = fs::read_dir(root.join("nvidia")).into_iter().flatten().flatten();
    wheels.map(|wheel| wheel.path().join("lib").join(library)).find(|file| file.is_file())
}

/// `flags`, plus for CUDA the flag that names the toolkit, unless the user has set that in `XLA_FLAGS`.
///
/// Without the flag, XLA first tries a folder inside the working folder, and then the system's toolkit, which may have
/// any version.
pub(super) fn with_toolkit<'a>(platform: &str, flags: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    let is_set_by_user =
        || settings::variable("XLA_FLAGS").is_some_and(|flags| flags.to_string_lossy().contains(TOOLKIT_FLAG));
    let toolkit = TOOLKIT.get().filter(|_| platform == "cuda" && !is_set_by_user());
    flags.iter().copied().chain(toolkit.map(|toolkit| (TOOLKIT_FLAG, toolkit.as_str()))).collect()
}
