//! The ways to run a program. Each must give what running it eagerly on one device gives.

use axtree::Error;
use axtree::devices::Mesh;
use axtree::prelude::*;
use rand::{RngExt, SeedableRng};

use super::draw::shard_at_random;
use super::elements::Elements;
use super::program::Program;
use super::rounding::{Differences, disturbed, slack};
use super::{Rng, gradients};

pub type Arrays = Vec<NamedArray>;

pub struct Way {
    pub name: &'static str,
    /// Gives the program the inputs that this way needs.
    pub prepare: fn(&Program) -> Program,
    /// Gives an error if the results are not what they should be.
    pub check: fn(&Program, &Mesh) -> Result<()>,
}

pub const WAYS: &[Way] = &[
    Way {
        name: "in jit",
        prepare: Program::clone,
        check: |program, _| compare(program, |inputs| compiled(program, inputs, None)),
    },
    Way {
        name: "in jit, on constants",
        prepare: Program::clone,
        check: |program, _| compare(program, |inputs| on_constants(program, inputs)),
    },
    Way {
        name: "sharded",
        prepare: Program::clone,
        check: |program, mesh| compare(program, |inputs| sharded(program, inputs, mesh)),
    },
    Way { name: "differentiated", prepare: gradients::moderated, check: gradients::compare },
];

fn plainly(program: &Program, inputs: &[NamedArray], mesh: Option<&Mesh>) -> Result<Arrays> {
    program.run(inputs, mesh, |_, result| Ok(result))
}

fn compiled(program: &Program, inputs: &Arrays, mesh: Option<&Mesh>) -> Result<Arrays> {
    jit(|inputs: &Arrays| plainly(program, inputs, mesh)).call(inputs)
}

/// With all inputs constant XLA folds the program, and with some it rewrites the steps that read them.
fn on_constants(program: &Program, inputs: &Arrays) -> Result<Arrays> {
    let run = |arguments: &Arrays| {
        let mut rng = Rng::seed_from_u64(program.seed);
        let input = |(argument, elements): (&NamedArray, Elements)| {
            if program.seed.is_multiple_of(2) || rng.random_bool(0.6) {
                elements.constant()
            } else {
                Ok(argument.clone())
            }
        };
        plainly(program, &arguments.iter().zip(program.inputs()).map(input).collect::<Result<Arrays>>()?, None)
    };
    jit(run).call(inputs)
}

pub fn shard_each(inputs: &[NamedArray], mesh: &Mesh, seed: u64) -> Result<Arrays> {
    let mut rng = Rng::seed_from_u64(seed);
    inputs.iter().map(|input| shard_at_random(input, mesh, &mut rng)).collect()
}

fn sharded(program: &Program, inputs: &Arrays, mesh: &Mesh) -> Result<Arrays> {
    let inputs = shard_each(inputs, mesh, program.seed)?;
    // Eagerly, each step is compiled for the mesh, which takes longer.
    if program.seed.is_multiple_of(5) {
        plainly(program, &inputs, Some(mesh))
    } else {
        compiled(program, &inputs, Some(mesh))
    }
}

fn compare(program: &Program, run: impl FnOnce(&Arrays) -> Result<Arrays>) -> Result<()> {
    let inputs = program.inputs().iter().map(Elements::upload).collect::<Result<Arrays>>()?;
    let read = |outputs: Arrays| {
        for (output, &node) in outputs.iter().zip(&program.outputs) {
            let shape = &program.nodes[node].shape;
            if (output.axes(), output.dtype()) != (shape.axes(), shape.dtype()) {
                return Err(Error::other(format!("v{node} is {output:?}, not {shape:?}")));
            }
        }
        outputs.iter().map(Elements::of).collect::<Result<Vec<_>>>()
    };
    let (expected, actual) = (read(plainly(program, &inputs, None)?)?, read(run(&inputs)?)?);
    let differences = Differences::new(&expected, &actual, |output, value| slack(program, output, value));
    let name = |output: usize| format!("v{}", program.outputs[output]);
    let fault = differences.unexplained(name, |trial| disturbed(program, &inputs, trial))?;
    fault.map_or(Ok(()), |fault| Err(Error::other(fault)))
}
