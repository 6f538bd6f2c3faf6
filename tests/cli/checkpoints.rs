//! `inspect`, `resize` and `diff`.

#[path = "../../src/bin/axtree/changes.rs"]
mod changes;
#[path = "../api/checkpoint/fixture.rs"]
pub mod fixture;

use std::process::{Child, Command, Stdio};

use axtree::checkpoint::Change;
use changes::AxisArgument;
use fixture::{Folder, WEIGHTS, counting, gpt2};
use proptest::prelude::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{axtree, run};

fn resize(source: &Folder, output: &Folder, arguments: &str) -> assert_cmd::Command {
    let mut command = axtree();
    command.arg("resize").arg(source.path()).arg("-o").arg(output.path()).args(arguments.split_whitespace());
    command
}

#[test]
fn resize_ends_with_what_changed_and_diff_agrees() {
    let (source, output) = (gpt2(), Folder::absent());
    let arguments = "--axis position=+1 --multiple-of position=3 --axis mlp=-1 --keep layer=1,0-1 --fill copy";
    assert!(run(&mut resize(&source, &output, &format!("{arguments} --dry-run")), 0).contains("would write"));
    let printed = run(&mut resize(&source, &output, arguments), 0);
    assert!(printed.starts_with("position: 3 -> 6\nmlp: 8 -> 7\nlayer: 2 -> 3\n"), "{printed}");
    assert!(printed.contains("config.json: n_inner (absent) -> 7\n") && printed.contains("\nwrote "), "{printed}");
    assert!(run(&mut resize(&source, &output, arguments), 1).contains("--force"));
    run(&mut resize(&source, &output, "--axis position=4 --force --map gpt2"), 0);

    let printed = run(axtree().arg("diff").args([source.path(), output.path()]), 0);
    assert!(printed.ends_with("9 of 12 common tensors are identical, and the shared part is identical\n"), "{printed}");
    let found: Value =
        serde_json::from_str(&run(axtree().args(["diff", "--json"]).args([source.path(), output.path()]), 0)).unwrap();
    assert_eq!(found["axes"], json!([{ "name": "position", "a": 3, "b": 4 }]));
    assert_eq!(found["settings"][0], json!({ "file": "config.json", "key": "n_positions", "a": 3, "b": 4 }));
}

#[test]
fn a_file_lists_the_entries_to_keep_for_all_layers_or_for_each() {
    let source = gpt2();
    let keep = |text: &str, code: i32| {
        let (lists, output) = (Folder::absent().with("a=b.txt", text), Folder::absent());
        let argument = format!("--keep=mlp=@{}", lists.path().join("a=b.txt").display());
        (run(resize(&source, &output, "").arg(argument), code), output)
    };
    let units = |text: &str| {
        let output = keep(text, 0).1;
        [0, 1].map(|layer| output.floats(&format!("h.{layer}.mlp.c_fc.weight"))[..2].to_vec())
    };
    for text in ["3\r\n4 # the last\n", "\u{feff}3-4", "[3, 4]"] {
        assert_eq!(units(text), [[103.0, 104.0], [203.0, 204.0]], "{text}");
    }
    for text in ["1: 7 0\n\n0: 3-4\n", "[[3, 4], [7, 0]]", r#"{"1": [7, 0], "0": [3, 4]}"#] {
        assert_eq!(units(text), [[103.0, 104.0], [207.0, 200.0]], "{text}");
    }
    let mistakes = [
        ("", "no entries"),
        ("1\nx", "line 2: `x`"),
        ("0: 1\n0: 2", "already"),
        ("0: 1\n2", "every line"),
        ("[1.5]", "`1.5`"),
    ];
    for (text, words) in mistakes {
        assert!(keep(text, 2).0.contains(words), "{text}");
    }
    assert!(
        run(&mut resize(&source, &Folder::absent(), "--keep mlp=@absent.txt"), 2).contains("cannot read absent.txt")
    );
    let without_at = format!("--keep=mlp={}", std::env::current_exe().unwrap().display());
    assert!(run(axtree().args(["resize", "model", "--dry-run", &without_at]), 2).contains("put `@` before its name"));
}

