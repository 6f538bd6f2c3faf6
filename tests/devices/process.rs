//! What would hang or kill the process, or outlives it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use assert_cmd::Command;
use axtree::ErrorKind;
use axtree::devices::{shard, to_device};
use axtree::prelude::*;

use crate::{assert_fails, by, counting, devices};

const CHILD: &str = "AXTREE_TEST_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// This binary again, to run only `test`, which then sees `is_child`.
fn child(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("process::{test}"), "--nocapture"]).timeout(Duration::from_secs(300));
    command.env(CHILD, "1").env_remove("TF_CPP_MIN_LOG_LEVEL");
    command
}

/// Runs a child, which must pass, exit cleanly and leave standard error alone.
#[track_caller]
fn passes_quietly(child: &mut Command) -> String {
    let output = String::from_utf8(child.assert().success().stderr("").get_output().stdout.clone()).unwrap();
    assert!(output.contains("1 passed"), "{output}");
    output
}

/// Launches matrix products, on one device and on all, and returns while they run.
fn start_work() -> Result<()> {
    let step = jit(|x: &NamedArray| x.dot(&x.rename_all(&[("a", "b"), ("b", "c")])?, "b")?.tanh()?.rename("c", "b"));
    // At this size the CPU runs code that it generates into statics.
    let whole = counting([("a", 256), ("b", 256)]);
    let sharded = shard(&whole, &by(&[("a", "data")]))?;
    block_until_ready(&(step.call(&sharded)?, step.call(&whole)?))?;
    (0..14).try_fold(whole, |x, _| step.call(&x))?;
    step.call(&sharded)?;
    std::thread::sleep(Duration::from_millis(1));
    Ok(())
}

#[test]
fn returning_from_main_with_work_in_flight_is_safe() {
    if !is_child() {
        return (0..10)
            .for_each(|_| drop(passes_quietly(&mut child("returning_from_main_with_work_in_flight_is_safe"))));
    }
    let (started, wait) = std::sync::mpsc::channel();
    // This thread is still launching when `main`, which never has, returns.
    std::thread::spawn(move || {
        while start_work().is_ok() {
            let _ = started.send(());
        }
    });
    wait.recv().unwrap();
}

#[test]
fn exiting_from_a_worker_with_work_in_flight_is_safe() -> Result<()> {
    if is_child() {
        std::thread::spawn(|| start_work().map(|()| std::process::exit(7))).join().unwrap()?;
    }
    (0..5).for_each(|_| drop(child("exiting_from_a_worker_with_work_in_flight_is_safe").assert().code(7).stderr("")));
    Ok(())
}

