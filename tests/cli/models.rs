//! `axtree models`, and maps that are found by name.

use serde_json::{Value, json};

use crate::checkpoints::fixture::{Folder, llama};
use crate::{axtree, run};

#[test]
fn the_table_in_the_docs_is_current() {
    let (page, table) = (include_str!("../../docs/architectures.md"), run(axtree().args(["models", "--markdown"]), 0));
    assert!(
        page.ends_with(&format!("\n\n{table}")),
        "run: sed -i '/^|/d' docs/architectures.md && cargo run -q -- models --markdown >> docs/architectures.md"
    );
}

#[test]
fn model_types_are_listed_with_what_each_axis_does() {
    let listing = run(axtree().arg("models"), 0);
    let gpt2: Vec<&str> = listing.lines().find(|line| line.starts_with("gpt2 ")).unwrap().split_whitespace().collect();
    assert!(["vocab", "layer", "mlp", "head+"].iter().all(|axis| gpt2.contains(axis)), "{gpt2:?}");
    assert!(run(axtree().args(["models", "llama"]), 0).contains("is refused: it sets the rotary frequencies"));
    let found: Value = serde_json::from_str(&run(axtree().args(["models", "llama", "--json"]), 0)).unwrap();
    assert_eq!(
        found["models"][0]["axes"][0],
        json!({ "name": "vocab", "role": "vocab", "growth": "keeps_outputs", "reason": null })
    );
    assert!(run(axtree().args(["models", "lama"]), 1).contains("no axis map is built in for `lama`"));
}

#[test]
fn a_folder_of_maps_adds_model_types_and_overrides_built_in_ones() {
    let maps = Folder::absent().with("mine.toml", "format = 2\nextends = \"llama\"");
    let maps = maps.with("llama.toml", "format = 2\nextends = \"llama\"\naxes.mlp.fixed = \"we never do\"");
    let source = llama().with_setting("model_type", json!("mine"));
    let resize = |axis: &str| {
        let mut command = axtree();
        command.arg("resize").arg(source.path()).args(["--dry-run", "--axis", axis, "-o"]).arg(Folder::absent().path());
        command
    };
    let refusal = run(&mut resize("layer=1"), 1);
    assert!(
        refusal.contains("extends") && refusal.ends_with("pass it with --map\n") && !refusal.contains("Resize::"),
        "{refusal}"
    );
    run(resize("layer=1").env("AXTREE_MAPS", maps.path()), 0);
    assert!(run(resize("mlp=6").env("AXTREE_MAPS", maps.path()), 1).contains("we never do"));
    assert!(run(resize("vocab=1").env("AXTREE_MAPS", maps.path().join("absent")), 1).contains("AXTREE_MAPS"));

    let maps = maps.with("mine.toml", "format = 2\nextends = \"mine\"");
    assert!(run(resize("layer=1").env("AXTREE_MAPS", maps.path()), 1).contains("`mine` extends itself"));
}
