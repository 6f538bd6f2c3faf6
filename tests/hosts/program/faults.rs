//! A job in which the hosts diverge or one of them fails.

use axtree::devices::{Device, barrier, host_rank, shard};
use axtree::prelude::*;

use crate::{counting, on_line};

/// Computes, checks and prints six sums over all hosts. `fault` names the error to inject. Host 1 injects it after the
/// third sum, except for `copies` and `load`, which involve every host from the start.
pub fn sums(fault: &str) -> Result<()> {
    let count = Device::of_all_hosts()?.len();
    let x = shard(&counting(1, [("i", count)])?, &on_line(&[("i", "data")])?)?;
    let scaled_sum = jit(|x: &NamedArray, factor: &NamedArray| x.sum("i")? * factor);
    if fault == "copies" {
        let folder = tempfile::tempdir().expect("a folder");
        let path = folder.path().join("model.safetensors");
        checkpoint::save(&vec![counting(host_rank(), [("i", count)])?], &path)?;
        checkpoint::load(&vec![x.clone()], &path)?;
    }
    for round in 1..=6 {
        let mut factor = round as f32;
        if fault == "load" {
            checkpoint::load(&x, format!("step-{}", host_rank()))?;
        }
        match fault {
            _ if round <= 3 || host_rank() != 1 => {}
            "program" => drop(x.max("i")?),
            "scalar" => factor += 0.5,
            "barrier" => barrier("only here")?,
            "return" => return Ok(()),
            "panic" => panic!("a bug on one host"),
            "abort" => std::process::abort(),
            "late" => std::thread::sleep(std::time::Duration::from_secs(600)),
            _ => assert_eq!(fault, "none"),
        }
        let sum = scaled_sum.call(&x, &NamedArray::scalar(factor))?.item::<f32>()?;
        assert_eq!(sum, (round * count * (count + 1) / 2) as f32, "a wrong sum was returned");
        println!("sum {round}");
    }
    Ok(())
}
