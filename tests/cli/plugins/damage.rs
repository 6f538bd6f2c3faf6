//! A plugin in the cache that is no longer what was installed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::{IN_WHEEL, Machine, outcome, outcomes, real_plugin};

/// A machine whose cache has a copy of the real wheel, as pip left it, and whose installer works.
fn with_installed_wheel() -> (Machine, PathBuf) {
    let machine = Machine::new();
    machine.installer("python3", IN_WHEEL, "");
    let (wheel, copy) =
        (real_plugin().ancestors().nth(3).unwrap().to_owned(), machine.path("cache/plugins/xla-cpu-pjrt-0.0.1"));
    assert!(std::process::Command::new("cp").arg("-a").args([&wheel, &copy]).status().unwrap().success());
    (machine, copy)
}

/// Changes one byte in the middle of the library's code, which the system's loader does not notice.
fn flip_a_byte(library: &File) {
    let (middle, mut byte) = (library.metadata().unwrap().len() / 2, [0]);
    library.read_exact_at(&mut byte, middle).unwrap();
    library.write_all_at(&[!byte[0]], middle).unwrap();
}

fn open(path: PathBuf) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

#[test]
fn a_changed_plugin_is_not_loaded_and_is_installed_again() {
    let (machine, wheel) = with_installed_wheel();
    assert_eq!(outcomes(&outcome(&mut machine.doctor(), 0).0), ["loaded"]);
    flip_a_byte(&open(wheel.join(IN_WHEEL)));
    let (_, errors) = outcome(machine.doctor().env("AXTREE_OFFLINE", "1"), 1);
    assert!(errors.contains("is damaged") && errors.contains("pip install") && machine.asked().is_empty(), "{errors}");

    let (report, notice) = outcome(&mut machine.doctor(), 0);
    assert_eq!(outcomes(&report), ["broken", "loaded"]);
    assert!(notice.contains("xla_cpu_pjrt.so has changed since it was installed"), "{notice}");
    assert_eq!(outcomes(&outcome(&mut machine.doctor(), 0).0), ["loaded"]);
}

#[test]
fn install_mends_damage_that_leaves_size_and_time_as_they_were() {
    let (machine, wheel) = with_installed_wheel();
    assert_eq!(outcome(&mut machine.axtree(&["install", "cpu"]), 0).1, "");
    let library = open(wheel.join(IN_WHEEL));
    let modified = library.metadata().unwrap().modified().unwrap();
    flip_a_byte(&library);
    library.set_modified(modified).unwrap();
    assert!(outcome(&mut machine.axtree(&["install", "cpu"]), 0).1.contains("has changed"));
    assert_eq!(fs::read_link(wheel.join(IN_WHEEL)).unwrap(), real_plugin());
}

#[test]
fn install_mends_a_wheel_that_has_lost_another_file() {
    let (machine, wheel) = with_installed_wheel();
    fs::remove_file(wheel.join("xla_plugins/xla_cpu_pjrt/include/pjrt_c_api.h")).unwrap();
    assert!(outcome(&mut machine.axtree(&["install", "cpu"]), 0).1.contains("pjrt_c_api.h cannot be read"));
    assert_eq!(machine.asked().lines().count(), 1);
}

#[test]
fn a_plugin_that_is_no_library_is_installed_again_even_with_no_record_of_it() {
    for (command, content) in [(&["install", "cpu"][..], &b"<html>"[..]), (&["doctor"], &[0; 4096])] {
        let machine = Machine::new();
        machine.installer("python3", IN_WHEEL, "");
        let library = machine.path(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
        fs::write(&library, content).unwrap();
        assert!(outcome(&mut machine.axtree(command), 0).1.contains("is not a library"));
        assert_eq!(fs::read_link(library).unwrap(), real_plugin());
    }
}