/// Steps with an all-reduce in each, which add one to every element.
fn count_with_collectives(steps: u32) -> Result<()> {
    let step = jit(|x: &mut NamedArray| (&*x + ((x.max(..)? - x.min(..))? - 6.0)).map(|next| *x = next));
    let (mut x, mut alone) =
        (shard(&counting([("i", 8)]), &by(&[("i", "data"), ("i", "model")]))?, counting([("i", 1 << 14)]));
    for _ in 0..steps {
        step.call(&mut x)?;
        alone = alone.sin()?;
    }
    assert_eq!(x.to_vec::<f32>()?, (steps..steps + 8).map(|value| value as f32).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn thousands_of_unawaited_steps_with_collectives_do_not_deadlock() -> Result<()> {
    count_with_collectives(3000)
}

#[test]
fn collectives_from_many_threads_do_not_deadlock() -> Result<()> {
    let threads: Vec<_> = (0..48).map(|_| std::thread::spawn(|| count_with_collectives(20))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
}

#[test]
fn running_out_of_memory_is_an_error_and_the_devices_stay_usable() -> Result<()> {
    // 2^47 bytes are more than an address space holds, so no memory is really taken.
    let huge = |x: &NamedArray| x.broadcast([("a", 1 << 22), ("b", 1 << 22), ("i", 2)]);
    let (output, temporary) = (jit(huge), jit(|x: &NamedArray| huge(x)?.sort("i")?.max(..)));
    let x = counting([("i", 2)]);
    // On the first device the output's memory is ours; elsewhere it is XLA's.
    for x in [x.clone(), to_device(&x, devices()[1])?, shard(&x, &by(&[]))?] {
        assert_fails(output.call(&x).and_then(|y| block_until_ready(&y)), ErrorKind::OutOfMemory, &["out of memory"]);
        assert_fails(temporary.call(&x).and_then(|y| y.item::<f32>()), ErrorKind::OutOfMemory, &["out of memory"]);
        let later = temporary.call(&x).and_then(|y| (y + 1.0)?.item::<f32>());
        assert_fails(later, ErrorKind::OutOfMemory, &["out of memory"]);
        assert_eq!((&x + 1.0)?.to_vec::<f32>()?, [1.0, 2.0]);
    }
    Ok(())
}

#[test]
fn an_update_that_runs_out_of_memory_leaves_the_old_values_or_the_error() -> Result<()> {
    let huge = |x: &NamedArray| x.broadcast([("a", 1 << 22), ("b", 1 << 22), ("i", 2)]);
    let output = jit(|x: &mut NamedArray| (&*x + 1.0).map(|next| *x = next).and_then(|()| huge(x)));
    let temporary =
        jit(|x: &mut NamedArray| huge(x)?.sort("i")?.max(["a", "b"]).map(|next| *x = next).map(|()| x.clone()));
    let x = || counting([("i", 2)]);
    for step in [output, temporary] {
        for mut x in [x(), to_device(&x(), devices()[1])?, shard(&x(), &by(&[]))?] {
            match step.call(&mut x) {
                Ok(_) => assert_fails(x.to_vec::<f32>(), ErrorKind::OutOfMemory, &[]),
                Err(error) => assert_eq!((error.kind(), x.to_vec::<f32>()?), (ErrorKind::OutOfMemory, vec![0.0, 1.0])),
            }
        }
    }
    Ok(())
}

#[test]
fn results_that_xla_could_keep_transposed_are_read_row_major() -> Result<()> {
    let x = counting([("a", 2), ("b", 4)]);
    let transpose = jit(|x: &NamedArray| x.rearrange(["b", "a"]));
    assert!(!transpose.lower(&x)?.stablehlo()?.contains("layout_mode"));
    for x in [shard(&x, &by(&[("b", "model")]))?, x] {
        assert_eq!(transpose.call(&x)?.to_vec::<f32>()?, [0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]);
    }
    Ok(())
}

#[test]
fn executables_are_reused_by_later_processes_unless_damaged() -> Result<()> {
    if is_child() {
        let x = counting([("i", 4)]);
        for x in [to_device(&x, devices()[2])?, shard(&x, &by(&[("i", "data")]))?, x] {
            let sum = x.sum(..)?;
            assert_eq!((sum.item::<f32>()?, sum.devices()), (6.0, x.devices()));
        }
        return Ok(());
    }
    devices();
    let (cache, report) = (tempfile::tempdir().unwrap(), axtree::devices::Report::gather().to_json());
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    // A file that is written again gets a new inode, since the old one is there until the rename.
    let run = |enabled: &str| -> BTreeMap<_, _> {
        let mut command = child("executables_are_reused_by_later_processes_unless_damaged");
        command.env("AXTREE_CACHE_DIR", cache.path()).env("AXTREE_DISK_CACHE", enabled);
        passes_quietly(command.env("AXTREE_PLUGIN", report["plugin"]["library"].as_str().unwrap()));
        let files = fs::read_dir(cache.path().join("executables")).into_iter().flatten().flatten();
        files.map(|file| (file.path(), file.metadata().unwrap().ino())).collect()
    };
    assert!(run("0").is_empty());
    let written = run("1");
    assert_eq!((written.len(), &run("1")), (3, &written));

    let damages: [fn(&mut Vec<u8>); 3] = [|bytes| bytes[700] ^= 4, |bytes| bytes.truncate(900), Vec::clear];
    for (path, damage) in written.keys().zip(damages) {
        let mut bytes = fs::read(path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    let mended = run("1");
    assert!(written.iter().all(|(path, inode)| mended[path] != *inode));
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn the_bound_on_executables_bounds_the_mapped_code() -> Result<()> {
    if !is_child() {
        let gained = |bound: &str| -> usize {
            let output = passes_quietly(
                child("the_bound_on_executables_bounds_the_mapped_code").env("AXTREE_MAX_EXECUTABLES", bound),
            );
            output.split('|').nth(1).unwrap().parse().unwrap()
        };
        let (bounded, unbounded) = (gained("2"), gained("100"));
        assert!(bounded <= 4 && unbounded >= 15, "{bounded} and {unbounded}");
        return Ok(());
    }
    let mappings = || fs::read_to_string("/proc/self/maps").unwrap().matches(" r-xp ").count();
    counting([("i", 1)]).square()?;
    let before = mappings();
    // The second round needs programs that have been unloaded.
    for size in (2..20).chain(2..5) {
        assert_eq!(counting([("i", size)]).square()?.to_vec::<f32>()?[size - 1], ((size - 1) * (size - 1)) as f32);
    }
    println!("|{}|", mappings().saturating_sub(before));
    Ok(())
}

#[test]
fn loading_an_optimizer_with_other_settings_warns_of_each() -> Result<()> {
    if !is_child() {
        let run = child("loading_an_optimizer_with_other_settings_warns_of_each").assert().success();
        let warnings = String::from_utf8_lossy(&run.get_output().stderr).into_owned();
        let expected =
            [["beta2 = 0.95,", "template's beta2 = 0.999"], ["clip_norm = 1,", "template's clip_norm = none"]];
        assert_eq!(warnings.lines().count(), expected.len(), "{warnings}");
        for (line, words) in warnings.lines().zip(expected) {
            assert!(line.contains("optimizer at `1`") && words.iter().all(|word| line.contains(word)), "{line}");
        }
        return Ok(());
    }
    let (weights, folder) = (counting([("i", 2)]), tempfile::tempdir().unwrap());
    let (file, plain) = (folder.path().join("run.safetensors"), axtree::optim::Adam::new(0.1));
    let run = (weights.clone(), plain.clone().betas(0.9, 0.95).clip_norm(1.0).init(&weights)?);
    checkpoint::save(&run, &file)?;
    checkpoint::load(&run, &file)?;
    checkpoint::load(&(weights.clone(), plain.init(&weights)?), &file).map(drop)
}

#[test]
fn lines_and_scopes_reach_xla_and_stay_out_of_cache_keys() -> Result<()> {
    if is_child() {
        let x = counting([("i", 3)]);
        let first = jit(|x: &NamedArray| axtree::named_scope("first", || x.sin())).call(&x)?;
        let second = jit(|x: &NamedArray| axtree::named_scope("second", || x.sin())).call(&x)?;
        return block_until_ready(&(first, second));
    }
    let dumps = tempfile::tempdir().unwrap();
    let mut command = child("lines_and_scopes_reach_xla_and_stay_out_of_cache_keys");
    command.env("XLA_FLAGS", format!("--xla_dump_to={}", dumps.path().display())).env("AXTREE_DISK_CACHE", "0");
    command.assert().success();
    let files = fs::read_dir(&dumps).unwrap().map(|entry| entry.unwrap().path());
    let compiled: Vec<_> = files.filter(|file| file.to_string_lossy().ends_with("before_optimizations.txt")).collect();
    assert_eq!(compiled.len(), 1, "{compiled:?}");
    let text = fs::read_to_string(&compiled[0]).unwrap();
    assert!(text.contains("first/sine") && text.contains(file!()), "{text}");
    Ok(())
}

#[test]
fn weight_decay_that_applies_to_no_leaf_gets_a_warning() -> Result<()> {
    if !is_child() {
        let run = child("weight_decay_that_applies_to_no_leaf_gets_a_warning").assert().success();
        let warnings = String::from_utf8_lossy(&run.get_output().stderr).into_owned();
        assert_eq!(warnings.matches("`decay_only` selects no leaf").count(), 1, "{warnings}");
        return Ok(());
    }
    let params = BTreeMap::from([("weight", counting([("a", 2)]))]);
    for (name, rate) in [("weight", 0.1), ("kernel", 0.0), ("kernel", 0.1)] {
        axtree::optim::Sgd::new(0.1)
            .weight_decay(rate)
            .decay_only(move |path, _| path.ends_with(name))
            .init(&params)?;
    }
    Ok(())
}