#[test]
fn inspect_prints_json() {
    let found: Value = serde_json::from_str(&run(axtree().args(["inspect", "--json"]).arg(gpt2().path()), 0)).unwrap();
    assert_eq!(found["axes"][0], json!({ "name": "vocab", "size": 8 }));
    let axes = json!([["qkv", "head", "head_dim"]]);
    assert_eq!(
        found["tensors"][2],
        json!({ "name": "h.0.attn.c_attn.bias", "dtype": "F32", "shape": [6], "axes": axes, "bytes": 24 })
    );
}

#[test]
fn malformed_arguments_exit_with_2_and_failures_with_1() {
    let (source, output) = (gpt2(), Folder::absent());
    for arguments in
        ["", "--axis vocab", "--axis vocab=1.5", "--axis vocab=0", "--keep layer=3-1", "--axis vocab=9 --fill ones"]
    {
        run(&mut resize(&source, &output, arguments), 2);
    }
    assert!(run(&mut resize(&source, &output, "--axis vocb=9"), 1).starts_with("error: no axis `vocb`"));
    assert!(run(&mut resize(&source, &output, "--axis vocab=9 --map absent.toml"), 1).contains("absent.toml"));
    assert!(run(&mut resize(&Folder::absent(), &output, "--axis vocab=9"), 1).contains("no file or folder"));
    assert!(run(axtree().args(["inspect", "http://127.0.0.1/owner/name"]), 1).contains("give its id"));
    assert_eq!(output.neighbours(), [""; 0]);
}

#[test]
fn names_from_a_file_never_steer_the_terminal() {
    let name = "\u{1b}]0;title\u{7}\u{9b}2J\nforged line";
    let odd = gpt2().with_tensors(&[counting(name, &[8], 0)]).with_setting(name, json!(8)).with(name, "");
    let printed = [
        run(axtree().arg("inspect").arg(odd.path()), 0),
        run(axtree().args(["inspect", "--draft-map"]).arg(odd.path()), 0),
        run(axtree().args(["inspect", "--json"]).arg(odd.path()), 0),
        run(axtree().arg("diff").args([gpt2().path(), odd.path()]), 0),
        run(&mut resize(&odd, &Folder::absent(), "--axis vocab=9"), 1),
    ];
    for text in &printed {
        assert!(
            text.contains("forged") && !text.contains(['\u{1b}', '\u{7}', '\u{9b}']) && !text.contains("\nforged"),
            "{text:?}"
        );
    }
    let found: Value = serde_json::from_str(&printed[2]).unwrap();
    assert!(found["tensors"].as_array().unwrap().iter().any(|tensor| tensor["name"] == name));
}

/// Starts a resize that takes long, since it copies three rows at a time, and waits until it writes.
fn writing(wrapper: &str, source: &Folder, output: &Folder, positions: usize) -> Child {
    // A child inherits the signals that the tests were started to ignore, but not a handler.
    drop(ctrlc::set_handler(|| std::process::exit(1)));
    let mut command = Command::new(wrapper);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).arg(env!("CARGO_BIN_EXE_axtree"));
    command.args(["resize", "--json"]).arg(source.path()).arg("-o").arg(output.path());
    let mut child =
        command.args([&format!("--axis=position={positions}"), "--fill=copy"]).stderr(Stdio::piped()).spawn().unwrap();
    while output.neighbours().is_empty() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    child
}

#[test]
fn an_interrupt_leaves_nothing_and_a_kill_nothing_that_the_next_run_does_not_remove() {
    let source = Folder::new(json!({ "model_type": "gpt2" }), &[counting("wpe.weight", &[3, 1], 0)]);
    let output = Folder::absent();
    for signal in [Signal::INT, Signal::TERM] {
        let child = writing("env", &source, &output, 20_000_000);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let ended = child.wait_with_output().unwrap();
        assert!(
            ended.status.code() == Some(1)
                && ended.stderr.starts_with(b"stopping")
                && String::from_utf8_lossy(&ended.stderr).contains("interrupted"),
            "{ended:?}"
        );
        assert_eq!(serde_json::from_slice::<Value>(&ended.stdout).unwrap()["error_kind"], "interrupted");
        assert_eq!(output.neighbours(), [""; 0]);
    }
    let mut child = writing("env", &source, &output, 20_000_000);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(!output.path().exists());
    run(&mut resize(&source, &output, "--axis position=4"), 0);
    assert_eq!(output.neighbours().len(), 1);
}

