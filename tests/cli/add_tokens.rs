use std::path::Path;

use assert_cmd::Command;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::{axtree, run};

/// The size of the WordPiece fixture.
const TOKENS: usize = 76;

/// A scratch folder that holds `model`, in which each token's row is its id.
pub fn scratch() -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let (model, fixture) = (scratch.path().join("model"), "tests/data/tokenizers/wordpiece/tokenizer.json");
    std::fs::create_dir(&model).unwrap();
    std::fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join(fixture), model.join("tokenizer.json")).unwrap();
    std::fs::write(model.join("config.json"), format!("{{\"vocab_size\": {TOKENS}}}")).unwrap();
    let values: Vec<f32> = (0..TOKENS).map(|id| id as f32).collect();
    let table = TensorView::new(Dtype::F32, vec![TOKENS, 1], bytemuck::cast_slice(&values)).unwrap();
    safetensors::serialize_to_file([("embed.weight", table)], None, &model.join("model.safetensors")).unwrap();
    scratch
}

fn add_tokens(scratch: &TempDir, arguments: &[&str]) -> Command {
    let mut command = axtree();
    command.current_dir(scratch).args(["add-tokens", "model", "-o", "out"]).args(arguments);
    command
}

fn new_rows(scratch: &TempDir) -> Vec<f32> {
    let bytes = std::fs::read(scratch.path().join("out/model.safetensors")).unwrap();
    let table = SafeTensors::deserialize(&bytes).unwrap().tensor("embed.weight").unwrap();
    table.data().as_chunks().0[TOKENS..].iter().map(|&value| f32::from_le_bytes(value)).collect()
}

#[test]
fn tokens_come_from_arguments_files_and_standard_input_and_the_skipped_are_reported() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("list.txt"), "\u{feff}<b>\r\n\r\nhello\r\n<a>\r\n").unwrap();
    let mut command = add_tokens(&scratch, &["<a>", "--from", "list.txt", "--from", "-", "--", "-c"]);
    let printed = run(command.write_stdin("<d>\n"), 0);
    let expected = "added 4 tokens, ids 76 to 79: `<a>` = 76, `-c` = 77, `<b>` = 78, `<d>` = 79\n\
                    skipped `hello`: already one token, id 7\n\
                    skipped `<a>`: a duplicate\n\
                    skipped 1 blank line\n\
                    updated tokenizer.json\n\
                    vocab: 76 -> 80\n";
    assert!(printed.starts_with(expected), "{printed}");
    assert_eq!(new_rows(&scratch), [37.5; 4]);
}

#[test]
fn options_choose_the_rows_and_only_force_replaces_an_output() {
    let scratch = scratch();
    assert!(run(&mut add_tokens(&scratch, &["<a>", "--dry-run"]), 0).contains("would write out"));
    assert!(!scratch.path().join("out").exists());

    run(&mut add_tokens(&scratch, &["cat dog", "--init", "pieces", "--multiple-of", "vocab=2"]), 0);
    assert_eq!(new_rows(&scratch), [8.5, 37.5]);
    assert!(run(&mut add_tokens(&scratch, &["<a>"]), 1).contains("--force"));

    run(&mut add_tokens(&scratch, &["<a>", "--special", "--like", "photo", "--force"]), 0);
    assert_eq!(new_rows(&scratch), [4.0]);
    let tokenizer = tokenizers::Tokenizer::from_file(scratch.path().join("out/tokenizer.json")).unwrap();
    assert_eq!(tokenizer.decode(&[76, 4], true).unwrap(), "photo");
}

#[test]
fn words_roles_and_texts_to_start_like_go_together() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("list.txt"), "yak\tcat dog\nzebra\n").unwrap();
    let printed = run(&mut add_tokens(&scratch, &["--from", "list.txt", "--words", "--role", "eos=<end>"]), 0);
    assert!(printed.contains("`<end>` = 76, `yak` = 77, `zebra` = 78"), "{printed}");
    assert!(printed.contains("config.json: eos_token_id (absent) -> 76"), "{printed}");
    assert_eq!(new_rows(&scratch), [37.5, 8.5, 37.5]);
}

#[test]
fn a_table_or_a_file_name_in_place_of_tokens_gets_a_warning() {
    let scratch = scratch();
    for (name, text) in
        [("counts.tsv", "word\tcount\nyak\t-4.5\n"), ("counts.csv", "yak,4\n"), ("list.txt", "yak\tcat\na,b\n")]
    {
        std::fs::write(scratch.path().join(name), text).unwrap();
    }
    let printed = |arguments: &[&str]| {
        let output = add_tokens(&scratch, arguments).arg("--dry-run").assert().success().get_output().clone();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(printed(&["--from", "counts.tsv"]).contains("warning: counts.tsv has numbers after its tabs"));
    assert!(printed(&["--from", "counts.csv"]).contains("warning: counts.csv has commas"));
    assert!(printed(&["list.txt"]).contains("pass `--from list.txt`"));
    assert!(!printed(&["--from", "list.txt"]).contains("list.txt"));
}

#[test]
fn mistakes_are_named_and_write_nothing() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("latin1.txt"), b"tea\ncaf\xe9\n").unwrap();
    std::fs::write(scratch.path().join("empty.txt"), "\n").unwrap();
    for (arguments, code, words) in [
        (&[][..], 2, "required"),
        (&["<a>", "--like", "cat", "--init", "mean"], 2, "cannot be used with"),
        (&["<a>", "--multiple-of", "mlp=8"], 2, "pads only vocab"),
        (&["--role", "sep=<a>"], 2, "the roles are"),
        (&["<a>", "--words", "--special"], 2, "cannot be used with"),
        (&["--from", "absent.txt"], 1, "cannot read absent.txt"),
        (&["--from", "latin1.txt"], 1, "latin1.txt: line 2 is not valid UTF-8"),
        (&["--from", "empty.txt"], 1, "no tokens to add"),
    ] {
        let printed = run(&mut add_tokens(&scratch, arguments), code);
        assert!(printed.contains(words), "{printed}");
        assert!(!scratch.path().join("out").exists());
    }
}
