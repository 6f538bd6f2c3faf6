//! The `axtree` command, as its users run it. Each area has a module.

mod add_tokens;
mod checkpoints;
// The parsers that `checkpoints` tests read their lists with this.
#[path = "../../src/bin/axtree/entries.rs"]
mod entries;
mod hub;
mod json;
mod models;
mod plugins;
mod trim;
mod usage;

/// The built command, kept off the network.
fn axtree() -> assert_cmd::Command {
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_axtree"));
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// Runs `command`, checks its exit code, and gives all that it printed.
#[track_caller]
fn run(command: &mut assert_cmd::Command, code: i32) -> String {
    let output = command.assert().code(code).get_output().clone();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}