#[test]
fn under_nohup_a_hangup_does_not_stop_the_work() {
    let source = Folder::new(json!({ "model_type": "gpt2" }), &[counting("wpe.weight", &[3, 1], 0)]);
    let output = Folder::absent();
    let child = writing("nohup", &source, &output, 1_100_000);
    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    let ended = child.wait_with_output().unwrap();
    assert!(ended.status.success(), "{ended:?}");
    assert_eq!(output.json("config.json")["n_positions"], 1_100_000);
}

#[test]
fn a_write_that_fails_halfway_leaves_the_earlier_output() {
    let (source, output) = (gpt2(), gpt2());
    // Past a limit on the size of files, writes fail as they do on a full disk.
    let script = r#"trap '' XFSZ; ulimit -f 8; exec "$0" resize "$1" -o "$2" --axis position=1000 --force"#;
    let mut command = assert_cmd::Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_axtree")]).args([source.path(), output.path()]);
    assert!(run(&mut command, 1).contains("cannot write"));
    assert_eq!((output.read(WEIGHTS), output.neighbours().len()), (source.read(WEIGHTS), 1));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn written_changes_parse_back(name in "[a-zé_]{1,8}", n in 1..usize::MAX, runs in prop::collection::vec((0..99usize, 0..3usize), 1..6)) {
        for (sign, change) in [("", Change::To(n)), ("+", Change::Grow(n)), ("-", Change::Shrink(n))] {
            prop_assert_eq!(changes::parse_size(&format!("{name}={sign}{n}")), Ok(AxisArgument { name: name.clone(), change }));
        }
        prop_assert_eq!(changes::parse_insert(&format!("{name}={}", n - 1)), Ok(AxisArgument { name: name.clone(), change: Change::Insert(std::iter::once(n - 1..n).collect()) }));
        prop_assert_eq!(changes::parse_multiple(&format!("{name} = {n}")), Ok(AxisArgument { name: name.clone(), change: Change::MultipleOf(n) }));
        let written: Vec<_> = runs.iter().map(|&(at, more)| if more == 0 { at.to_string() } else { format!("{at}-{}", at + more) }).collect();
        let kept = Change::Keep(runs.iter().map(|&(at, more)| at..at + more + 1).collect());
        prop_assert_eq!(changes::parse_keep(&format!("{name}={}", written.join(", "))), Ok(AxisArgument { name, change: kept }));
    }

    #[test]
    fn any_text_is_refused_or_is_a_name_and_numbers(text in "[a=]{0,3}(=|18446744073709551615|[-+,0-9 .é]){0,6}") {
        for AxisArgument { name, change } in [changes::parse_size, changes::parse_multiple, changes::parse_keep].iter().flat_map(|parse| parse(&text)) {
            let value = text.rsplit('=').next().unwrap();
            prop_assert!(!name.is_empty() && !value.contains(['.', 'é']));
            prop_assert!(!matches!(change, Change::To(0) | Change::MultipleOf(0)));
            prop_assert!(!matches!(change, Change::Keep(runs) if runs.iter().any(|run| run.is_empty())));
        }
    }
}

#[test]
fn every_command_takes_more_shards_than_the_process_may_have_open() {
    let tokenizer = include_bytes!("../data/tokenizers/wordpiece/tokenizer.json");
    let (source, output) = (fixture::many_shards(150).with("tokenizer.json", tokenizer), Folder::absent());
    let limited = |arguments: &str| {
        let mut command = assert_cmd::Command::new("sh");
        let script = format!(r#"ulimit -n 64; exec "$0" {arguments}"#);
        run(command.args(["-c", &script, env!("CARGO_BIN_EXE_axtree")]).args([source.path(), output.path()]), 0)
    };
    assert!(limited(r#"inspect "$1""#).contains("in 150 files"));
    limited(r#"add-tokens "$1" -o "$2" '<new>'"#);
    assert!(limited(r#"diff "$1" "$2""#).contains("150 of 151 common tensors are identical"));
    // The new layer is the mean of all the old ones, which lie in all the shards.
    limited(r#"resize "$1" -o "$2" --axis layer=+1 --fill mean --force"#);
    let tensors = output.tensors();
    assert_eq!(tensors["h.150.mlp.c_fc.bias"].floats()[0], 74.5);
    assert!(source.tensors().iter().all(|(name, old)| tensors[name] == *old));
}
