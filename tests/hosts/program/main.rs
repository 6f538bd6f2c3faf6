//! The program that each host of the test jobs runs. `tests/hosts/run` starts it on the stand-in plugin, and
//! `tests/hosts/one-gpu` starts it on a real GPU.
//!
//! It uses only the public API. Its first argument selects the task.

mod arrays;
mod faults;
mod files;
mod training;

use axtree::devices::{Config, Device, Job, Mesh, Sharding, host_rank};
use axtree::prelude::*;

/// A sharding over a mesh with a single axis, `data`, that contains the devices of all hosts.
fn on_line(mapping: &[(&str, &str)]) -> Result<Sharding> {
    Sharding::new(&Mesh::new([("data", Device::of_all_hosts()?.len())])?, mapping.iter().copied())
}

/// `first`, `first + 1`, … in row-major order.
fn counting<const N: usize>(first: usize, axes: [(&str, usize); N]) -> Result<NamedArray> {
    let values = (first..).take(axes.iter().map(|axis| axis.1).product());
    NamedArray::from_slice(&values.map(|value| value as f32).collect::<Vec<_>>(), axes)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, parts: &[&str]) {
    let error = result.err().expect("an error");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
}

fn main() -> Result<()> {
    Config::new().join(Job::from_environment()?).apply()?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["place"] => println!("host {} has {:?} of {}", host_rank(), Device::all()?, Device::of_all_hosts()?.len()),
        ["arrays"] => arrays::check()?,
        ["train", way] => training::from_the_start(way, None)?,
        ["train", way, save] => training::from_the_start(way, Some(save))?,
        ["resume", way, load] => training::resume(way, load)?,
        ["files", folder] => files::check(folder.as_ref())?,
        ["save", path, version, fault] => files::save(path, version.parse().expect("a number"), fault)?,
        ["sums", fault] => faults::sums(fault)?,
        _ => panic!("unknown work: {arguments:?}"),
    }
    Ok(())
}
