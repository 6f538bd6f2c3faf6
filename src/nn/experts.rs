//! A sparse mixture of experts.
//!
//! XLA needs static shapes, but the number of tokens that an expert gets depends on the data. The tokens are therefore
//! sorted into blocks of equal size, each of which belongs to one expert, and the expert function is mapped over the
//! blocks. An *assignment* is a token together with one of its `top_k` experts, and a *slot* is one row of one block.

use super::linear::Linear;
use crate::Tree;
use crate::array::operation;
use crate::axis::{Axis, AxisList, Name, NameList};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, list};
use crate::ir::ScatterMode;
use crate::origin::Origin;
use crate::stacked::Stacked;
use crate::trace::{NamedArray, constant, fused, iota};
use crate::transform::vmap_along;
use crate::tree::tree_map;

/// A sparse mixture-of-experts layer. A router scores the experts for each token, the token is sent to the `top_k`
/// experts with the highest scores, and their outputs are summed, weighted by the softmax of those scores. An expert
/// can be any tree.
///
/// ```
/// # use axtree::{nn::{Linear, MixtureOfExperts}, prelude::*};
/// // Expert 0 multiplies by 10, and expert 1 by 100. Positive tokens go to expert 0, and negative ones to expert 1.
/// let expert = ("expert", 2);
/// let experts = Stacked::new(expert, NamedArray::from_slice(&[10.0f32, 100.0], [expert])?)?;
/// let router = Linear::new(NamedArray::from_slice(&[1.0f32, -1.0], [expert, ("embed", 1)])?, None, "embed")?;
/// let layer = MixtureOfExperts::new(router, experts, 1)?;
///
/// let x = NamedArray::from_slice(&[2.0f32, -2.0], [("position", 2), ("embed", 1)])?;
/// let (y, routing) = layer.forward(&x, |factor, token| token * factor)?;
/// assert_eq!(y.to_vec::<f32>()?, [20.0, -200.0]);
/// assert_eq!(routing.choices.to_vec::<i32>()?, [0, 1]);
/// // The load is even, so the loss equals `top_k`.
/// assert!((routing.balance_loss()?.item::<f32>()? - 1.0).abs() < 1e-5);
///
/// // The softmax of the logits 2 and -2 gives the chosen expert a weight of 0.982.
/// let (y, _) = layer.clone().unnormalized().forward(&x, |factor, token| token * factor)?;
/// assert_eq!(y.round()?.to_vec::<f32>()?, [20.0, -196.0]);
///
/// // Both tokens choose expert 0, which has room for only one of them.
/// let (y, _) = layer.capacity_factor(1.0).forward(&x.abs()?, |factor, token| token * factor)?;
/// assert_eq!(y.to_vec::<f32>()?, [20.0, 0.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct MixtureOfExperts<E: Clone> {
    /// The router, which maps the feature axes of a token to one logit for each expert.
    pub router: Linear,
    /// The experts, stacked along the expert axis.
    pub experts: Stacked<E>,
    #[tree(static)]
    top_k: usize,
    #[tree(static)]
    normalizes: bool,
    #[tree(static)]
    capacity_factor: Option<f64>,
}

/// The router's decisions for each token, as returned by [`MixtureOfExperts::forward`].
#[derive(Clone, Debug, Tree)]
pub struct Routing {
    /// The router's logit for each token and expert, in at least f32.
    pub logits: NamedArray,
    /// The i32 indices of each token's experts, best first, along an axis that has the name of the expert axis and the
    /// size `top_k`.
    pub choices: NamedArray,
    #[tree(static)]
    expert: Name,
}

impl Routing {
    /// The load-balancing loss of the Switch Transformer, as transformers computes it for Mixtral. It equals `top_k`
    /// when all experts get the same load. Every axis but the expert axis counts as an axis of tokens, including the
    /// layer axis if the routings of several layers are stacked. See the example of [`MixtureOfExperts`].
    #[track_caller]
    pub fn balance_loss(&self) -> Result<NamedArray> {
        operation("Routing::balance_loss", || {
            let (expert, logits) = (self.logits.axis(self.expert.as_str())?, &self.logits);
            let tokens: Vec<&str> = logits.ty().without(&[expert.name]).map(|axis| axis.name()).collect();
            let choice = Name::fresh(|name| logits.ty().has(name));
            let chosen = self.choices.renamed(&[(expert.name, choice)])?.one_hot(expert, logits.dtype())?;
            let load = chosen.sum(choice.as_str())?.mean(&tokens[..])?;
            (load * logits.softmax(expert.name())?.mean(&tokens[..]))?.sum(..)? * expert.size
        })
    }
}

/// The layout of the blocks, and the slot in which each assignment is computed.
struct Dispatch {
    /// One entry for each block. It has the name of the expert axis.
    block: Axis,
    /// The rows of one block.
    row: Axis,
    /// The expert of each block, or `None` if block `i` belongs to expert `i`.
    block_experts: Option<NamedArray>,
    /// The slot of each assignment, counted through all blocks. A dropped assignment has the index after the last slot.
    slots: NamedArray,
}

