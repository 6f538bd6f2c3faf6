//! How far rounding alone can move a result.
//!
//! No fixed tolerance suits a random program: it may subtract near equals, or take the floor of a
//! quotient. So where two results differ, the program is run again with errors of the size of
//! rounding put into its steps. An element may differ by a few times what those move it. Exact steps
//! get no errors, so programs of integers, comparisons and moves must agree exactly.

use axtree::prelude::*;
use rand::{RngExt, SeedableRng};

use super::Rng;
use super::elements::Number::{Float, Integer};
use super::elements::{Elements, Number, PERIOD, Range, format};
use super::program::Program;

/// How an operation may round floats. Integers are always exact.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Exact,
    /// The result is within a few units in its last place.
    Rounded,
    /// It adds up terms, or is several operations, so its error also depends on the size of its operands.
    Summed,
}

/// How many times the disturbed program is run before a difference counts as a fault.
pub const TRIALS: u64 = 48;

/// The elements of each output that differ from what is expected, and that nothing has explained yet.
pub struct Differences<'a> {
    expected: &'a [Elements],
    actual: &'a [Elements],
    /// Each is an output, and a position in it.
    open: Vec<(usize, usize)>,
}

impl<'a> Differences<'a> {
    /// `slack` says, for an output and an expected float, how far off it may be in any case.
    pub fn new(expected: &'a [Elements], actual: &'a [Elements], slack: impl Fn(usize, f64) -> f64) -> Self {
        let mut open = Vec::new();
        for (output, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let differs = |&position: &usize| match (expected.numbers[position], actual.numbers[position]) {
                (a, b) if a.is(b) => false,
                (Float(a), Float(b)) if a.is_finite() && b.is_finite() => (a - b).abs() > slack(output, a),
                _ => true,
            };
            open.extend((0..expected.numbers.len()).filter(differs).map(|position| (output, position)));
        }
        Self { expected, actual, open }
    }

    /// Describes the first difference that no run of `disturbed` explains, calling each output by `name`.
    pub fn unexplained(
        mut self,
        name: impl Fn(usize) -> String,
        mut disturbed: impl FnMut(u64) -> Result<Vec<Elements>>,
    ) -> Result<Option<String>> {
        for trial in 0..TRIALS {
            if self.open.is_empty() {
                break;
            }
            let moved = disturbed(trial)?;
            self.open.retain(|&(output, position)| {
                let [expected, actual, moved] =
                    [self.expected, self.actual, &moved].map(|all| all[output].numbers[position]);
                !explains(expected, actual, moved)
            });
        }
        Ok(self.open.first().map(|&(output, position)| {
            let (expected, actual) = (self.expected[output].numbers[position], self.actual[output].numbers[position]);
            format!("element {position} of {} is {actual}, not {expected} ({} differ)", name(output), self.open.len())
        }))
    }
}

fn explains(expected: Number, actual: Number, moved: Number) -> bool {
    match (expected, actual, moved) {
        (Float(expected), Float(actual), Float(moved)) if expected.is_finite() && moved.is_finite() => {
            (actual - expected).abs() / 4.0 <= (moved - expected).abs()
        }
        _ => !moved.is(expected),
    }
}

/// The error that `program` may make in any case in an `output` that should be `value`.
pub fn slack(program: &Program, output: usize, value: f64) -> f64 {
    let (node, step) = program.steps().find(|(node, _)| *node == program.outputs[output]).expect("outputs are steps");
    match format(program.nodes[node].shape.dtype()).range {
        Range::Floats { epsilon, .. } if step.operation.rounding != Rounding::Exact => 2.0 * epsilon * value.abs(),
        _ => 0.0,
    }
}

/// The errors to put into one array, in units of its last place.
#[derive(Clone, Copy, Default)]
struct Errors {
    relative: f64,
    absolute: f64,
    /// Whether infinities and zeros stand for results that XLA might have kept in range.
    keeps_in_range: bool,
}

/// The eager outputs of `program`, with an error put into each step that rounds.
pub fn disturbed(program: &Program, inputs: &[NamedArray], trial: u64) -> Result<Vec<Elements>> {
    let mut rng = Rng::seed_from_u64(trial);
    // The smallest errors find the results that rounding can make equal.
    let scale = if trial.is_multiple_of(3) { 0.0 } else { 1.0 };
    let outputs = program.run_steps(inputs, |node, step, mut operands| {
        let terms = operands.iter().map(NamedArray::size).max().unwrap_or(0) as f64;
        // Narrower floats are computed in f32, and rounded once.
        let units = |x: &NamedArray, in_f32: f64| 1.0 + scale * if x.dtype().size() < 4 { 1.0 } else { in_f32 };
        let rounding = step.operation.rounding;
        if rounding == Rounding::Summed {
            for operand in &mut operands {
                *operand = disturb(operand, Errors { relative: units(operand, 3.0), ..Errors::default() }, &mut rng)?;
            }
        }
        let result = program.apply(step, operands, None)?;
        let keeps_in_range = trial % 4 == 3 && program.is_operand(node);
        let errors = match rounding {
            Rounding::Exact => Errors::default(),
            Rounding::Rounded => Errors { relative: units(&result, 3.0), absolute: 0.0, keeps_in_range },
            Rounding::Summed => {
                Errors { relative: units(&result, 3.0 + terms.sqrt()), absolute: scale, keeps_in_range }
            }
        };
        disturb(&result, errors, &mut rng)
    })?;
    outputs.iter().map(Elements::of).collect()
}

fn disturb(x: &NamedArray, errors: Errors, rng: &mut Rng) -> Result<NamedArray> {
    if !x.dtype().is_float() {
        return Ok(x.clone());
    }
    let Range::Floats { epsilon, tiny, greatest } = format(x.dtype()).range else { unreachable!() };
    let noise: Vec<f64> = (0..x.size().min(PERIOD)).map(|_| rng.random_range(-1.0..1.0)).collect();
    let mut elements = Elements::of(x)?;
    for (number, noise) in elements.numbers.iter_mut().zip(noise.iter().cycle()) {
        let value = match number {
            Float(value) => value,
            Integer(_) => unreachable!(),
        };
        if value.is_infinite() {
            *value = if errors.keeps_in_range { greatest.copysign(*value) / 2.0 } else { *value };
        } else if *value == 0.0 && errors.absolute == 0.0 {
            // XLA does not keep the sign of zero: it drops `+ 0`, for one.
            *value = if errors.relative > 0.0 && noise.abs() > 0.5 { 2.0 * tiny } else { 0.0 }.copysign(*noise);
        } else if errors.relative > 0.0 {
            *value += noise * (epsilon * (errors.relative * value.abs() + errors.absolute) + tiny);
        }
    }
    elements.upload()
}
