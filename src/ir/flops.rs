//! Counting a graph's floating-point operations.
//!
//! XLA's count is not used, because it counts only one iteration of a loop, and counts custom calls as zero.

use super::attention::Attend;
use super::linalg::Linalg;
use super::primitive::{Control, Equation, Graph, Primitive, ScatterMode};
use crate::axis::{Name, Type};

/// The product of the sizes of the axes of `ty` that are listed in `names`.
fn size_along(ty: &Type, names: &[Name]) -> f64 {
    ty.axes().iter().filter(|axis| names.contains(&axis.name)).map(|axis| axis.size as f64).product()
}

impl Graph {
    /// See [`Cost::flops`](crate::Cost::flops) for what counts.
    pub fn flops(&self) -> f64 {
        self.equations.iter().fold(0.0, |sum, equation| sum + self.flops_of(equation))
    }

    fn flops_of(&self, equation: &Equation) -> f64 {
        let operand = |index: usize| &self.types[equation.args[index]];
        if let Some(control) = equation.primitive.control() {
            let graphs = equation.primitive.subgraphs();
            return match control {
                Control::Scan(scan) => scan.over.axis.size as f64 * scan.body.flops(),
                Control::Switch(branches) => branches.iter().map(|branch| branch.flops()).fold(0.0, f64::max),
                Control::Attention(attend, _) => attention_flops(attend, operand(0), operand(1)),
                Control::While(_) => graphs.iter().map(|graph| graph.flops()).sum(),
                Control::Remat(..) | Control::CustomVjp(_) | Control::Lists(..) => graphs[0].flops(),
            };
        }
        let Some(result) = self.types[equation.results.clone()].first().filter(|result| result.dtype().is_float())
        else {
            return 0.0;
        };
        let elements = result.len() as f64;
        match &equation.primitive {
            Primitive::Unary(_) | Primitive::Binary(_) => elements,
            Primitive::CumulativeSum { .. } | Primitive::CumulativeMax(_) => elements,
            Primitive::Reduce(..) | Primitive::Pool(..) => operand(0).len() as f64,
            Primitive::Scatter(_, mode) if *mode != ScatterMode::Set => operand(2).len() as f64,
            Primitive::Dot(product) if product.summed.is_empty() => elements,
            Primitive::Dot(product) => 2.0 * elements * size_along(operand(0), &product.summed),
            Primitive::Convolution(conv) => {
                // Input dilation inserts zeros, and multiplications by those are not counted.
                let taps =
                    conv.slides.iter().map(|slide| size_along(operand(1), &[slide.output.name]) / slide.spacing as f64);
                2.0 * elements * size_along(operand(0), &conv.summed) * taps.product::<f64>()
            }
            Primitive::Linalg(op, matrix) => {
                let entries = operand(0).len() as f64;
                let columns = size_along(operand(0), &[matrix.columns]);
                let rows = size_along(operand(0), &[matrix.rows]).max(1.0);
                match op {
                    Linalg::Cholesky => entries * columns / 3.0,
                    Linalg::Solve(_) => elements * columns,
                    Linalg::Qr => 4.0 * entries * columns * (1.0 - columns / rows / 3.0),
                    Linalg::Eigh => 9.0 * entries * columns,
                }
            }
            _ => 0.0,
        }
    }
}

/// Counts two dot products (five in the backward pass) for each query-key pair that the causal mask and the sliding
/// window allow.
fn attention_flops(attend: &Attend, query: &Type, key: &Type) -> f64 {
    let queries = size_along(query, &[attend.queries]);
    let keys = size_along(key, &[attend.keys]);
    // The number of pairs in which the key is at least `distance` positions before the query.
    let pairs_from = |distance: f64| {
        let rows = (queries - distance).max(0.0);
        let growing = rows.min(keys);
        growing * (growing + 1.0) / 2.0 + (rows - growing) * keys
    };
    let pairs = match attend.is_causal {
        true => pairs_from(0.0) - attend.window.map_or(0.0, |window| pairs_from(window as f64)),
        false => queries * keys,
    };
    let products = if attend.is_backward { 5.0 } else { 2.0 };
    2.0 * products * pairs * query.len() as f64 / queries.max(1.0)
}