impl<E: Tree + Clone> MixtureOfExperts<E> {
    /// Creates a layer that never drops a token. See the example of [`MixtureOfExperts`].
    ///
    /// # Errors
    ///
    /// Fails if the only output axis of `router` is not the axis that `experts` are stacked along, or if `top_k` is 0
    /// or exceeds the number of experts.
    #[track_caller]
    pub fn new(router: Linear, experts: Stacked<E>, top_k: usize) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let layer = Self { router, experts, top_k, normalizes: true, capacity_factor: None };
        layer.check().map_err(|error| error.during("MixtureOfExperts::new"))?;
        Ok(layer)
    }

    /// Weights the chosen experts by the softmax over all experts instead of over the chosen ones, so the weights add
    /// up to less than one. With a `top_k` of 1 the normalized weight is always 1, so the router gets a gradient from
    /// the output only with this option. See the example of [`MixtureOfExperts`].
    #[must_use]
    pub fn unnormalized(self) -> Self {
        Self { normalizes: false, ..self }
    }

    /// Limits each expert to `ceil(factor * tokens * top_k / experts)` tokens. An expert drops the tokens beyond its
    /// capacity, and contributes nothing to their outputs. All first choices have priority over second choices, and so
    /// on. Within one choice, earlier tokens have priority. See the example of [`MixtureOfExperts`].
    ///
    /// With a capacity, the experts' weights are used in place and not gathered, which suits experts that are sharded
    /// along the expert axis.
    #[must_use]
    pub fn capacity_factor(self, factor: f64) -> Self {
        Self { capacity_factor: Some(factor), ..self }
    }

    fn check(&self) -> Result<()> {
        let (expert, outputs, top_k) = (self.experts.axis(), self.router.outputs(), self.top_k);
        ensure!(
            outputs == [expert],
            Axis,
            "the router's only output axis must be the axis of the experts, {expert}, but its outputs are [{}]",
            list(&outputs)
        );
        ensure!(
            (1..=expert.size).contains(&top_k),
            InvalidArgument,
            "cannot choose the top {top_k} of {expert}; `top_k` must be from 1 to the number of experts"
        );
        if let Some(factor) = self.capacity_factor {
            let is_usable = factor.is_finite() && factor > 0.0;
            ensure!(is_usable, InvalidArgument, "the capacity factor must be finite and above 0, not {factor}");
        }
        Ok(())
    }

    /// Applies the layer to each token of `x`, and returns the output and the routing.
    ///
    /// `apply` is the forward pass of one expert on one token, which is `x` with only the router's input axes. It is
    /// traced once. See the example of [`MixtureOfExperts`].
    ///
    /// # Errors
    ///
    /// Fails if `x` does not fit the router, if the capacity factor is not positive and finite, or if a resize has left
    /// fewer than `top_k` experts. Also fails if `apply` fails, returns an array that is not floats, or returns an axis
    /// along which `x` has its tokens.
    #[track_caller]
    pub fn forward(
        &self,
        x: &NamedArray,
        apply: impl FnOnce(&E, &NamedArray) -> Result<NamedArray>,
    ) -> Result<(NamedArray, Routing)> {
        let _origin = Origin::enter_operation("MixtureOfExperts");
        let expert = self.experts.axis().name;
        let results = fused(|| {
            self.check()?;
            let logits = self.router.forward(x)?;
            let logits = logits.cast(logits.dtype().accumulator())?;
            let (top_logits, choices) = logits.top_k(expert.as_str(), self.top_k)?;
            let softmax_over = if self.normalizes { &top_logits } else { &logits };
            let log_total = softmax_over.logsumexp(expert.as_str())?;
            let weights = (top_logits - log_total)?.exp()?;
            Ok([self.mix(x, &choices, &weights, apply)?, logits, choices])
        });
        let [y, logits, choices] = results.map_err(|error| error.context("MixtureOfExperts"))?;
        Ok((y, Routing { logits, choices, expert }))
    }

    /// Dispatches the tokens to their experts, runs the experts, and combines the outputs with `weights`.
    fn mix(
        &self,
        x: &NamedArray,
        choices: &NamedArray,
        weights: &NamedArray,
        apply: impl FnOnce(&E, &NamedArray) -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        let expert = self.experts.axis();
        let token_axes: AxisList = choices.ty().without(&[expert.name]).collect();
        let token_names: NameList = token_axes.iter().map(|axis| axis.name).collect();
        let token = Name::fresh(|name| x.ty().has(name)).sized(token_axes.iter().map(Axis::size).product());
        let assignment = Name::fresh(|name| x.ty().has(name) || name == token.name).sized(token.size * self.top_k);
        let choice = expert.name.sized(self.top_k);
        let assignment_names: NameList = [expert.name].into_iter().chain(token_names.iter().copied()).collect();
        let dispatch = self.assign_slots(&choices.reshaped(&assignment_names, &[assignment])?, token)?;
        let Dispatch { block, row, block_experts, slots } = &dispatch;
        let slot = assignment.name.sized(block.size * row.size);

        // Dispatch. An unused slot gets token 0 and not zeros, so an expert only ever sees real tokens.
        let assignment_tokens =
            iota(token, DType::I64)?.led_by(choice)?.reshaped(&[choice.name, token.name], &[assignment])?;
        let slot_tokens = constant(DType::I64, 0)?.expanded(&[slot])?.scatter(
            slot.name,
            ScatterMode::Add,
            slots,
            &assignment_tokens,
        )?;
        let tokens = x.reshaped(&token_names, &[token])?;
        let rows = gather_or_empty(&tokens, token, &slot_tokens.reshaped(&[slot.name], &[*block, *row])?)?;
        let experts = tree_map(self.experts.stacked(), |leaf| match block_experts {
            Some(block_experts) if leaf.ty().has(expert.name) => leaf.gather(expert.name, block_experts),
            _ => Ok(leaf.clone()),
        })?;
        let results = vmap_along(*block, &(experts, rows), |(expert, rows)| {
            vmap_along(*row, rows, |token| apply(expert, token))
        })?;
        ensure!(results.dtype().is_float(), DType, "an expert must return floats, not {}", results.dtype());

        // Combine. A dropped assignment contributes zeros.
        let slots = slots.reshaped(&[assignment.name], &[&[choice], &token_axes[..]].concat())?;
        let results = results.reshaped(&[block.name, row.name], &[slot])?;
        if let Some(name) = token_names.iter().find(|&&name| results.ty().has(name)) {
            bail!(
                Axis,
                "an expert returned an array with the axis `{name}`, which is a token axis of the input {x:?}; \
                 `rename` it in the expert's output"
            );
        }
        let wide = results.dtype().accumulator();
        let outputs = slots.lt(slot.size)?.where_(gather_or_empty(&results, slot, &slots)?.cast(wide), 0)?;
        let mixed = (outputs * weights.cast(wide))?.sum(choice.name())?.cast(results.dtype())?;
        if mixed.ty().same_axes(x.ty()) { mixed.expanded(x.axes()) } else { Ok(mixed) }
    }

    /// Finds a slot for each assignment. `choices` has the expert of each assignment, in order of priority.
    fn assign_slots(&self, choices: &NamedArray, token: Axis) -> Result<Dispatch> {
        let (expert, assignment) = (self.experts.axis(), choices.axes()[0]);
        let is_chosen = choices.one_hot(expert, DType::I64)?;
        // For each assignment, the number of earlier ones that go to the same expert.
        let ranks = (is_chosen.cumsum(assignment.name())?.gather(expert.name, choices)? - 1)?;

        // If a block holds an even share of the assignments, each expert in use wastes less than one block. That bounds
        // the number of blocks.
        let even_share = assignment.size.div_ceil(expert.size).max(1);
        let max_blocks = (assignment.size + expert.size.min(assignment.size) * (even_share - 1)) / even_share;
        let capacity = match self.capacity_factor {
            Some(factor) => {
                Some(((factor * assignment.size as f64 / expert.size as f64).ceil() as usize).min(token.size))
            }
            // Give every expert room for all tokens if that takes no more slots.
            None => (expert.size * token.size <= max_blocks * even_share).then_some(token.size),
        };
        if let Some(capacity) = capacity {
            let slots = ((choices.cast(DType::I64)? * capacity)? + &ranks)?;
            let slots = ranks.lt(capacity)?.where_(slots, expert.size * capacity)?;
            return Ok(Dispatch { block: expert, row: token.name.sized(capacity), block_experts: None, slots });
        }
        // Each expert gets as many consecutive blocks as its assignments need.
        let block_counts = ((is_chosen.sum(assignment.name())? + (even_share - 1))? / even_share)?;
        let block_ends = block_counts.cumsum(expert.name())?;
        let slots = (((&block_ends - block_counts)?.gather(expert.name, choices)? * even_share)? + ranks)?;
        let block_indices = iota(token.name.sized(max_blocks), DType::I64)?.led_by(expert)?;
        let block_experts = block_indices.ge(block_ends)?.sum(expert.name())?.minimum(expert.size - 1)?;
        let block_experts = Some(block_experts.renamed(&[(token.name, expert.name)])?);
        Ok(Dispatch { block: expert.name.sized(max_blocks), row: token.name.sized(even_share), block_experts, slots })
    }
}

/// Gathers the entries of `axis` at `positions`, which are clamped. With no tokens, `axis` and `positions` are both
/// empty, and so is the result.
fn gather_or_empty(x: &NamedArray, axis: Axis, positions: &NamedArray) -> Result<NamedArray> {
    if axis.size == 0 { x.take(axis.name(), positions) } else { x.gather(axis.name, positions) }
}
