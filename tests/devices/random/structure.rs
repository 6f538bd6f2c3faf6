//! No operation or gradient compares a computed float with something derived from it.
//!
//! XLA may compute one value in two kernels that round differently, and `x == max(x)` is then false
//! everywhere. That was seen on a GPU and is hard to provoke on a CPU, so the rule is checked on the
//! text of programs. A value that lies in memory, behind a barrier, may be compared with anything.

use std::collections::{HashMap, HashSet};

use axtree::prelude::*;

use super::gradients::gradients;
use super::operations::OPERATIONS;
use super::program::Program;
use super::ways::Arrays;

/// Operations that hand on the elements of their operand.
const MOVES: &[&str] = &["broadcast_in_dim", "transpose", "reshape", "convert", "slice", "reverse"];
/// Operations whose results are computed once, or are always the same.
const FIXED: &[&str] = &["optimization_barrier", "constant", "iota"];

/// The lines of `stablehlo` that break the rule.
fn fragile_comparisons(stablehlo: &str) -> Vec<&str> {
    // For each computed value: the one whose elements it holds, and all that it is derived from.
    let mut computed: HashMap<&str, (&str, HashSet<&str>)> = HashMap::new();
    let mut fragile = Vec::new();
    for line in stablehlo.lines() {
        let Some((results, rest)) = line.trim().split_once(" = \"") else { continue };
        let Some((name, rest)) = rest.split_once("\"(") else { continue };
        let name = name.trim_start_matches("stablehlo.");
        let operands: Vec<_> = rest.split(')').next().unwrap().split(", ").filter_map(|id| computed.get(id)).collect();
        if let [(a, before_a), (b, before_b)] = operands[..]
            && name == "compare"
            && line.contains("comparison_type FLOAT")
            && (before_a.contains(b) || before_b.contains(a))
        {
            fragile.push(line);
        }
        let moved = operands.first().filter(|_| MOVES.contains(&name)).map(|&operand| operand.clone());
        let sources: HashSet<&str> =
            operands.iter().flat_map(|(id, before)| before.iter().chain([id])).copied().collect();
        if !FIXED.contains(&name) && !sources.is_empty() || name == "chlo.erf" {
            computed.extend(results.split(", ").map(|id| (id, moved.clone().unwrap_or_else(|| (id, sources.clone())))));
        }
    }
    fragile
}

/// The text of `f`, with each float argument replaced by a value that XLA may compute twice.
fn on_computed_operands(inputs: &Arrays, f: impl Fn(&Arrays) -> Result<Arrays> + Send + Sync) -> Result<String> {
    let computed = |x: &NamedArray| if x.dtype().is_float() { x.cast(DType::F32)?.erf() } else { Ok(x.clone()) };
    jit(|inputs: &Arrays| f(&tree_map(inputs, computed)?)).lower(inputs)?.stablehlo()
}

#[test]
fn comparing_a_value_with_its_own_maximum_is_noticed() -> Result<()> {
    let x = vec![NamedArray::placeholder([("batch", 64), ("vocab", 32000)], DType::F32)?];
    let text = on_computed_operands(&x, |x| Ok(vec![x[0].eq(x[0].max("vocab"))?, x[0].is_nan()?]))?;
    assert_eq!(fragile_comparisons(&text).len(), 1, "{text}");
    Ok(())
}

#[test]
fn no_operation_or_gradient_compares_a_value_with_something_derived_from_it() -> Result<()> {
    crate::devices();
    let mut broken = Vec::new();
    for operation in OPERATIONS {
        // With one array as two operands, `clip` would break the rule as its caller asked.
        let has_distinct_floats = |program: &Program| {
            program.steps().all(|(_, step)| step.operands.len() == program.input_nodes().count())
                && program.input_shapes().iter().any(|x| x.dtype().is_float() && x.size() > 1)
        };
        for program in (0..16).filter_map(|seed| Program::of(operation, seed)).filter(has_distinct_floats).take(3) {
            let text =
                on_computed_operands(&program.input_shapes(), |x| gradients(&program, x, DType::F32, &[], None))?;
            broken.extend(fragile_comparisons(&text).first().map(|line| format!("{program}{line}")));
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n\n"));
    Ok(())
}
