//! Damaged files and impossible requests get a message with the cause, and nothing is written.

use axtree::checkpoint::{Change, FillRule, Resize, inspect, resize};
use proptest::prelude::*;
use serde_json::json;

use super::fixture::{Folder, WEIGHTS, gpt2, with_header};
use super::{keep, refused, to};

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = gpt2().read(WEIGHTS);
    for len in [0, 5, 8, 9, 100, whole.len() - 1] {
        refused(gpt2().with(WEIGHTS, &whole[..len]), &to("vocab", 9), &[WEIGHTS, "truncated"]);
    }
}

#[test]
fn a_damaged_header_is_named_with_its_fault() {
    let one = |shape: &str, offsets: &str| format!(r#""x":{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}"#);
    let many: Vec<String> = (0..=250_001).map(|number| format!("\"{number}\":0")).collect();
    let cases = [
        (one("[2]", "[0,1]"), "does not match its data offsets"),
        (one("[1]", "[1,0]"), "does not match its data offsets"),
        (one("[4294967296,4294967296,0]", "[0,0]"), "does not match its data offsets"),
        (one(&format!("{:?}", [1; 33]), "[0,1]"), "33 dimensions, but the limit is 32"),
        (one("[1]", "[1,2]"), "after a gap"),
        (one("[1]", "[0,1]"), "1 unexpected bytes after"),
        (format!("{0},{0}", one("[1]", "[0,1]")), "`x` twice"),
        (format!("{},{}", one("[2]", "[0,2]"), one("[1]", "[1,2]").replace('x', "y")), "overlaps"),
        (one("[2]", "[0,2]").replace("U8", "Q4"), "Q4"),
        (r#""__metadata__":{"a":1}"#.into(), "not a string"),
        (format!(r#""__metadata__":{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)), "recursion limit"),
        (many.join(","), "more entries than the limit"),
    ];
    for (members, cause) in cases {
        refused(
            gpt2().with(WEIGHTS, with_header(&format!("{{{members}}}"), &[0, 0])),
            &to("vocab", 9),
            &[WEIGHTS, cause],
        );
    }
    let huge = [&200_000_000u64.to_le_bytes()[..], b"{}"].concat();
    refused(gpt2().with(WEIGHTS, huge), &to("vocab", 9), &["the limit is 100000000"]);
}

#[test]
fn other_formats_are_named_with_the_way_out() {
    let (request, bare) = (to("vocab", 9), || gpt2().without(WEIGHTS));
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    refused(gpt2().with(WEIGHTS, pointer), &request, &[WEIGHTS, "git lfs pull"]);
    refused(bare().with("pytorch_model.bin", "PK"), &request, &["pytorch_model.bin", "truncated", "torch.save"]);
    refused(bare().with("last.ckpt", ""), &request, &["last.ckpt", "the path of the .ckpt file itself"]);
    refused(bare().with("q4.gguf", "GGUF"), &request, &["GGUF", "gguf_file="]);
    refused(bare().with("x.gguf", "GGUF\x03\0\0\0\0\0").path().join("x.gguf"), &request, &["GGUF"]);
    refused(bare(), &request, &["no safetensors"]);
}

#[test]
fn a_config_that_is_wrong_is_named_with_the_tensor_that_shows_it() {
    let request = to("position", 9);
    refused(
        gpt2().with_setting("vocab_size", json!(9)),
        &request,
        &["config.json", "`wte.weight` has shape [8, 2]", "`vocab_size`"],
    );
    refused(gpt2().with_setting("n_layer", json!(3)), &request, &["config.json", "no tensor is in layer 2"]);
    refused(gpt2().with_setting("n_layer", json!(1)), &request, &["config.json", "`h.1.", "`n_layer`"]);
    refused(gpt2().with("config.json", "{\n\"a\": 1,}"), &request, &["config.json", "line 2"]);
    refused(gpt2().with("config.json", "[".repeat(100)), &request, &["config.json", "deeper than the limit"]);
}

#[test]
fn a_config_that_an_editor_or_a_browser_has_spoilt_is_named_with_the_mistake() {
    let cases: [(&[u8], &str); 9] = [
        (b"", "the file is empty"),
        (b"{\n  \"a\": 1, // why\n}", "line 2 has a comment"),
        (b"# mine\n{}", "line 1 has a comment"),
        (b"```json\n{}\n```", "line 1 is a Markdown code fence"),
        (b"{'a': 1}", "not in straight double quotes"),
        (b"{\n<<<<<<< HEAD\n}", "line 2 begins a merge conflict"),
        (b"<!doctype html>", "a web page"),
        (b"\xff\xfe{\0}\0", "is UTF-16; save it with UTF-8"),
        (b"{\n\"a\": \"caf\xe9\"}", "not valid UTF-8 in line 2"),
    ];
    for (text, mistake) in cases {
        refused(gpt2().with("config.json", text), &to("position", 9), &["config.json", mistake]);
    }
}

#[test]
fn nan_is_no_limit_and_an_id_with_a_point_is_an_id() {
    let source = gpt2().with("tokenizer_config.json", r#"{"model_max_length": NaN}"#);
    let notes = super::resized(&source, &to("position", 9)).1.notes;
    assert!(notes.iter().all(|note| note.contains("untrained")), "{notes:?}");
    let source = gpt2().with_setting("eos_token_id", json!(0)).with("vocab.json", r#"{"a": 0.0, "b": 7.0}"#);
    refused(source, &to("vocab", 7), &["vocab.json has ids up to 7"]);
}

#[test]
fn an_index_names_only_shards_that_are_in_its_folder() {
    let (request, second) = (to("vocab", 9), "model-00002-of-00002.safetensors");
    refused(gpt2().sharded().without(second), &request, &[INDEX, second, "missing"]);
    refused(gpt2().sharded().without(INDEX), &request, &[second, "restore the index"]);
    let elsewhere = gpt2();
    for shard in [elsewhere.path().join(WEIGHTS).to_str().unwrap(), "../x", "a/../../x", "..\\x", ""] {
        let index = json!({ "weight_map": { "wte.weight": shard } }).to_string();
        refused(gpt2().sharded().with(INDEX, index), &request, &[INDEX, "outside its folder"]);
    }
    let index = json!({ "weight_map": { "wte.weight": second } }).to_string();
    refused(gpt2().sharded().with(INDEX, index), &request, &["`wte.weight`", "does not hold it"]);
}

#[test]
fn impossible_requests_are_refused_at_once() {
    let source = gpt2();
    let cases = [
        (Resize::new(), "name an axis"),
        (to("vocb", 9), "no axis `vocb`; the checkpoint has vocab"),
        (to("mlp", 0), "at least one"),
        (Resize::new().axis("mlp", Change::Shrink(9)), "at least one"),
        (Resize::new().axis("mlp", Change::MultipleOf(0)), "multiple of 0"),
        (Resize::new().axis("mlp", Change::Grow(usize::MAX)), "too large"),
        (to("mlp", 9).axis("mlp", Change::Grow(1)), "more than one size"),
        (keep("mlp", &[8]), "there is no entry 8"),
        (keep("mlp", &[1, 2, 1]), "kept twice"),
        (to("vocab", 9).fill(FillRule::Interpolate), "another meaning"),
        (to("vocab", 1 << 47), "its disk has"),
        (to("vocab", 1 << 47).dry_run(), "its disk has"),
        (to("position", 1 << 40), "too large for any disk"),
        (to("layer", 1 << 40), "more tensors than the limit"),
    ];
    for (request, cause) in cases {
        refused(&source, &request, &[cause]);
    }
}

pub fn seeded() -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    ProptestConfig { rng_seed, cases: 128, failure_persistence: None, ..ProptestConfig::default() }
}

/// Changes of single bytes, to ones that mean something in JSON or TOML.
pub fn typos() -> impl Strategy<Value = Vec<(prop::sample::Index, u8)>> {
    prop::collection::vec(
        (any::<prop::sample::Index>(), prop::sample::select(&b"0123456789.-*/\"{}[],:= \n\\a\xff"[..])),
        1..3,
    )
}

pub fn mistyped(mut bytes: Vec<u8>, typos: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    typos.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_is_accepted_of_a_mistyped_model_gives_a_readable_one(typos in typos(), file in 0..3usize) {
        let (source, name) = (gpt2().sharded(), [INDEX, "config.json", "model-00001-of-00002.safetensors"][file]);
        let bytes = mistyped(source.read(name), &typos);
        let (source, output) = (source.with(name, bytes), Folder::absent());
        match resize(&source, &output, &to("position", 4)) {
            Ok(_) => prop_assert_eq!(inspect(&output, None).unwrap().tensors.len(), output.tensors().len()),
            Err(_) => prop_assert!(output.neighbours().is_empty()),
        }
    }

    #[test]
    fn an_index_never_leads_out_of_its_folder(parts in prop::collection::vec("\\.\\.|\\.|a|mon modèle|", 0..5)) {
        let shard = [&parts[..], &["x.safetensors".to_owned()]].concat().join("/");
        let source = gpt2().sharded().with("a/a/x", "").with("../x.safetensors", gpt2().read(WEIGHTS));
        let source = source.with(INDEX, json!({ "weight_map": { "wte.weight": shard } }).to_string());
        prop_assert!(inspect(&source, None).is_err());
    }
}
