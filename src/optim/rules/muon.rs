//! Muon.

use super::adam::{AdamRule, looking_ahead};
use crate::axis::{Axis, Name, Names};
use crate::error::{Result, ensure, list};
use crate::optim::choices::{Common, or_none};
use crate::optim::rule::{AnyRule, Described, Rule, RuleProperties, Step, blended, check_decay};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// The odd polynomial that each Newton-Schulz iteration applies to the singular values.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 5;
const EPS: f64 = 1e-8;

/// Muon, which steps along a matrix's momentum with all its singular values brought near 1.
///
/// The weight of a [`Linear`](crate::nn::Linear) is a matrix from its inputs to its outputs, however many axes those
/// are. Any other leaf with two axes has the inputs first, unless [`inputs`](Self::inputs) says otherwise. Vectors and
/// scalars get Adam with Nesterov momentum, as in Optax. Embedding tables do better in a [`Group`](crate::optim::Group)
/// with Adam.
#[derive(Clone, Debug)]
#[must_use]
pub struct Muon {
    common: Common,
    rule: MuonRule,
}

#[derive(Clone, Debug, PartialEq)]
struct MuonRule {
    momentum: f64,
    rms: Option<f64>,
    /// In the settings, the names that are inputs wherever they occur. For one leaf, its inputs.
    inputs: Vec<Name>,
}

impl Muon {
    /// Muon with a Nesterov momentum of 0.95. A matrix's step is scaled by the root of its outputs over its inputs, if
    /// that is above 1.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: Common::new(learning_rate), rule: MuonRule { momentum: 0.95, rms: None, inputs: Vec::new() } }
    }

    /// How much of the moment each step keeps.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Scales each matrix's direction to about this root mean square instead. With 0.2, Adam's learning rates fit.
    pub fn consistent_rms(mut self, rms: f64) -> Self {
        self.rule.rms = Some(rms);
        self
    }

    /// Names the axes that are inputs in the leaves that are not the weight of a `Linear`. A leaf with more than two
    /// axes needs this.
    pub fn inputs(mut self, axes: impl Names) -> Self {
        self.rule.inputs = axes.listed().unwrap_or_default().iter().map(|name| Name::new(name)).collect();
        self
    }
}

built_in!(Muon);

impl Rule for MuonRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec()]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        moments[0] = blended(&moments[0], step.grad, self.momentum)?;
        let ahead = looking_ahead(&moments[0], self.momentum, step)?;
        let (inputs, outputs): (Vec<Axis>, Vec<Axis>) =
            ahead.axes().iter().partition(|axis| self.inputs.contains(&axis.name));
        let [fan_in, fan_out] =
            [&inputs, &outputs].map(|axes| axes.iter().map(Axis::size).product::<usize>().max(1) as f64);
        let scale = self.rms.map_or((fan_out / fan_in).max(1.0).sqrt(), |rms| rms * fan_in.max(fan_out).sqrt());
        // The products are squares of the rows, so those are the shorter side.
        if fan_in > fan_out {
            orthogonalized(&ahead, &outputs, &inputs)? * scale
        } else {
            orthogonalized(&ahead, &inputs, &outputs)? * scale
        }
    }
}

fn orthogonalized(array: &NamedArray, rows: &[Axis], columns: &[Axis]) -> Result<NamedArray> {
    let row = Name::fresh(|name| array.ty().has(name));
    let other_row = Name::fresh(|name| array.ty().has(name) || name == row);
    let inner = Name::fresh(|name| array.ty().has(name) || name == row || name == other_row);
    let [row_names, column_names] = [rows, columns].map(|axes| axes.iter().map(|axis| axis.name).collect::<Vec<_>>());
    let matrix = array.reshaped(&row_names, &[row.sized(rows.iter().map(Axis::size).product())])?;

    let mut x = (&matrix / (matrix.norm()? + EPS))?;
    let [a, b, c] = COEFFICIENTS;
    for _ in 0..ITERATIONS {
        let twin = x.renamed(&[(row, other_row)])?;
        let gram = x.contract(&twin, &column_names)?;
        let squared = gram.renamed(&[(other_row, inner)])?.contract(&gram.renamed(&[(row, inner)])?, &[inner])?;
        x = ((&x * a)? + ((gram * b)? + squared * c)?.contract(&twin, &[other_row]))?;
    }
    x.reshaped(&[row], rows)
}

impl RuleProperties for MuonRule {
    fn describe(&self) -> Described {
        vec![
            ("rule", "Muon".into()),
            ("momentum", self.momentum.to_string()),
            ("consistent_rms", or_none(self.rms)),
            ("inputs", or_none((!self.inputs.is_empty()).then(|| list(&self.inputs)))),
        ]
    }

    fn check(&self) -> Result<()> {
        let rms = self.rms.unwrap_or(1.0);
        ensure!(
            rms > 0.0 && (rms as f32).is_finite(),
            InvalidArgument,
            "consistent_rms must be positive and finite, not {rms}"
        );
        check_decay("momentum", self.momentum)
    }

    fn for_leaf(&self, axes: &[Axis], inputs: Option<&[Name]>) -> Result<Option<AnyRule>> {
        let named = inputs.unwrap_or(&self.inputs);
        let mut inputs: Vec<Name> = axes.iter().map(|axis| axis.name).filter(|name| named.contains(name)).collect();
        match axes {
            [] | [_] => return Ok(Some(AnyRule::new(AdamRule::NESTEROV))),
            [first, _] if inputs.is_empty() => inputs.push(first.name),
            _ => {}
        }
        ensure!(
            (1..axes.len()).contains(&inputs.len()),
            Axis,
            "Muon cannot tell which of [{}] are inputs and which are outputs; name some of them in `Muon::inputs`, or \
             give the leaf to a group with another rule",
            list(axes)
        );
        Ok(Some(AnyRule::new(Self { inputs, ..*self })))
    }
}
