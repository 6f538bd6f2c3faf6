//! Prints and checks in sharded programs, and the variable that turns checks on.

use std::process::Command;

use axtree::ErrorKind;
use axtree::debug::{self, Checks};
use axtree::devices::shard;
use axtree::nn::BatchNorm;
use axtree::prelude::*;

use crate::models::{Gpt2, Gpt2Config, LanguageModel};
use crate::{assert_fails, assert_share, by, counting, devices};

#[test]
fn a_sharded_program_prints_whole_arrays_and_finds_faults_on_any_device() -> Result<()> {
    let x = shard(&counting([("time", 2), ("batch", 4)]), &by(&[("batch", "data")]))?;
    let run = jit(|x: &NamedArray, limit: &NamedArray| {
        fold("time", &x.take("time", 0)?, x, |sum, x| {
            debug::print("x", x)?;
            debug::check(&x.lt(10.0)?, "too large")?;
            sum + (limit - x)?.sqrt()
        })
    });
    let call = |x: &NamedArray, limit: f32| debug::capture(|| run.call(x, &NamedArray::scalar(limit)));
    let (sum, arrays) = call(&x, 7.0);
    assert_share(&sum?, [("batch", 1)]);
    let lines: Vec<String> = arrays.iter().map(|(_, value)| value.to_string()).collect();
    assert_eq!(lines, ["f32[batch=4] [0.0, 1.0, 2.0, 3.0]", "f32[batch=4] [4.0, 5.0, 6.0, 7.0]"]);
    assert_fails(call(&(&x + 4.0)?, 20.0).0, ErrorKind::CheckFailed, &["too large, at [batch=2], in iteration 1"]);
    assert_fails(debug::with_checks(Checks::All, || call(&x, 6.5).0), ErrorKind::NotFinite, &["sqrt: it gave a NaN"]);
    Ok(())
}

#[test]
fn batch_norm_takes_its_statistics_from_all_devices() -> Result<()> {
    let x = shard(&counting([("batch", 4), ("channel", 2)]), &by(&[("batch", "data")]))?;
    let mut norm = shard(&BatchNorm::init(("channel", 2), 0.0, 1.0)?, &by(&[]))?;
    assert_share(&jit(BatchNorm::train).call(&mut norm, &x)?, [("batch", 1), ("channel", 2)]);
    assert_eq!(norm.running_mean.to_vec::<f32>()?, [3.0, 4.0]);
    Ok(())
}

/// What a small GPT-2 makes of five tokens, with room for four.
fn too_long_a_text() -> Result<()> {
    devices();
    let (n_inner, layer_norm_epsilon) = (None, 1e-5);
    let config =
        Gpt2Config { vocab_size: 8, n_positions: 4, n_embd: 4, n_inner, n_head: 2, n_layer: 1, layer_norm_epsilon };
    let run = jit(|key: &Key| {
        let ids = NamedArray::arange(("position", 5), DType::I32)?;
        debug::print("ids", &ids)?;
        tree_map(&Gpt2::init(&config, key)?, NamedArray::zeros_like)?.logits(&ids)
    });
    run.call(&Key::new(0)).map(drop)
}

#[test]
fn the_variable_makes_gpt2_say_that_a_text_is_too_long() {
    if std::env::var_os("AXTREE_CHECK").is_some() {
        return println!("{}", too_long_a_text().unwrap_err());
    }
    let run = |value: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output =
            command.args(["the_variable_makes_gpt2", "--nocapture"]).env("AXTREE_CHECK", value).output().unwrap();
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [error, prints] = run("1");
    assert!(error.contains("Embedding: index 4 is out of range for position=4, at [position=4] (at "), "{error}");
    assert!(error.contains("gpt2.rs:") && prints.contains("ids: i32[position=5] [0, 1, 2, 3, 4]\n"), "{error}{prints}");
    assert!(run("nans")[0].contains("AXTREE_CHECK must be all, floats, indices or off, not \"nans\""));
}
