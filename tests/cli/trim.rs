use std::path::Path;

use crate::add_tokens::scratch;
use crate::{axtree, run};

fn ids(folder: &Path, text: &str) -> Vec<u32> {
    axtree::tokens::Tokenizer::load(folder.join("out")).unwrap().encode(text).unwrap()
}

#[test]
fn a_corpus_comes_from_files_and_standard_input_and_the_saving_is_reported() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("a.jsonl"), "{\"text\": \"cat cat dog\"}\n").unwrap();
    let mut command = axtree();
    command.current_dir(&scratch).args("trim model --corpus a.jsonl - --field text --min-count 2 -o out".split(' '));
    let printed = run(command.write_stdin("{\"text\": \"beach beach\"}"), 0);
    // Of the fixture's eleven words, two stay.
    for words in ["kept 67 of 76 tokens", "corpus: 5 -> 7 tokens, 40.00% longer", "vocab: 76 -> 67", "which saves"] {
        assert!(printed.contains(words), "{printed}");
    }
    assert_eq!(ids(scratch.path(), "cat beach"), [2, 4, 5, 3]);
}

#[test]
fn resize_mends_the_tokenizer_on_request() {
    let scratch = scratch();
    std::fs::write(scratch.path().join("ids.txt"), "0-3\n9\n8\n").unwrap();
    let resize = |more: &[&str], code| {
        run(
            axtree().current_dir(&scratch).args("resize model --keep vocab=@ids.txt -o out".split(' ')).args(more),
            code,
        )
    };
    assert!(resize(&[], 1).contains("--mend-tokenizer"));
    assert!(resize(&["--mend-tokenizer", "--axis", "image=32"], 1).contains("in a separate run"));
    assert!(resize(&["--mend-tokenizer"], 0).contains("kept 6 of 76 tokens"));
    assert_eq!(ids(scratch.path(), "cat dog"), [2, 5, 4, 3]);
}

#[test]
fn a_fill_for_other_axes_does_not_apply_to_a_vocabulary_that_is_mended() {
    let scratch = scratch();
    let arguments = "resize model --axis vocab=70 --fill interpolate --mend-tokenizer -o out";
    let printed = run(axtree().current_dir(&scratch).args(arguments.split(' ')), 0);
    assert!(printed.contains("kept 70 of 76 tokens"), "{printed}");
}

#[test]
fn the_vocabulary_is_padded_under_the_name_that_a_map_gives_it() {
    let scratch = scratch();
    let map = "format = 2\n[axes]\nword = { config = \"vocab_size\", role = \"vocab\" }\n[tensors]\n\"embed.weight\" = [\"word\", \"_\"]\n";
    std::fs::write(scratch.path().join("map.toml"), map).unwrap();
    std::fs::write(scratch.path().join("a.txt"), "cat").unwrap();
    for (job, multiple) in
        [("add-tokens model yak", "vocab=50"), ("add-tokens model yak", "word=50"), ("trim model --corpus a.txt", "50")]
    {
        let arguments = format!("{job} --multiple-of {multiple} --map map.toml -o out --force");
        let printed = run(axtree().current_dir(&scratch).args(arguments.split(' ')), 0);
        assert!(printed.contains("word: 76 -> 100"), "{printed}");
    }
}
