//! `--json`, the streams that reports and warnings go to, and dry runs without an output.

use assert_cmd::Command;
use serde_json::{Value, json};

use crate::add_tokens::scratch;
use crate::checkpoints::fixture::{Folder, counting, gpt2, llama, safetensors};
use crate::{axtree, run};

/// Runs `command` and checks its exit code. Returns its standard output, which must be exactly one JSON object, and its
/// standard error.
#[track_caller]
pub fn run_json(command: &mut Command, code: i32) -> (Value, String) {
    let output = command.arg("--json").assert().code(code).get_output().clone();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["warnings"].is_array(), "{report}");
    (report, String::from_utf8(output.stderr).unwrap())
}

fn resize(source: &Folder, arguments: &str) -> Command {
    let mut command = axtree();
    command.arg("resize").arg(source.path()).args(arguments.split_whitespace());
    command
}

#[test]
fn resize_reports_every_axis_tensor_setting_and_file() {
    let exports: Vec<String> = (10..30).map(|number| format!("export-{number}.onnx")).collect();
    let source = exports.iter().fold(gpt2(), |folder, name| folder.with(name, ""));
    let output = Folder::absent();
    let (report, _) = run_json(resize(&source, "--axis vocab=10 --axis layer=+1 -o").arg(output.path()), 0);

    assert_eq!((&report["output"], &report["dry_run"]), (&json!(output.path()), &json!(false)));
    assert_eq!(report["bytes"], output.names().iter().map(|name| output.read(name).len()).sum::<usize>());
    let axes = json!([
        { "name": "vocab", "old": 8, "new": 10, "changed": true },
        { "name": "layer", "old": 2, "new": 3, "changed": true },
    ]);
    assert_eq!(report["axes"], axes);
    assert_eq!((&report["changed_tensors"], &report["removed_tensors"]), (&json!(["wte.weight"]), &json!([])));
    let mut added: Vec<String> = serde_json::from_value(report["added_tensors"].clone()).unwrap();
    added.sort();
    assert_eq!(added, Vec::from_iter(output.tensors().into_keys().filter(|name| name.starts_with("h.2."))));
    let vocab_size = json!({ "file": "config.json", "key": "vocab_size", "old": 8, "new": 10 });
    assert!(report["settings"].as_array().unwrap().contains(&vocab_size), "{report}");
    assert_eq!(report["left_out"], json!(exports));
}

#[test]
fn warnings_are_graded_in_json_and_go_to_standard_error_in_both_formats() {
    // Without its first layer, a model is ruined.
    let source = gpt2();
    let (report, errors) = run_json(&mut resize(&source, "--keep layer=1 --dry-run"), 0);
    let [warning] = &report["warnings"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&warning["severity"], &warning["certainty"]), (&json!("ruinous"), &json!("estimated")));
    let message = warning["message"].as_str().unwrap();
    assert!(errors.starts_with("warning: [ruinous") && errors.ends_with(&format!("{message}\n")), "{errors}");

    let text = resize(&source, "--keep layer=1 --dry-run").output().unwrap();
    let summary = String::from_utf8(text.stdout).unwrap();
    assert!(summary.starts_with("layer: 2 -> 1\n") && !summary.contains("warning"), "{summary}");
    assert_eq!(text.stderr, errors.as_bytes());
}

#[test]
fn add_tokens_lists_every_new_id_and_why_others_were_skipped() {
    let scratch = scratch();
    let tokens: Vec<String> = (0..40).map(|number| format!("<t{number}>")).collect();
    let mut command = axtree();
    command.current_dir(&scratch).args(["add-tokens", "model", "-o", "out"]).args(&tokens).args(["hello", "<t0>"]);
    let (report, _) = run_json(&mut command, 0);

    let tokenizer = tokenizers::Tokenizer::from_file(scratch.path().join("out/tokenizer.json")).unwrap();
    let added = report["added_tokens"].as_array().unwrap();
    assert_eq!(added.len(), 40);
    for ((entry, token), id) in added.iter().zip(&tokens).zip(76u32..) {
        assert_eq!((&entry["text"], &entry["id"], tokenizer.token_to_id(token)), (&json!(token), &json!(id), Some(id)));
    }
    let skipped = json!([
        { "text": "hello", "reason": "already_a_token", "id": tokenizer.token_to_id("hello") },
        { "text": "<t0>", "reason": "duplicate", "id": null },
    ]);
    assert_eq!((&report["skipped_tokens"], &report["tokenizer_files"]), (&skipped, &json!(["tokenizer.json"])));
}

#[test]
fn trim_gives_the_old_id_of_every_new_id() {
    let scratch = scratch();
    let mut command = axtree();
    command.current_dir(&scratch).args("trim model --corpus - -o out".split(' ')).write_stdin("cat cat beach");
    let (report, _) = run_json(&mut command, 0);

    let [old, new] = ["model", "out"]
        .map(|folder| tokenizers::Tokenizer::from_file(scratch.path().join(folder).join("tokenizer.json")).unwrap());
    let old_id = |id| old.token_to_id(&new.id_to_token(id).unwrap());
    assert_eq!(report["kept_ids"], (0..new.get_vocab_size(true) as u32).map(old_id).collect::<Value>());
    assert_eq!((&report["old_token_count"], &report["corpus_tokens"]), (&json!(76), &json!({ "old": 3, "new": 3 })));
}

