//! Counting the collectives in one run of a compiled program.

use std::collections::BTreeMap;

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::hlo::{HloComputation, HloShape, Instruction, ModuleWithConfig};
use crate::error::{Result, ensure, err};

/// The total of one kind of collective in one run of a program. See [`Cost::collectives`](crate::Cost::collectives).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collective {
    /// XLA's name for the collective, such as `all-gather`, `all-reduce`, `all-to-all`, `collective-permute` or
    /// `reduce-scatter`.
    pub kind: &'static str,
    /// How many of them run. One inside a loop counts once for each iteration, or just once if the trip count is not
    /// static. All branches of a conditional are counted.
    pub count: u64,
    /// The total size of their results on one device.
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

/// The collectives of a serialized HLO program, sorted by kind.
pub(super) fn collectives(format: &str, code: &[u8]) -> Result<Vec<Collective>> {
    ensure!(
        format == "hlo_with_config",
        Plugin,
        "the plugin returned its program as `{format}`, but `hlo_with_config` was expected"
    );
    let decoded =
        ModuleWithConfig::decode(code).map_err(|cause| err!(Plugin, "cannot read the plugin's program: {cause}"))?;
    let module = decoded.module.unwrap_or_default();
    let computations = module.computations.iter().map(|computation| (computation.id, computation)).collect();
    let mut counter = CollectiveCounter { computations, totals: BTreeMap::new() };
    let entry = counter
        .computation(module.entry)
        .ok_or_else(|| err!(Plugin, "the plugin's program has no entry computation"))?;
    counter.visit(entry, 1, &[]);
    Ok(counter.totals.into_values().collect())
}

/// Walks an HLO module from its entry, and adds up the collectives.
struct CollectiveCounter<'m> {
    computations: FxHashMap<i64, &'m HloComputation>,
    totals: BTreeMap<&'static str, Collective>,
}

/// The kind of collective that `instruction` is, if any. An asynchronous collective is a `-start` and a `-done`
/// instruction. Only the latter is counted, since it has the result.
fn kind_of(instruction: &Instruction) -> Option<&'static str> {
    let name = instruction.opcode.strip_suffix("-done").unwrap_or(&instruction.opcode);
    KINDS.into_iter().find(|&kind| kind == name)
}

impl<'m> CollectiveCounter<'m> {
    fn computation(&self, id: i64) -> Option<&'m HloComputation> {
        self.computations.get(&id).copied()
    }

    fn add(&mut self, kind: &'static str, result: &Instruction, times: u64) {
        let total = self.totals.entry(kind).or_insert(Collective { kind, count: 0, bytes: 0 });
        total.count = total.count.saturating_add(times);
        total.bytes =
            total.bytes.saturating_add(result.shape.as_ref().map_or(0, HloShape::bytes).saturating_mul(times));
    }

    /// Counts the collectives in `times` runs of `computation`. `parameter_constants` has the value of each element of
    /// its tuple parameter that is a known constant.
    fn visit(&mut self, computation: &'m HloComputation, times: u64, parameter_constants: &[Option<i64>]) {
        let mut fused_channels = FxHashSet::default();
        for instruction in &computation.instructions {
            let called: Vec<_> = instruction.called.iter().filter_map(|&id| self.computation(id)).collect();
            match (kind_of(instruction), instruction.opcode.as_str(), &called[..]) {
                (Some(kind), ..) => self.add(kind, instruction, times),
                (_, "while", &[body, condition]) => {
                    let counters = LoopCounters::new(computation, parameter_constants, instruction, body);
                    let trip_count =
                        annotated_trip_count(instruction).or_else(|| counters.trip_count(condition)).unwrap_or(1);
                    for part in [body, condition] {
                        self.visit(part, times.saturating_mul(trip_count), &counters.constants);
                    }
                }
                (_, "fusion", &[fused]) => self.visit_fusion(fused, times, &mut fused_channels),
                (_, "async-update" | "async-done", _) => {}
                _ => called.into_iter().for_each(|inner| self.visit(inner, times, &[])),
            }
        }
    }

    /// Counts the collectives in a fusion. A TPU continues one collective through several fusions, each of which has a
    /// copy of it with the same channel, so each channel is counted once.
    fn visit_fusion(&mut self, fused: &'m HloComputation, times: u64, channels: &mut FxHashSet<i64>) {
        for instruction in &fused.instructions {
            match kind_of(instruction) {
                Some(_) if instruction.channel != 0 && !channels.insert(instruction.channel) => {}
                // This is how the TPU compiler represents a reduce-scatter.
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

/// A loop's trip count, from the annotation that the CPU and GPU compilers leave on it.
fn annotated_trip_count(while_loop: &Instruction) -> Option<u64> {
    let config: serde_json::Value = serde_json::from_slice(&while_loop.backend_config).ok()?;
    config["known_trip_count"]["n"].as_str()?.parse().ok()
}

/// The known integers in a loop's state.
struct LoopCounters<'m> {
    body: &'m HloComputation,
    /// For each element of the state, the id of the body's instruction that computes its next value.
    next: &'m [i64],
    /// For each element, its initial value if that is a known integer.
    first: Vec<Option<i64>>,
    /// The values of `first` for the elements that the body does not change.
    constants: Vec<Option<i64>>,
}

impl<'m> LoopCounters<'m> {
    fn new(
        outer: &'m HloComputation,
        parameter_constants: &[Option<i64>],
        while_loop: &Instruction,
        body: &'m HloComputation,
    ) -> Self {
        let elements = |tuple: Option<&'m Instruction>| {
            tuple.filter(|tuple| tuple.opcode == "tuple").map_or(&[][..], |tuple| &tuple.operands)
        };
        let initial = elements(while_loop.operands.first().and_then(|&id| outer.source(id)));
        let first: Vec<_> = initial.iter().map(|&id| outer.integer(id, parameter_constants)).collect();
        let next = elements(body.source(body.root));
        let unchanged = |(index, (value, &id)): (usize, (&Option<i64>, &i64))| {
            value.filter(|_| body.element_of_parameter(id) == Some(index))
        };
        Self { body, next, constants: first.iter().zip(next).enumerate().map(unchanged).collect(), first }
    }

    /// The trip count, if the loop counts up to a constant. The TPU compiler leaves no annotation, so it is derived
    /// here.
    fn trip_count(&self, condition: &HloComputation) -> Option<u64> {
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
