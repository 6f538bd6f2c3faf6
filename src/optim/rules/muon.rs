//! Muon.

use super::adam::{AdamRule, nesterov_mean};
use crate::axis::{Axis, Name, Names};
use crate::error::{Result, ensure, list};
use crate::optim::config::{CommonConfig, or_none};
use crate::optim::rule::{AnyRule, Rule, RuleProperties, SettingList, Step, check_decay, moving_average};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// The coefficients of `a x + b x³ + c x⁵`, the polynomial that each Newton-Schulz iteration applies to the singular
/// values.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 5;
const EPS: f64 = 1e-8;

/// The Muon optimizer. For a matrix, its direction is the momentum after approximate orthogonalization, which brings
/// all singular values close to 1.
///
/// The weight of a [`Linear`](crate::nn::Linear) is treated as a matrix from all its input axes to all its output axes.
/// For any other leaf with two axes, the first is the input, unless [`inputs`](Self::inputs) says otherwise. Vectors
/// and scalars use Adam with Nesterov momentum, as in Optax. Embedding tables train better with Adam, in a separate
/// [`Group`](crate::optim::Group).
///
/// ```
/// # use axtree::{optim::Muon, prelude::*};
/// let axes = [("in", 2), ("out", 2)];
/// let mut matrix = NamedArray::zeros(axes, DType::F32)?;
/// let mut optimizer = Muon::new(1.0).init(&matrix)?;
///
/// // The gradient's singular values are 50 and 5, but those of the step are both near 1.
/// optimizer.update(&mut matrix, &NamedArray::from_slice(&[50.0f32, 0.0, 0.0, 5.0], axes)?)?;
/// assert_eq!(matrix.round()?.to_vec::<f32>()?, [-1.0, 0.0, 0.0, -1.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Muon {
    common: CommonConfig,
    rule: MuonRule,
}

#[derive(Clone, Debug, PartialEq)]
struct MuonRule {
    momentum: f64,
    rms: Option<f64>,
    /// In the user's settings, the axis names that count as inputs in any leaf. In the rule that `for_leaf` returns,
    /// the input axes of that leaf.
    inputs: Vec<Name>,
}

impl Muon {
    /// Muon with a Nesterov momentum of 0.95. The direction of each matrix is scaled by `sqrt(max(1, outputs /
    /// inputs))`.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            common: CommonConfig::new(learning_rate),
            rule: MuonRule { momentum: 0.95, rms: None, inputs: Vec::new() },
        }
    }

    /// Sets the decay rate of the momentum.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Scales the direction of each matrix so that its root mean square is about `rms`, in place of the default
    /// scaling. With 0.2, learning rates that were tuned for Adam carry over.
    pub fn consistent_rms(mut self, rms: f64) -> Self {
        self.rule.rms = Some(rms);
        self
    }

    /// Names the input axes of the leaves that are not the weight of a `Linear`. This is required for such a leaf if it
    /// has more than two axes.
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
        moments[0] = moving_average(&moments[0], step.grad, self.momentum)?;
        let momentum = nesterov_mean(&moments[0], self.momentum, step)?;
        let (inputs, outputs): (Vec<Axis>, Vec<Axis>) =
            momentum.axes().iter().partition(|axis| self.inputs.contains(&axis.name));
        let [fan_in, fan_out] =
            [&inputs, &outputs].map(|axes| axes.iter().map(Axis::size).product::<usize>().max(1) as f64);
        let scale = self.rms.map_or((fan_out / fan_in).max(1.0).sqrt(), |rms| rms * fan_in.max(fan_out).sqrt());
        // The iteration multiplies Gram matrices of size rows × rows, so use the shorter side as the rows.
        if fan_in > fan_out {
            orthogonalized(&momentum, &outputs, &inputs)? * scale
        } else {
            orthogonalized(&momentum, &inputs, &outputs)? * scale
        }
    }
}

/// Approximately orthogonalizes `array`, viewed as a matrix of `rows` by `columns`, with Newton-Schulz iterations.
fn orthogonalized(array: &NamedArray, rows: &[Axis], columns: &[Axis]) -> Result<NamedArray> {
    let row = Name::fresh(|name| array.ty().has(name));
    let other_row = Name::fresh(|name| array.ty().has(name) || name == row);
    let inner = Name::fresh(|name| array.ty().has(name) || name == row || name == other_row);
    let [row_names, column_names] = [rows, columns].map(|axes| axes.iter().map(|axis| axis.name).collect::<Vec<_>>());
    let matrix = array.reshaped(&row_names, &[row.sized(rows.iter().map(Axis::size).product())])?;

    let mut x = (&matrix / (matrix.norm()? + EPS))?;
    let [a, b, c] = COEFFICIENTS;
    for _ in 0..ITERATIONS {
        let renamed = x.renamed(&[(row, other_row)])?;
        let gram = x.contract(&renamed, &column_names)?;
        let squared = gram.renamed(&[(other_row, inner)])?.contract(&gram.renamed(&[(row, inner)])?, &[inner])?;
        x = ((&x * a)? + ((gram * b)? + squared * c)?.contract(&renamed, &[other_row]))?;
    }
    x.reshaped(&[row], rows)
}

impl RuleProperties for MuonRule {
    fn describe(&self) -> SettingList {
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

    fn for_leaf(&self, axes: &[Axis], linear_inputs: Option<&[Name]>) -> Result<Option<AnyRule>> {
        let input_names = linear_inputs.unwrap_or(&self.inputs);
        let mut inputs: Vec<Name> =
            axes.iter().map(|axis| axis.name).filter(|name| input_names.contains(name)).collect();
        match axes {
            [] | [_] => return Ok(Some(AnyRule::new(AdamRule::NESTEROV))),
            [first, _] if inputs.is_empty() => inputs.push(first.name),
            _ => {}
        }
        ensure!(
            (1..axes.len()).contains(&inputs.len()),
            Axis,
            "Muon cannot tell which of the axes [{}] are inputs and which are outputs; name at least one of \
             them, but not all, in `Muon::inputs`, or put the leaf in a group with another rule",
            list(axes)
        );
        Ok(Some(AnyRule::new(Self { inputs, ..*self })))
    }
}