#[test]
fn every_command_that_writes_has_a_dry_run_that_needs_no_output() {
    let (scratch, base) = (scratch(), llama());
    let module = "base_model.model.model.layers.0.mlp.up_proj";
    let factors = [
        counting(&format!("{module}.lora_A.weight"), &[1, 12], 0),
        counting(&format!("{module}.lora_B.weight"), &[5, 1], 0),
    ];
    let adapter = Folder::absent()
        .with("adapter_config.json", json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 2 }).to_string())
        .with("adapter_model.safetensors", safetensors(&factors));
    std::os::unix::fs::symlink(base.path(), scratch.path().join("base")).unwrap();
    std::os::unix::fs::symlink(adapter.path(), scratch.path().join("adapter")).unwrap();
    std::fs::write(scratch.path().join("corpus.txt"), "cat").unwrap();
    let entry_count = || std::fs::read_dir(&scratch).unwrap().count();

    for job in [
        "resize model --axis vocab=80",
        "resize model --axis vocab=70 --mend-tokenizer",
        "add-tokens model <a>",
        "trim model --corpus corpus.txt",
        "merge-adapter base adapter",
    ] {
        let command = |options: &str| {
            let mut command = axtree();
            command.current_dir(&scratch).args(job.split(' ')).args(options.split_whitespace());
            command
        };
        assert!(run(&mut command(""), 2).contains("--output"), "{job}");
        assert!(run(&mut command("--dry-run"), 0).contains("\nwould write "), "{job}");
        let (mut planned, _) = run_json(&mut command("--dry-run"), 0);
        assert_eq!((&planned["output"], &planned["dry_run"], entry_count()), (&Value::Null, &json!(true), 4), "{job}");

        // The real run does exactly what the dry run reported.
        (planned["output"], planned["dry_run"]) = (json!("out"), json!(false));
        assert_eq!(run_json(&mut command("-o out"), 0).0, planned, "{job}");
        std::fs::remove_dir_all(scratch.path().join("out")).unwrap();
    }
}

#[test]
fn a_dry_run_without_an_output_does_not_depend_on_free_space() {
    let (source, arguments) = (gpt2(), "--axis vocab=100_000_000_000_000 --dry-run");
    assert!(run_json(&mut resize(&source, arguments), 0).0["bytes"].as_u64().unwrap() > 800_000_000_000_000);
    let (report, _) = run_json(resize(&source, arguments).arg("-o").arg(Folder::absent().path()), 1);
    assert_eq!(report["error_kind"], "io");
}

#[test]
fn a_failure_is_an_object_with_its_kind_and_the_same_message_as_on_standard_error() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("broken.safetensors"), "this is no checkpoint").unwrap();
    std::fs::write(scratch.path().join("taken"), "").unwrap();
    for (arguments, code, kind, remedy) in [
        ("resize model --axis vocab=80 -o taken", 1, "invalid_argument", Some("--force")),
        ("inspect broken.safetensors", 1, "checkpoint", None),
        ("add-tokens model --from absent.txt --dry-run", 1, "io", None),
        ("trim model --corpus absent.txt --dry-run", 1, "io", None),
        ("resize model --axis vocab=many --dry-run", 2, "usage", None),
        ("add-tokens model <a> --multiple-of mlp=8 --dry-run", 2, "usage", None),
        ("frobnicate", 2, "usage", None),
    ] {
        let (report, errors) = run_json(axtree().current_dir(&scratch).args(arguments.split(' ')), code);
        assert_eq!((&report["error_kind"], &report["remedy"]), (&json!(kind), &json!(remedy)), "{arguments}");
        assert_eq!(errors, format!("error: {}\n", report["error"].as_str().unwrap()));
    }
    assert_eq!(run_json(&mut resize(&gpt2(), "--axis vocb=9 --dry-run"), 1).0["error_kind"], "axis");

    // After `--`, this is a token and not the flag.
    axtree().args(["add-tokens", "model", "--", "--json"]).assert().code(2).stdout("");
}

#[test]
fn the_json_of_the_other_commands_holds_what_they_print_as_text() {
    let source = gpt2();
    let cases: [(&[&str], &str); 3] = [
        (&["completions", "bash"], "script"),
        (&["install", "cpu"], "library"),
        (&["inspect", source.path().to_str().unwrap(), "--draft-map"], "draft_map"),
    ];
    for (arguments, key) in cases {
        let (report, _) = run_json(axtree().args(arguments), 0);
        assert_eq!(report[key].as_str().unwrap().trim_end(), run(axtree().args(arguments), 0).trim_end());
    }
}
