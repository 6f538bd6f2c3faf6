//! What XLA needs of the process: its environment, its limits on memory, and the choice of a platform.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::{IN_WHEEL, Machine, library, outcome, outcomes, real_plugin};
use crate::checkpoints::fixture::{Folder, gpt2};

/// Reports each write to the environment, and whether the process had other threads then.
const WATCH_SETENV: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <sys/stat.h>
    int setenv(const char *name, const char *value, int replace) {
        struct stat threads;
        stat("/proc/self/task", &threads);
        fprintf(stderr, "%s %s\n", threads.st_nlink > 3 ? "racing" : "alone", name);
        return ((int (*)(const char *, const char *, int)) dlsym(RTLD_NEXT, "setenv"))(name, value, replace);
    }"#;

/// Starts a thread before any code of axtree runs, as the host of a shared library may have.
const START_THREAD: &str = r#"
    #include <pthread.h>
    #include <unistd.h>
    static void *idle(void *unused) { for (;;) pause(); }
    __attribute__((constructor)) void start() { pthread_t thread; pthread_create(&thread, 0, idle, 0); }"#;

/// Makes NVIDIA's device file seem to exist.
const SHOW_A_GPU: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <string.h>
    static const char *swap(const char *path) { return path && !strcmp(path, "/dev/nvidiactl") ? "/dev/null" : path; }
    int statx(int folder, const char *path, int flags, unsigned mask, void *out) {
        return ((int (*)(int, const char *, int, unsigned, void *)) dlsym(RTLD_NEXT, "statx"))(folder, swap(path), flags, mask, out);
    }
    int stat64(const char *path, void *out) {
        return ((int (*)(const char *, void *)) dlsym(RTLD_NEXT, "stat64"))(swap(path), out);
    }"#;

impl Machine {
    fn with_cached_plugin() -> Self {
        let machine = Self::new();
        machine.link_plugin(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"));
        machine
    }

    /// A resize that needs XLA for a mean.
    fn resize(&self, model: &Folder) -> Command {
        let mut command = self.axtree(&["resize", "--axis", "vocab=+1", "--force", "-o", "out"]);
        command.arg(model.path());
        command
    }
}

fn limit(command: &mut Command, resource: Resource, mebibytes: u64) -> &mut Command {
    let bytes = Some(mebibytes << 20);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, Rlimit { current: bytes, maximum: bytes })?)) }
}

#[test]
fn the_environment_is_written_only_while_there_is_one_thread() {
    let machine = Machine::with_cached_plugin();
    let watch = library(&machine, "watch.so", WATCH_SETENV, None);
    let (_, errors) = outcome(machine.resize(&gpt2()).env("LD_PRELOAD", watch), 0);
    assert!(errors.starts_with("alone TF_CPP_MIN_LOG_LEVEL\n"), "{errors}");
    assert!(errors.lines().all(|line| line.starts_with("alone ")), "{errors}");
}

#[test]
fn if_threads_came_first_nothing_is_written_and_libtpu_is_refused() {
    let machine = Machine::with_cached_plugin();
    let host = library(&machine, "host.so", &format!("{WATCH_SETENV}{START_THREAD}"), None);
    let (report, errors) = outcome(machine.doctor().env("LD_PRELOAD", &host), 0);
    assert!(!errors.contains("racing") && !errors.contains("alone"), "{errors}");

    let source = r#"
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void tell() { fprintf(stderr, "ran with %s;", getenv("TPU_SKIP_MDS_QUERY")); }"#;
    let mut doctor = machine.doctor();
    doctor.env("LD_PRELOAD", &host).env("AXTREE_PLUGIN", library(&machine, "renamed.so", source, None));
    let (unguarded, errors) = outcome(&mut doctor, 1);
    let has_tpu = report["hardware"]["tpu"] == true;
    assert_eq!((outcomes(&unguarded) == ["refused"], errors.contains("ran with")), (!has_tpu, has_tpu), "{errors}");
    assert!(outcome(doctor.env("TPU_SKIP_MDS_QUERY", "1"), 1).1.contains("ran with 1;"));
}

#[test]
fn the_users_log_level_is_kept() {
    let machine = Machine::with_cached_plugin();
    assert!(outcome(machine.doctor().env("TF_CPP_MIN_LOG_LEVEL", "0"), 0).1.contains("cpu_device_count"));
}

#[test]
fn too_low_a_limit_on_memory_is_explained_and_any_higher_one_works() {
    let (machine, model) = (Machine::new(), gpt2());
    let run = |resource, mebibytes| {
        let mut command = machine.resize(&model);
        command.env("AXTREE_PLUGIN_PATH", real_plugin().parent().unwrap()).env("AXTREE_DISK_CACHE", "0");
        let output = limit(&mut command, resource, mebibytes).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    for (resource, low, flag) in [(Resource::As, 200, "`ulimit -v`"), (Resource::Data, 50, "`ulimit -d`")] {
        let (code, errors) = run(resource, low);
        assert!(
            code == Some(1) && errors.contains(flag) && errors.contains(&format!("limit is {low} MiB")),
            "{errors}"
        );
        assert!(!errors.contains("install"), "{errors}");
        let stated: u64 = errors.split_once("at least ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        // Unless threads share a heap, XLA aborts at some of the higher limits and not at others.
        let extras: &[u64] = if resource == Resource::As { &[70, 130, 190, 250, 310] } else { &[20] };
        for extra in extras {
            assert_eq!(run(resource, stated + extra), (Some(0), String::new()), "{stated} + {extra}");
        }
    }
}

#[test]
fn an_abort_under_a_limit_on_memory_names_the_limit() {
    let machine = Machine::new();
    let source = "#include <stdlib.h>\nvoid *GetPjrtApi() { if (!malloc(1L << 40)) abort(); return 0; }";
    let greedy = library(&machine, "greedy.so", source, None);
    let (report, errors) = outcome(limit(machine.doctor().env("AXTREE_PLUGIN", greedy), Resource::As, 100_000), 1);
    assert_eq!(report["error_kind"], "out_of_memory");
    assert!(errors.contains("limited to 100000 MiB") && errors.contains("`ulimit -v`"), "{errors}");
}

#[test]
fn checkpoint_commands_leave_an_accelerator_alone_unless_told_otherwise() {
    let (machine, model) = (Machine::with_cached_plugin(), gpt2());
    let gpu = library(&machine, "gpu.so", SHOW_A_GPU, None);
    let source = "#include <stdio.h>\n__attribute__((constructor)) void tell() { fputs(\"CUDA started\", stderr); }";
    let cuda = library(&machine, "mine/xla_cuda_plugin.so", source, None);
    let errors = |mut command: Command, variables: &[(&str, &str)], code| {
        command.env_remove("AXTREE_PLATFORM").env("LD_PRELOAD", &gpu).env("AXTREE_PLUGIN_PATH", "mine");
        outcome(command.envs(variables.iter().copied()), code).1
    };
    assert!(errors(machine.doctor(), &[], 0).contains("CUDA started"));
    assert_eq!(errors(machine.resize(&model), &[], 0), "");
    assert_eq!(errors(machine.resize(&model), &[("AXTREE_FALLBACK", "0")], 0), "");
    for choice in [("AXTREE_PLATFORM", "cuda"), ("AXTREE_PLUGIN", cuda.to_str().unwrap())] {
        assert!(errors(machine.resize(&model), &[choice], 1).contains("CUDA started"));
    }
}
