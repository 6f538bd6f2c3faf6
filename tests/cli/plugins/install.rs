//! Installing, with stand-ins for `pip` and `uv`, so that nothing is downloaded.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{IN_WHEEL, Machine, outcome, outcomes, real_plugin};

impl Machine {
    /// An installer that notes its requirements in `asked`, runs `midway`, and links the real CPU
    /// plugin as `library`.
    pub(super) fn installer(&self, name: &str, library: &str, midway: &str) {
        let body = format!(
            r#"[ "$1" = -c ] && exit
            while [ $# -gt 0 ]; do
                case $1 in --target) library=$2/{library} ;; -r) cat "$2" >> $HERE/asked ;; esac
                shift
            done
            mkdir -p "$(dirname "$library")"
            {midway}
            ln -sf '{}' "$library""#,
            real_plugin().display()
        );
        self.script(&format!("bin/{name}"), &body);
    }

    pub(super) fn asked(&self) -> String {
        fs::read_to_string(self.path("asked")).unwrap_or_default()
    }

    /// What is in the cache of plugins, besides its lock.
    fn installed(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("cache/plugins")).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).filter(|name| name != ".lock").collect()
    }
}

#[test]
fn first_use_installs_once_with_one_line_of_notice_by_any_installer() {
    for installer in ["python3", "uv", "pip"] {
        let machine = Machine::new();
        machine.installer(installer, IN_WHEEL, "echo chatter; echo more >&2");
        let (report, notice) = outcome(&mut machine.doctor(), 0);
        assert_eq!(outcomes(&report), ["absent", "loaded"]);
        assert!(
            notice.starts_with("axtree: installing xla-cpu-pjrt==0.0.1") && notice.lines().count() == 1,
            "{notice}"
        );
        assert_eq!(outcome(&mut machine.doctor(), 0).1, "");
        assert_eq!(machine.asked().matches("xla-cpu-pjrt==0.0.1 --hash=sha256:").count(), 1);
    }
}

#[test]
fn processes_that_start_at_once_share_one_install() {
    let machine = Machine::new();
    machine.installer("python3", IN_WHEEL, r#"echo half > "$library"; sleep 1"#);
    let notices: Vec<String> = std::thread::scope(|scope| {
        let runs: Vec<_> = (0..4).map(|_| scope.spawn(|| outcome(&mut machine.doctor(), 0).1)).collect();
        runs.into_iter().map(|run| run.join().unwrap()).collect()
    });
    assert_eq!((notices.concat().lines().count(), machine.asked().lines().count()), (1, 1));
}

#[test]
fn an_install_that_is_killed_halfway_is_not_used_and_is_cleared_away() {
    let machine = Machine::new();
    machine.installer("python3", IN_WHEEL, r#"echo half > "$library"; touch $HERE/halfway; sleep 100"#);
    let mut first = machine.doctor().process_group(0).stderr(Stdio::null()).spawn().unwrap();
    while !machine.path("halfway").exists() {
        assert!(first.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    rustix::process::kill_process_group(rustix::process::Pid::from_child(&first), rustix::process::Signal::KILL)
        .unwrap();
    first.wait().unwrap();

    machine.installer("python3", IN_WHEEL, "");
    assert_eq!(outcomes(&outcome(&mut machine.doctor(), 0).0), ["absent", "loaded"]);
    assert_eq!(machine.installed(), ["xla-cpu-pjrt-0.0.1"]);
}

#[test]
fn a_cached_plugin_that_was_cut_short_is_installed_again() {
    let machine = Machine::new();
    machine.installer("python3", IN_WHEEL, "");
    let mut cut = fs::File::create(machine.path(&format!("cache/plugins/xla-cpu-pjrt-0.0.1/{IN_WHEEL}"))).unwrap();
    std::io::copy(&mut std::io::Read::take(fs::File::open(real_plugin()).unwrap(), 1 << 20), &mut cut).unwrap();
    assert_eq!(outcomes(&outcome(&mut machine.doctor(), 0).0), ["broken", "loaded"]);
}

/// The real `pip`, with a local folder in place of its index, since it is `pip` that checks the hash.
#[test]
fn a_wheel_with_the_wrong_hash_is_refused() {
    let machine = Machine::new();
    let forge = format!(
        "import sys, zipfile\n\
         with zipfile.ZipFile(sys.argv[1], 'w') as wheel:\n \
          wheel.writestr('{IN_WHEEL}', 'not XLA')\n \
          wheel.writestr('xla_cpu_pjrt-0.0.1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: xla-cpu-pjrt\\nVersion: 0.0.1\\n')\n \
          wheel.writestr('xla_cpu_pjrt-0.0.1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')\n \
          wheel.writestr('xla_cpu_pjrt-0.0.1.dist-info/RECORD', '')\n\
         print(sys.executable, end='')"
    );
    let wheel = machine.path("wheels/xla_cpu_pjrt-0.0.1-py3-none-any.whl");
    let python =
        String::from_utf8(Command::new("python3").args(["-c", &forge]).arg(wheel).output().unwrap().stdout).unwrap();
    machine.script("bin/python3", &format!(r#"PIP_NO_INDEX=1 PIP_FIND_LINKS=$HERE/wheels exec '{python}' "$@""#));
    let (_, errors) = outcome(&mut machine.axtree(&["install", "cpu"]), 1);
    assert!(errors.contains("DO NOT MATCH THE HASHES"), "{errors}");
    assert!(machine.installed().is_empty());
}

#[test]
fn offline_nothing_is_fetched_and_the_command_in_the_error_mends_it() {
    let machine = Machine::new();
    machine.installer("python3", IN_WHEEL, "");
    let offline = |code| {
        outcome(machine.doctor().env("AXTREE_OFFLINE", "1").env("AXTREE_CACHE_DIR", machine.path("it's here")), code).1
    };
    let errors = offline(1);
    assert!(errors.contains("AXTREE_OFFLINE") && machine.asked().is_empty(), "{errors}");
    let command = errors.lines().last().unwrap();
    assert!(Command::new("/bin/sh").args(["-c", command]).env("PATH", machine.path("bin")).status().unwrap().success());
    assert_eq!(offline(0), "");
}

#[test]
fn with_no_installer_the_error_says_what_is_needed() {
    let (_, errors) = outcome(&mut Machine::new().doctor(), 1);
    assert!(errors.contains("pip or uv") && errors.contains("python3 -m pip install"), "{errors}");
}

#[test]
fn only_a_full_cuda_install_has_the_large_libraries() {
    for (flags, large) in [(&["--compile-only"][..], false), (&[], true)] {
        let machine = Machine::new();
        let older = r#"mkdir "${library%13/*}12"; ln -s /bin/sh "${library%13/*}12/xla_cuda_plugin.so""#;
        machine.installer("python3", "jax_plugins/xla_cuda13/xla_cuda_plugin.so", older);
        outcome(machine.axtree(&["install", "cuda"]).args(flags), 0);
        let asked = machine.asked();
        assert!(asked.starts_with("jax-cuda1") && asked.contains("nvcc"), "{asked}");
        assert_eq!((asked.contains("cudnn"), asked.contains("cublas")), (large, large));
    }
}
