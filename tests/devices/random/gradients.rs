//! The gradient of a program in bf16, in f16 or sharded, against its gradient in f32.
//!
//! All floats of the program take the one type, and its float inputs moderate values. The loss is a
//! weighted sum of its float outputs.

use axtree::Error;
use axtree::devices::Mesh;
use axtree::prelude::*;
use rand::{RngExt, SeedableRng};

use super::Rng;
use super::elements::Number::Float;
use super::elements::{Content, Elements, PERIOD};
use super::program::{Program, Source};
use super::rounding::{Differences, Rounding};
use super::ways::{Arrays, shard_each};

/// The rounding of bf16. A program may cast to it, whatever the type under test.
const EPSILON: f64 = 1.0 / 128.0;
/// Beyond this, f16 overflows in a product or two. Then, as with 8-bit floats, a gradient only has to be computed.
const GREATEST: f64 = 200.0;

pub fn compare(program: &Program, mesh: &Mesh) -> Result<()> {
    let is_float = |x: &NamedArray| x.dtype().is_float();
    let has_float_output = program.outputs.iter().any(|&node| is_float(&program.nodes[node].shape));
    if !has_float_output || !program.input_shapes().iter().any(is_float) {
        return Ok(());
    }
    let inputs = |dtype: DType| -> Result<Arrays> {
        let upload =
            |input: Elements| if input.dtype.is_float() { Elements { dtype, ..input } } else { input }.upload();
        program.inputs().into_iter().map(upload).collect()
    };
    let wide = inputs(DType::F32)?;
    let reference = jit(|inputs: &Arrays, errors: &Arrays| gradients(program, inputs, DType::F32, errors, None));
    let reference = |errors: &Arrays| read(&reference.call(&wide, errors)?);
    let mut expected = reference(&errors(program, None)?)?;
    let values = expected.split_off(wide.len());
    let scale = expected.iter().chain(&values).map(magnitude).fold(1.0, f64::max);

    // Compiling a gradient takes as long as all other ways together, so each program has only one to compare.
    let (case, dtype, mesh) = match program.seed % 7 {
        0..3 => ("bf16", DType::BF16, None),
        3..5 => ("f16", DType::F16, None),
        _ => ("sharded", DType::F32, Some(mesh)),
    };
    let inputs = mesh.map_or_else(|| inputs(dtype), |mesh| shard_each(&wide, mesh, program.seed))?;
    let run = jit(|inputs: &Arrays| Ok(gradients(program, inputs, dtype, &[], mesh)?[..inputs.len()].to_vec()));
    let actual = run.call(&inputs).and_then(|gradients| read(&gradients));
    let actual = actual.map_err(|error| Error::other(format!("the {case} gradient: {error}")))?;
    let has_float8 = program.nodes.iter().any(|node| is_float(&node.shape) && node.shape.dtype().size() == 1);
    if scale > GREATEST || has_float8 {
        return Ok(());
    }
    // The backward pass rounds too, which errors put into the steps do not show.
    let slack = if mesh.is_some() { 1e-4 } else { 2.0 * EPSILON };
    let differences = Differences::new(&expected, &actual, |_, value| slack * (scale + 2.0 * value.abs()));
    let name = |input: usize| format!("the {case} gradient by v{}", program.input_nodes().nth(input).unwrap());
    let fault = differences.unexplained(name, |trial| reference(&errors(program, Some(trial))?))?;
    fault.map_or(Ok(()), |fault| Err(Error::other(fault)))
}

/// `program` with moderate values in its float inputs.
pub fn moderated(program: &Program) -> Program {
    let mut moderated = program.clone();
    for node in program.input_nodes().filter(|&node| program.nodes[node].shape.dtype().is_float()) {
        let seed = program.seed ^ (node as u64) << 32;
        moderated.nodes[node].source = Source::Input { seed, content: Content::Moderate };
    }
    moderated
}

fn read(arrays: &[NamedArray]) -> Result<Vec<Elements>> {
    arrays.iter().map(Elements::of).collect()
}

/// The greatest magnitude among floats, with NaN counted as infinite.
fn magnitude(elements: &Elements) -> f64 {
    let size = |number: &_| match *number {
        Float(value) if value.is_nan() => f64::INFINITY,
        Float(value) => value.abs(),
        _ => 0.0,
    };
    elements.numbers.iter().map(size).fold(0.0, f64::max)
}

/// For each step, the errors of its result in one trial, or zeros.
fn errors(program: &Program, trial: Option<u64>) -> Result<Arrays> {
    let mut rng = Rng::seed_from_u64(trial.unwrap_or(0));
    let size = if trial.is_some() { 2.0 * EPSILON as f32 } else { 0.0 };
    let draw = |(node, _): (usize, _)| {
        let shape = &program.nodes[node].shape;
        let errors: Vec<f32> = (0..shape.size().min(PERIOD)).map(|_| size * rng.random_range(-1.0..1.0)).collect();
        NamedArray::from_slice(&errors.repeat(shape.size().div_ceil(PERIOD))[..shape.size()], shape.axes())
    };
    program.steps().map(draw).collect()
}

/// The gradient by each input, and then the result of each step. `errors`, if there are any, are put into those.
pub fn gradients(
    program: &Program,
    inputs: &Arrays,
    dtype: DType,
    errors: &[NamedArray],
    mesh: Option<&Mesh>,
) -> Result<Arrays> {
    let ((_, results), gradients) = axtree::value_and_grad_with_aux(inputs, |inputs| {
        let (mut results, mut errors) = (Vec::new(), errors.iter());
        let outputs = program.run_steps(inputs, |_, step, operands| {
            let (mut result, error) = (program.apply(step, operands, mesh)?, errors.next());
            if result.dtype().is_float() {
                result = result.cast(dtype)?;
                result = match (error, step.operation.rounding) {
                    (Some(error), Rounding::Rounded) => (&result + &result * error)?,
                    (Some(error), Rounding::Summed) => ((&result + &result * error)? + error)?,
                    _ => result,
                };
            }
            results.push(result.clone());
            Ok(result)
        })?;
        let mut loss = NamedArray::scalar(0.0f32);
        for output in outputs.iter().filter(|output| output.dtype().is_float()) {
            loss = (loss + (output.cast(DType::F32)? * weights(output.axes()))?.sum(..))?;
        }
        Ok((loss, results))
    })?;
    Ok([gradients, results].concat())
}

/// Weights that differ along every axis, so that a cotangent in the wrong place shows.
fn weights(axes: &[Axis]) -> Result<NamedArray> {
    let count = axes.iter().map(Axis::size).product();
    NamedArray::from_slice(&(0..count).map(|position| (position % 11) as f32 / 8.0 - 0.5).collect::<Vec<_>>(), axes)
}
