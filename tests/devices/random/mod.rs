//! Random programs, each made from a seed and run in several ways that must agree.
//!
//! | file | job |
//! |---|---|
//! | `operations` | the table of operations that a program can use: **add a new operation here** |
//! | `elements` | the table of dtypes, and the values of inputs: **add a new dtype here** |
//! | `draw` | choosing an operation's operands and parameters at random |
//! | `program` | generating a program from a seed, and running, shortening and printing it |
//! | `ways`, `gradients` | running it eagerly, jitted and sharded, and comparing the results and the gradients |
//! | `rounding` | estimating how much two results may differ through rounding alone |
//! | `worker` | running programs in a child process, which XLA may abort, and shrinking those that fail |
//! | `structure` | checking that no StableHLO compares a value with one derived from it, which goes wrong on a GPU |
//!
//! By default, just enough programs run to use every operation, and each gets half of the checks. For all
//! checks, set `AXTREE_RANDOM_SEED` to the first seed, and `AXTREE_RANDOM_PROGRAMS` to the number of programs
//! (1 by default). They run on eight CPU devices, or on the devices of `AXTREE_PLATFORM`.

mod draw;
mod elements;
mod gradients;
mod operations;
mod program;
mod rounding;
mod structure;
mod ways;
mod worker;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use axtree::__private::{all_primitives, primitives_of};
use axtree::devices::Mesh;
use axtree::prelude::*;

use operations::OPERATIONS;
use program::Program;

type Rng = rand::rngs::Xoshiro256PlusPlus;

/// A few programs that together use every operation. The largest arrays are left to longer runs.
fn programs_that_use_every_operation() -> Vec<Program> {
    let candidates: Vec<Program> =
        (0..600).map(Program::new).filter(|program| program.largest_array() < 1 << 14).collect();
    let mut unused: BTreeSet<&str> = OPERATIONS.iter().map(|operation| operation.name).collect();
    let mut programs = Vec::new();
    while !unused.is_empty() {
        // Each step costs time, so those that repeat an operation count against a program.
        let worth = |program: &&Program| {
            let new = program.operations().filter(|name| unused.contains(name)).collect::<BTreeSet<_>>().len();
            (100 * new / (program.operations().count() + 2), Reverse(program.seed))
        };
        let best = candidates.iter().max_by_key(worth).unwrap();
        let used = best.operations().filter(|name| unused.remove(name)).count();
        assert!(used > 0, "no program uses {unused:?}: whatever was drawn for them, they gave an error");
        programs.push(best.clone());
    }
    programs
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {value:?}")))
}

#[test]
#[ignore = "slow"]
fn programs_give_the_same_results_however_they_are_run() {
    if std::env::var_os("AXTREE_PLATFORM").is_none() {
        crate::devices();
    }
    if worker::is_worker() {
        return worker::serve();
    }
    let (seeds, stride): (Vec<u64>, _) = match (setting("AXTREE_RANDOM_SEED"), setting("AXTREE_RANDOM_PROGRAMS")) {
        (None, None) => (programs_that_use_every_operation().iter().map(|program| program.seed).collect(), 2),
        (first, count) => ((first.unwrap_or(0)..).take(count.unwrap_or(1) as usize).collect(), 1),
    };
    let failed = worker::failing_seeds(&seeds, stride);
    assert!(failed.is_empty(), "the programs of the seeds {failed:?} failed; AXTREE_RANDOM_SEED runs one again");
}

#[test]
fn every_primitive_is_in_a_program_of_the_default_run() -> Result<()> {
    crate::devices();
    let mesh = Mesh::new([("data", 4), ("model", 2)])?;
    let mut unused: BTreeSet<String> = all_primitives().into_iter().collect();
    for program in programs_that_use_every_operation() {
        let run = jit(|inputs: &Vec<NamedArray>| program.run(inputs, Some(&mesh), |_, result| Ok(result)));
        for primitive in primitives_of(&run.lower(&program.input_shapes())?) {
            unused.remove(&primitive);
        }
    }
    assert!(unused.is_empty(), "add an operation to random/operations.rs for each of {unused:?}");
    Ok(())
}
