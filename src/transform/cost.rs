//! The resources that one call of a compiled program needs.

use std::fmt;

use crate::ir::Graph;
use crate::pjrt::{Collective, Statistics};
use crate::tree::human_bytes;

/// The memory, arithmetic and communication of one call, from [`Lowered::cost`](crate::Lowered::cost) (which has an
/// example) or [`Lowered::cost_for`](crate::Lowered::cost_for). It prints as a short table.
///
/// All byte counts are per device, for the layouts that XLA's compiler chose.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// The bytes of the arguments that the program reads or updates.
    pub argument_bytes: u64,
    /// The bytes of the results, except those that reuse the donated buffer of a `&mut` argument.
    pub result_bytes: u64,
    /// The bytes of all other buffers that the program needs while it runs.
    pub temporary_bytes: u64,
    /// The bytes of the compiled code.
    pub code_bytes: u64,
    /// The floating-point operations summed over all devices. They are counted in the traced program, before XLA
    /// optimizes it:
    ///
    /// - A matrix product or a convolution counts two for each multiply-add.
    /// - Attention counts its products only for the keys that a causal mask and a sliding window leave visible.
    /// - A matrix decomposition has its textbook count.
    /// - Other arithmetic counts one for each element. Comparisons, casts and data movement count nothing.
    /// - A `scan` counts all its iterations, a `while_loop` one iteration, and a `cond` its most expensive branch.
    /// - Rematerialized values are counted each time they are computed.
    pub flops: f64,
    /// The communication between devices, with one entry for each kind of collective.
    pub collectives: Vec<Collective>,
}

impl Cost {
    pub(super) fn new(statistics: Statistics, graph: &Graph) -> Self {
        Self {
            argument_bytes: statistics.arguments,
            result_bytes: statistics.results.saturating_sub(statistics.aliased),
            temporary_bytes: statistics.temporaries,
            code_bytes: statistics.code,
            flops: graph.flops(),
            collectives: statistics.collectives,
        }
    }

    /// The total bytes that each device needs: the sum of arguments, results, temporaries and code.
    pub fn memory(&self) -> u64 {
        self.argument_bytes + self.result_bytes + self.temporary_bytes + self.code_bytes
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = [
            ("memory on each device", self.memory()),
            ("  arguments", self.argument_bytes),
            ("  results", self.result_bytes),
            ("  temporaries", self.temporary_bytes),
            ("  code", self.code_bytes),
        ];
        memory.iter().try_for_each(|(label, bytes)| writeln!(f, "{label:24}{}", human_bytes(*bytes)))?;
        write!(f, "{:24}{:.2e} on all devices together", "operations", self.flops)?;
        for Collective { kind, count, bytes } in &self.collectives {
            write!(f, "\n{kind:24}{count}, with {} of results on each device", human_bytes(*bytes))?;
        }
        Ok(())
    }
}
