//! Help, completions and exit codes.

use crate::{axtree, run};

#[test]
fn wrong_usage_exits_with_2() {
    assert!(run(&mut axtree(), 2).contains("Usage:"));
    assert!(run(axtree().arg("frobnicate"), 2).contains("frobnicate"));
}

#[test]
fn completions_name_the_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(axtree().args(["completions", shell]), 0).contains("completions"));
    }
}
