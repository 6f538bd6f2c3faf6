//! Counting the collectives in one run of a compiled program.

use std::collections::BTreeMap;

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::hlo::{HloComputation, HloShape, Instruction, ModuleWithConfig};
use crate::error::{Result, ensure, err};

/// The exchanges of one kind between devices, in one run of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collective {
    /// XLA's name: `all-gather`, `all-reduce`, `all-to-all`, `collective-permute`, `reduce-scatter` and the like.
    pub kind: &'static str,
    /// How many run. One in a loop counts for each step, or once if the number of steps is not fixed. Those of all
    /// branches of a condition count.
    pub count: u64,
    /// The size of all their results, on one device.
    pub bytes: u64,
}

const KINDS: [&str; 7] = [
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
];

/// The collectives of a serialized program, in the order of their names.
pub(super) fn collectives(format: &str, code: &[u8]) -> Result<Vec<Collective>> {
    ensure!(format == "hlo_with_config", Plugin, "the plugin gave its program as `{format}`, not as `hlo_with_config`");
    let decoded =
        ModuleWithConfig::decode(code).map_err(|cause| err!(Plugin, "cannot read the plugin's program: {cause}"))?;
    let module = decoded.module.unwrap_or_default();
    let computations = module.computations.iter().map(|computation| (computation.id, computation)).collect();
    let mut census = Census { computations, found: BTreeMap::new() };
    let entry = census.computation(module.entry).ok_or_else(|| err!(Plugin, "the plugin's program has no entry"))?;
    census.visit(entry, 1, &[]);
    Ok(census.found.into_values().collect())
}

struct Census<'m> {
    computations: FxHashMap<i64, &'m HloComputation>,
    found: BTreeMap<&'static str, Collective>,
}

/// An asynchronous collective is a start and an end, and the end has its result.
fn kind_of(instruction: &Instruction) -> Option<&'static str> {
    let name = instruction.opcode.strip_suffix("-done").unwrap_or(&instruction.opcode);
    KINDS.into_iter().find(|&kind| kind == name)
}

impl<'m> Census<'m> {
    fn computation(&self, id: i64) -> Option<&'m HloComputation> {
        self.computations.get(&id).copied()
    }

    fn add(&mut self, kind: &'static str, result: &Instruction, times: u64) {
        let total = self.found.entry(kind).or_insert(Collective { kind, count: 0, bytes: 0 });
        total.count = total.count.saturating_add(times);
        total.bytes =
            total.bytes.saturating_add(result.shape.as_ref().map_or(0, HloShape::bytes).saturating_mul(times));
    }

    /// Counts what `computation` does in `times` runs. `known` has the constants among its parameter's elements.
    fn visit(&mut self, computation: &'m HloComputation, times: u64, known: &[Option<i64>]) {
        let mut fused_channels = FxHashSet::default();
        for instruction in &computation.instructions {
            let called: Vec<_> = instruction.called.iter().filter_map(|&id| self.computation(id)).collect();
            match (kind_of(instruction), instruction.opcode.as_str(), &called[..]) {
                (Some(kind), ..) => self.add(kind, instruction, times),
                (_, "while", &[body, condition]) => {
                    let looped = LoopCounters::new(computation, known, instruction, body);
                    let steps = stated_steps(instruction).or_else(|| looped.steps(condition)).unwrap_or(1);
                    for part in [body, condition] {
                        self.visit(part, times.saturating_mul(steps), &looped.constants);
                    }
                }
                (_, "fusion", &[fused]) => self.visit_fusion(fused, times, &mut fused_channels),
                (_, "async-update" | "async-done", _) => {}
                _ => called.into_iter().for_each(|inner| self.visit(inner, times, &[])),
            }
        }
    }

    /// A TPU carries one collective on through several fusions, each of which has a copy with the same channel.
    fn visit_fusion(&mut self, fused: &'m HloComputation, times: u64, channels: &mut FxHashSet<i64>) {
        for instruction in &fused.instructions {
            match kind_of(instruction) {
                Some(_) if instruction.channel != 0 && !channels.insert(instruction.channel) => {}
                // This is how it writes a reduce-scatter.
                Some("all-reduce") if fused.name.starts_with("all-reduce-scatter") => {
                    self.add("reduce-scatter", fused.instruction(fused.root).unwrap_or(instruction), times);
                }
                Some(kind) => self.add(kind, instruction, times),
                None => {
                    let called: Vec<_> = instruction.called.iter().filter_map(|&id| self.computation(id)).collect();
                    called.into_iter().for_each(|inner| self.visit_fusion(inner, times, channels));
                }
            }
        }
    }
}

/// The number of a loop's steps, which the compilers for the CPU and the GPU note on it.
fn stated_steps(looped: &Instruction) -> Option<u64> {
    let config: serde_json::Value = serde_json::from_slice(&looped.backend_config).ok()?;
    config["known_trip_count"]["n"].as_str()?.parse().ok()
}

/// What is known of the integers in a loop's state.
struct LoopCounters<'m> {
    body: &'m HloComputation,
    /// The ids in the body of the elements' next values.
    next: &'m [i64],
    first: Vec<Option<i64>>,
    /// Those of `first` that no step changes.
    constants: Vec<Option<i64>>,
}

impl<'m> LoopCounters<'m> {
    fn new(outer: &'m HloComputation, known: &[Option<i64>], looped: &Instruction, body: &'m HloComputation) -> Self {
        let elements = |tuple: Option<&'m Instruction>| {
            tuple.filter(|tuple| tuple.opcode == "tuple").map_or(&[][..], |tuple| &tuple.operands)
        };
        let initial = elements(looped.operands.first().and_then(|&id| outer.source(id)));
        let first: Vec<_> = initial.iter().map(|&id| outer.integer(id, known)).collect();
        let next = elements(body.source(body.root));
        let unchanged = |(index, (value, &id)): (usize, (&Option<i64>, &i64))| {
            value.filter(|_| body.element_of_parameter(id) == Some(index))
        };
        Self { body, next, constants: first.iter().zip(next).enumerate().map(unchanged).collect(), first }
    }

    /// The number of steps, if the loop counts up to a constant. The TPU's compiler leaves no note of it.
    fn steps(&self, condition: &HloComputation) -> Option<u64> {
        let test = condition.source(condition.root).filter(|test| test.comparison == "LT")?;
        let &[counter, end] = &test.operands[..] else { return None };
        let (counter, end) = (condition.element_of_parameter(counter)?, condition.integer(end, &self.constants)?);
        let sum = self.body.source(*self.next.get(counter)?).filter(|sum| sum.opcode == "add")?;
        let &[old, stride] = &sum.operands[..] else { return None };
        let stride = self.body.integer(stride, &self.constants).filter(|&stride| stride > 0)?;
        let distance = (end - (*self.first.get(counter)?)?).max(0) as u64;
        (self.body.element_of_parameter(old) == Some(counter)).then(|| distance.div_ceil(stride as u64))
    }
}
