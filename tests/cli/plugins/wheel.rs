//! The command as its wheel installs it: it finds the plugin in its own Python environment, which is not active.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{IN_WHEEL, Machine, outcome, outcomes};

/// A machine that has the command at `executable`, and axtree's Python package in the folder `site_packages`.
fn with_wheel(executable: &str, site_packages: &str) -> Machine {
    let (machine, built) = (Machine::new(), env!("CARGO_BIN_EXE_axtree"));
    let installed = machine.path(executable);
    fs::hard_link(built, &installed).or_else(|_| fs::copy(built, &installed).map(drop)).unwrap();
    fs::write(machine.path(&format!("{site_packages}/axtree/__init__.py")), "").unwrap();
    machine
}

/// `axtree doctor --json`, started as `program`, and forbidden to download anything.
fn doctor(machine: &Machine, program: &str) -> Command {
    let (usual, mut command) = (machine.doctor(), Command::new(machine.path(program)));
    command.args(usual.get_args()).env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("AXTREE_OFFLINE", "1");
    command
}

#[track_caller]
fn assert_loads(doctor: &mut Command, library: &Path) {
    let (report, _) = outcome(doctor, 0);
    // The library is a link to the real plugin, so only its folder is resolved.
    let folder_of = |library: &Path| library.parent().unwrap().canonicalize().unwrap();
    assert_eq!(folder_of(Path::new(report["plugin"]["library"].as_str().unwrap())), folder_of(library));
    assert_eq!(outcomes(&report), ["loaded"]);
}

#[test]
fn the_plugin_is_found_in_each_layout_that_installers_use() {
    for (axtree_folder, plugin_folder) in [
        ("env/lib/python3.12/site-packages", "env/lib/python3.12/site-packages"),
        ("env/lib64/python3.13t/site-packages", "env/lib/python3.13t/site-packages"),
        ("env/lib/python3/dist-packages", "env/lib/python3/dist-packages"),
        ("env", "env"),
    ] {
        let machine = with_wheel("env/bin/axtree", axtree_folder);
        let library = machine.link_plugin(&format!("{plugin_folder}/{IN_WHEEL}"));
        assert_loads(&mut doctor(&machine, "env/bin/axtree"), &library);
    }
}

#[test]
fn the_environment_is_found_through_links_into_it_and_out_of_it() {
    let site_packages = "env/lib/python3.12/site-packages";
    for executable in ["env/bin/axtree", "store/axtree"] {
        let machine = with_wheel(executable, site_packages);
        let library = machine.link_plugin(&format!("{site_packages}/{IN_WHEEL}"));
        if executable == "store/axtree" {
            symlink(machine.path(executable), machine.path("env/bin/axtree")).unwrap();
        }
        symlink("../env/bin/axtree", machine.path("bin/axtree")).unwrap();
        assert_loads(&mut doctor(&machine, "bin/axtree"), &library);
        // This is how a shell starts a command that it found on `PATH`.
        assert_loads(doctor(&machine, "bin/axtree").arg0("axtree"), &library);
    }
}

#[test]
fn the_plugin_beside_axtree_comes_before_the_cache_and_other_versions_of_python() {
    let machine = with_wheel("env/bin/axtree", "env/lib/python3.12/site-packages");
    machine.link_plugin(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
    machine.link_plugin(&format!("env/lib/python3.11/site-packages/{IN_WHEEL}"));
    let library = machine.link_plugin(&format!("env/lib/python3.12/site-packages/{IN_WHEEL}"));
    assert_loads(&mut doctor(&machine, "env/bin/axtree"), &library);
}

#[test]
fn a_plugin_that_the_environment_inherits_is_found_by_its_interpreter() {
    let machine = with_wheel("env/bin/axtree", "env/lib/python3.12/site-packages");
    machine.script("env/bin/python", "echo $HERE/system");
    let library = machine.link_plugin(&format!("system/{IN_WHEEL}"));
    assert_loads(&mut doctor(&machine, "env/bin/axtree"), &library);
}

#[test]
fn a_command_that_did_not_come_from_the_wheel_ignores_the_packages_near_it() {
    let machine = with_wheel("env/bin/axtree", "elsewhere");
    machine.link_plugin(&format!("env/lib/python3.12/site-packages/{IN_WHEEL}"));
    let (report, _) = outcome(&mut doctor(&machine, "env/bin/axtree"), 1);
    assert_eq!((outcomes(&report), &report["error_kind"]), (vec!["absent"], &Value::from("plugin")));
}

#[test]
fn a_folder_that_users_share_is_not_taken_for_an_environment() {
    let machine = with_wheel("shared/bin/axtree", "shared");
    machine.link_plugin(&format!("shared/{IN_WHEEL}"));
    fs::set_permissions(machine.path("shared"), fs::Permissions::from_mode(0o1777)).unwrap();
    let (report, _) = outcome(&mut doctor(&machine, "shared/bin/axtree"), 1);
    assert_eq!(outcomes(&report), ["absent"]);
}

#[test]
fn the_wheel_depends_on_the_plugin_that_the_command_would_download() {
    let project: toml::Table = include_str!("../../../pyproject.toml").parse().unwrap();
    let dependencies = project["project"]["dependencies"].as_array().unwrap();
    let [requirement] = &dependencies[..] else { panic!("expected one dependency, found {dependencies:?}") };

    // Forbidden to download, the command prints the pip command that would install the plugin.
    let (_, errors) = outcome(Machine::new().axtree(&["install", "cpu"]).env("AXTREE_OFFLINE", "1"), 1);
    assert!(errors.split_whitespace().any(|word| Some(word) == requirement.as_str()), "{requirement}: {errors}");
}
