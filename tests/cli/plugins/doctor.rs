//! Which plugin is found, and what is said about those that do not work.

use std::fs;
use std::io::Read;
use std::process::Command;

use super::{IN_WHEEL, Machine, library, outcome, outcomes, real_plugin};

#[test]
fn doctor_shows_the_machine_and_xla_stays_quiet() {
    let machine = Machine::new();
    let run = |arguments| {
        machine.axtree(arguments).env("AXTREE_PLUGIN", real_plugin()).env("AXTREE_CPU_DEVICES", "2").output().unwrap()
    };
    let (text, json) = (run(&["doctor"]), run(&["doctor", "--json"]));
    assert!(text.status.success() && text.stderr.is_empty(), "{text:?}");
    let text = String::from_utf8(text.stdout).unwrap();
    for part in
        ["threads", "gpu", "tpu", "xla_cpu_pjrt.so: loaded", "C API 0.81", "cpu:1", "executables: 4 in", "ran on each"]
    {
        assert!(text.contains(part), "no `{part}` in\n{text}");
    }
    let report: serde_json::Value = serde_json::from_slice(&json.stdout).unwrap();
    assert!(report["error"].is_null() && report["devices"][1]["name"] == "cpu:1", "{report}");
}

#[test]
fn the_users_folders_come_before_the_executables_the_cache_and_python() {
    let machine = Machine::new();
    machine.script("bin/python3", "echo; echo $HERE/site");
    fs::copy(env!("CARGO_BIN_EXE_axtree"), machine.path("app/axtree")).unwrap();
    let places = [
        format!("site/{IN_WHEEL}"),
        format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"),
        "app/xla_cpu_pjrt.so".into(),
        format!("second/{IN_WHEEL}"),
        "first/xla_cpu_pjrt.so".into(),
    ];
    let mut doctor = Command::new(machine.path("app/axtree"));
    let usual = machine.doctor();
    doctor.args(usual.get_args()).env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    doctor.env("AXTREE_PLUGIN_PATH", std::env::join_paths(["first", "second"].map(|name| machine.path(name))).unwrap());
    for place in places {
        let library = machine.link_plugin(&place);
        assert_eq!(outcome(&mut doctor, 0).0["plugin"]["library"], library.to_str().unwrap());
    }
}

#[test]
fn a_plugin_in_the_working_folder_is_not_loaded_unasked() {
    let machine = Machine::new();
    machine.script("bin/python3", "echo; echo .");
    machine.link_plugin("xla_cpu_pjrt.so");
    assert_eq!(outcomes(&outcome(machine.doctor().env("AXTREE_OFFLINE", "1"), 1).0), ["absent"]);
    outcome(machine.doctor().env("AXTREE_PLUGIN", "xla_cpu_pjrt.so"), 0);
}

/// A plugin that has a version and no functions.
fn with_version(major: i32, minor: i32) -> String {
    format!(
        "struct {{ long head[4]; int major, minor; }} api = {{{{40}}, {major}, {minor}}}; void *GetPjrtApi() {{ return &api; }}"
    )
}

