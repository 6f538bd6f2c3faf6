//! The Python environments that may hold the wheel of a plugin: the one that axtree's own wheel was installed into,
//! and the active one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::settings;

/// A file of axtree's wheel. A folder of packages that has it belongs to the environment of the command.
const WHEEL_MARKER: &str = "axtree/__init__.py";

/// Linux follows at most this many symbolic links in one path.
const MAX_LINKS: usize = 40;

/// The environment that axtree's wheel installed the running executable into.
struct WheelEnvironment {
    /// The `bin` folder that holds the command.
    scripts: PathBuf,
    /// The folders that hold the environment's packages, starting with those that hold axtree.
    site_packages: Vec<PathBuf>,
}

impl WheelEnvironment {
    /// Finds the environment from the executable's path alone, so it need not be active, and no Python runs.
    fn find() -> Option<Self> {
        executable_paths().iter().find_map(|executable| Self::around(executable))
    }

    fn around(executable: &Path) -> Option<Self> {
        let scripts = executable.parent()?.canonicalize().ok().filter(|folder| folder.ends_with("bin"))?;
        let prefix = scripts.parent().filter(|prefix| !is_shared(prefix))?;
        let mut site_packages = site_packages_under(prefix);
        let holds_axtree = |folder: &PathBuf| folder.join(WHEEL_MARKER).is_file();
        site_packages.sort_by_key(|folder| !holds_axtree(folder));
        site_packages.first().is_some_and(holds_axtree).then_some(Self { scripts, site_packages })
    }
}

/// Whether `folder` has the sticky bit, as `/tmp` does. Other users cannot replace a `bin` in such a folder, but they
/// can put packages next to it, so no library is loaded from there.
fn is_shared(folder: &Path) -> bool {
    const STICKY_BIT: u32 = 0o1000;
    fs::metadata(folder).is_ok_and(|metadata| metadata.mode() & STICKY_BIT != 0)
}

/// The folders where Python's installers put packages when they put scripts into `prefix/bin`.
fn site_packages_under(prefix: &Path) -> Vec<PathBuf> {
    // `pip install --target` uses the prefix itself, and `--home` uses `lib/python`.
    let mut folders = vec![prefix.to_owned(), prefix.join("lib/python")];
    // Fedora puts compiled packages into `lib64`, and Debian calls the last folder `dist-packages`.
    for lib in ["lib", "lib64"] {
        for entry in fs::read_dir(prefix.join(lib)).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("python") || name.starts_with("pypy") {
                folders.extend(["site-packages", "dist-packages"].map(|packages| entry.path().join(packages)));
            }
        }
    }
    // `lib64` is often a link to `lib`.
    let mut existing: Vec<PathBuf> = folders.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    existing.sort();
    existing.dedup();
    existing
}

/// The executable's real path, and then each symbolic link through which it was started.
///
/// pipx links to the command from outside its environment, so there the real path is the one in the environment. With
/// uv's `--link-mode symlink` it is the other way round: the environment holds a link into uv's cache.
fn executable_paths() -> Vec<PathBuf> {
    let Ok(real_path) = std::env::current_exe() else { return Vec::new() };
    let target_of = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let links = std::iter::successors(started_as(&real_path), target_of).take(MAX_LINKS);
    std::iter::once(real_path).chain(links.filter(|path| path.is_symlink())).collect()
}

/// The path that the first argument names, as a shell would look it up, if it does lead to `real_path`.
fn started_as(real_path: &Path) -> Option<PathBuf> {
    let program = PathBuf::from(std::env::args_os().next()?);
    let candidates = if program.components().count() > 1 {
        vec![program]
    } else {
        std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(&program)).collect()
    };
    candidates.into_iter().find(|candidate| candidate.canonicalize().is_ok_and(|resolved| resolved == real_path))
}

/// The folders of packages of the environment that the running executable was installed into. There are none unless
/// the executable came from axtree's wheel.
pub(super) fn own_site_packages() -> Vec<PathBuf> {
    WheelEnvironment::find().map(|environment| environment.site_packages).unwrap_or_default()
}

/// The folders that Python imports from: in the executable's own environment, and then in the active one. This starts
/// interpreters, which is slow.
pub(super) fn import_path() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(environment) = WheelEnvironment::find() {
        folders.extend(environment.site_packages);
        // An environment can inherit packages, as a venv with `--system-site-packages` does.
        folders.extend(import_path_of(&environment.scripts.join("python")));
    }
    let active_interpreter = match settings::variable("VIRTUAL_ENV") {
        Some(environment) => Path::new(&environment).join("bin/python"),
        None => "python3".into(),
    };
    folders.extend(import_path_of(&active_interpreter));
    folders
}

/// The `sys.path` of `interpreter`, or nothing if it cannot be run.
fn import_path_of(interpreter: &Path) -> Vec<PathBuf> {
    let program = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(interpreter).args(["-c", program]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // The empty entry means the working folder, and no library should be loaded from there unless the user asks.
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}