#[test]
fn a_named_plugin_that_is_broken_fails_with_the_cause_and_nothing_else_is_tried() {
    let machine = Machine::new();
    machine.link_plugin(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
    let written = |name, bytes: &[u8]| fs::write(machine.path(name), bytes).map(|()| machine.path(name)).unwrap();
    let mut start = vec![0; 1 << 20];
    fs::File::open(real_plugin()).unwrap().read_exact(&mut start).unwrap();
    let gone = library(&machine, "libgone.so", "void gone() {}", None);
    let needy = library(&machine, "needy.so", "void gone(); void *GetPjrtApi() { gone(); return 0; }", Some(&gone));
    fs::remove_file(gone).unwrap();
    let cases = [
        (machine.path("nowhere.so"), "absent", "no such file"),
        (written("empty.so", b""), "broken", "empty.so"),
        (written("text.so", &[b'x'; 200]), "broken", "text.so"),
        (written("cut.so", &start), "broken", "truncated"),
        (library(&machine, "other.so", "void other() {}", None), "broken", "GetPjrtApi"),
        (library(&machine, "null.so", "void *GetPjrtApi() { return 0; }", None), "broken", "GetPjrtApi"),
        (library(&machine, "bare.so", &with_version(0, 81), None), "broken", "lacks"),
        (library(&machine, "old.so", &with_version(0, 54), None), "wrong_api_version", "0.54"),
        (library(&machine, "new.so", &with_version(1, 90), None), "wrong_api_version", "1.90"),
        (needy, "missing_dependency", "libgone.so"),
    ];
    for (path, expected, cause) in cases {
        let (report, errors) = outcome(machine.doctor().env("AXTREE_PLUGIN", path), 1);
        assert_eq!(outcomes(&report), [expected]);
        assert!(errors.contains(cause) && report["plugin"].is_null(), "{errors}");
    }
}

#[test]
fn a_broken_plugin_in_a_search_folder_is_recorded_and_passed_over() {
    let machine = Machine::new();
    library(&machine, "mine/xla_cpu_pjrt.so", &with_version(0, 1), None);
    machine.link_plugin(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
    let (report, _) = outcome(machine.doctor().env("AXTREE_PLUGIN_PATH", "mine"), 0);
    assert_eq!(outcomes(&report), ["wrong_api_version", "loaded"]);
}

#[test]
fn without_a_tpu_any_plugin_is_loaded_with_the_metadata_query_turned_off() {
    let machine = Machine::new();
    let source = r#"
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void tell() { fprintf(stderr, "skip=%s;", getenv("TPU_SKIP_MDS_QUERY")); }"#;
    let witness = library(&machine, "witness.so", source, None);
    let (report, errors) = outcome(machine.doctor().env("AXTREE_PLUGIN", witness).env("TPU_SKIP_MDS_QUERY", "0"), 1);
    assert!(errors.starts_with(if report["hardware"]["tpu"] == true { "skip=0;" } else { "skip=1;" }), "{errors}");
}

#[test]
fn a_chosen_platform_has_no_fallback_and_is_not_installed_unasked() {
    let machine = Machine::new();
    machine.script("bin/python3", "[ $1 = -c ] || touch $HERE/asked");
    let cpu = machine.link_plugin(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
    for platform in ["cuda", "tpu"] {
        let (report, errors) = outcome(machine.doctor().env("AXTREE_PLATFORM", platform), 1);
        assert!(outcomes(&report).iter().all(|&outcome| outcome == "absent"));
        assert!(errors.contains(&format!("Run `axtree install {platform}`")), "{errors}");
    }
    let (report, _) = outcome(machine.doctor().env("AXTREE_PLATFORM", "cuda").env("AXTREE_PLUGIN", cpu), 1);
    assert_eq!(outcomes(&report), ["wrong_platform"]);
    let (_, errors) = outcome(&mut machine.axtree(&["doctor", "--compile-for", "cuda:h100"]), 1);
    assert!(errors.contains("`axtree install cuda --compile-only`"), "{errors}");
    assert!(!machine.path("asked").exists());
}

#[test]
fn bad_settings_are_named() {
    let machine = Machine::new();
    for name in ["AXTREE_PLATFORM", "AXTREE_CPU_DEVICES", "AXTREE_GPU_MEMORY_FRACTION", "AXTREE_MAX_EXECUTABLES"] {
        let (_, errors) = outcome(machine.doctor().env(name, "lots"), 1);
        assert!(errors.contains(name) && errors.contains("lots"), "{errors}");
    }
    assert!(outcome(&mut machine.axtree(&["doctor", "--compile-for", "h100"]), 1).1.contains("`cuda:h100`"));
    assert!(outcome(&mut machine.axtree(&["install", "rocm"]), 2).1.contains("cpu, cuda, tpu"));
}

#[test]
fn doctor_compares_fused_attention_and_a_variable_turns_it_off() {
    let machine = Machine::new();
    for fuses in ["1", "0"] {
        let (mut doctor, dumps) = (machine.axtree(&["doctor", "--attention", "--json"]), tempfile::tempdir().unwrap());
        doctor.env("AXTREE_PLUGIN", real_plugin()).env("AXTREE_FUSED_KERNELS", fuses);
        let run = doctor.env("XLA_FLAGS", format!("--xla_dump_to={}", dumps.path().display())).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&run.stdout).unwrap();
        assert!(run.status.success() && (1e-4..0.01).contains(&report["attention_error"].as_f64().unwrap()), "{run:?}");
        let mut programs =
            fs::read_dir(&dumps).unwrap().filter_map(|file| fs::read_to_string(file.unwrap().path()).ok());
        assert_eq!(programs.any(|text| text.contains("axtree_attention_backward")), fuses == "1");
    }
}
