//! A sparse mixture of experts.
//!
//! XLA needs fixed shapes, so the tokens are sorted into blocks of one size, each with one expert, and the experts'
//! function is mapped over the blocks.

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

/// Sends each token to the `top_k` experts that a router scores highest, and sums their results, weighted by the
/// softmax of those scores. An expert is any tree.
///
/// ```
/// # use axtree::{nn::{self, Linear, MixtureOfExperts}, prelude::*};
/// let ([a, b, c], embed, expert) = (Key::new(0).split()?, ("embed", 4), ("expert", 8));
/// let experts = Stacked::init(expert, &a, |key| Linear::init([embed], [embed], key))?;
/// let layer = MixtureOfExperts::new(Linear::init([embed], [expert], &b)?, experts, 2)?;
///
/// let x = random::normal(&c, [("position", 5), embed], DType::F32)?;
/// let (y, routing) = layer.forward(&x, |expert, x| nn::gelu(&expert.forward(x)?))?;
/// assert_eq!(format!("{y:?} {:?}", routing.choices), "f32[position=5, embed=4] i32[position=5, expert=2]");
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct MixtureOfExperts<E: Clone> {
    /// From the axes of one token to the axis of the experts.
    pub router: Linear,
    /// The experts.
    pub experts: Stacked<E>,
    #[tree(static)]
    top_k: usize,
    #[tree(static)]
    normalizes: bool,
    #[tree(static)]
    capacity_factor: Option<f64>,
}

/// What the router of a [`MixtureOfExperts`] chose for each token.
#[derive(Clone, Debug, Tree)]
pub struct Routing {
    /// The score of each expert, in at least f32.
    pub logits: NamedArray,
    /// The i32 positions of the chosen experts, best first, along an axis with the name of the experts'.
    pub choices: NamedArray,
    #[tree(static)]
    expert: Name,
}

impl Routing {
    /// The Switch Transformer's loss for an uneven load, as transformers computes it for Mixtral. It is `top_k`
    /// when all experts are used alike. All other axes count as tokens, so that of a stack of layers does too.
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

/// Where each pair of a token and one of its experts is computed.
struct Dispatch {
    /// The blocks, under the name of the experts' axis.
    block: Axis,
    row: Axis,
    /// The expert of each block, unless each expert has one.
    owners: Option<NamedArray>,
    /// The place of each pair among the rows of all blocks, or one past them if it is dropped.
    places: NamedArray,
}

impl<E: Tree + Clone> MixtureOfExperts<E> {
    /// A layer that drops no token. The one output of `router` must be the axis of `experts`.
    #[track_caller]
    pub fn new(router: Linear, experts: Stacked<E>, top_k: usize) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let layer = Self { router, experts, top_k, normalizes: true, capacity_factor: None };
        layer.check().map_err(|error| error.during("MixtureOfExperts::new"))?;
        Ok(layer)
    }

    /// Weights the chosen experts by the softmax over all experts, so that their weights sum to less than one.
    /// With a `top_k` of 1, the router learns from the result only in this way.
    #[must_use]
    pub fn unnormalized(self) -> Self {
        Self { normalizes: false, ..self }
    }

    /// Gives each expert room for `factor` times its even share of the choices, rounded up. Further choices add
    /// nothing to the result. First choices have priority, and then earlier tokens.
    ///
    /// The experts' weights are then read in place, which suits experts that are sharded along their axis.
    #[must_use]
    pub fn capacity_factor(self, factor: f64) -> Self {
        Self { capacity_factor: Some(factor), ..self }
    }

    fn check(&self) -> Result<()> {
        let (expert, outputs, top_k) = (self.experts.axis(), self.router.outputs(), self.top_k);
        ensure!(outputs == [expert], Axis, "the router must give just {expert}, but gives [{}]", list(&outputs));
        ensure!((1..=expert.size).contains(&top_k), InvalidArgument, "cannot choose the top {top_k} of {expert}");
        if let Some(factor) = self.capacity_factor {
            let is_usable = factor.is_finite() && factor > 0.0;
            ensure!(is_usable, InvalidArgument, "the capacity factor must be finite and above 0, not {factor}");
        }
        Ok(())
    }

    /// The mixture for each token of `x`, and the routing. `apply` is traced once, on one expert and one token:
    /// `x` with only the axes that the router takes.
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
            let (best, choices) = logits.top_k(expert.as_str(), self.top_k)?;
            let total = if self.normalizes { &best } else { &logits }.logsumexp(expert.as_str())?;
            Ok([self.mix(x, &choices, &(best - total)?.exp()?, apply)?, logits, choices])
        });
        let [y, logits, choices] = results.map_err(|error| error.context("MixtureOfExperts"))?;
        Ok((y, Routing { logits, choices, expert }))
    }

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
        let pair = Name::fresh(|name| x.ty().has(name) || name == token.name).sized(token.size * self.top_k);
        let choice = expert.name.sized(self.top_k);
        let pair_names: NameList = [expert.name].into_iter().chain(token_names.iter().copied()).collect();
        let blocks = self.arrange(&choices.reshaped(&pair_names, &[pair])?, token)?;
        let Dispatch { block, row, owners, places } = &blocks;
        let slot = pair.name.sized(block.size * row.size);

        // A spare row repeats the first token, so that an expert meets only values that it was meant for.
        let senders = iota(token, DType::I64)?.led_by(choice)?.reshaped(&[choice.name, token.name], &[pair])?;
        let sources =
            constant(DType::I64, 0)?.expanded(&[slot])?.scatter(slot.name, ScatterMode::Add, places, &senders)?;
        let tokens = x.reshaped(&token_names, &[token])?;
        let rows = pick(&tokens, token, &sources.reshaped(&[slot.name], &[*block, *row])?)?;
        let experts = tree_map(self.experts.stacked(), |leaf| match owners {
            Some(owners) if leaf.ty().has(expert.name) => leaf.gather(expert.name, owners),
            _ => Ok(leaf.clone()),
        })?;
        let results = vmap_along(*block, &(experts, rows), |(expert, rows)| {
            vmap_along(*row, rows, |token| apply(expert, token))
        })?;
        ensure!(results.dtype().is_float(), DType, "an expert must give floats, not {}", results.dtype());

        let places = places.reshaped(&[pair.name], &[&[choice], &token_axes[..]].concat())?;
        let results = results.reshaped(&[block.name, row.name], &[slot])?;
        if let Some(name) = token_names.iter().find(|&&name| results.ty().has(name)) {
            bail!(Axis, "an expert gives the axis `{name}`, along which {x:?} has its tokens");
        }
        let wide = results.dtype().accumulator();
        let kept = places.lt(slot.size)?.where_(pick(&results, slot, &places)?.cast(wide), 0)?;
        let mixed = (kept * weights.cast(wide))?.sum(choice.name())?.cast(results.dtype())?;
        if mixed.ty().same_axes(x.ty()) { mixed.expanded(x.axes()) } else { Ok(mixed) }
    }

    /// Finds a row for each of `choices`, which are in the order of their priority.
    fn arrange(&self, choices: &NamedArray, token: Axis) -> Result<Dispatch> {
        let (expert, pair) = (self.experts.axis(), choices.axes()[0]);
        let is_chosen = choices.one_hot(expert, DType::I64)?;
        let ranks = (is_chosen.cumsum(pair.name())?.gather(expert.name, choices)? - 1)?;

        // With blocks of an even share, each expert that is in use leaves less than one block spare.
        let share = pair.size.div_ceil(expert.size).max(1);
        let most_blocks = (pair.size + expert.size.min(pair.size) * (share - 1)) / share;
        let capacity = match self.capacity_factor {
            Some(factor) => Some(((factor * pair.size as f64 / expert.size as f64).ceil() as usize).min(token.size)),
            None => (expert.size * token.size <= most_blocks * share).then_some(token.size),
        };
        if let Some(capacity) = capacity {
            let places = ((choices.cast(DType::I64)? * capacity)? + &ranks)?;
            let places = ranks.lt(capacity)?.where_(places, expert.size * capacity)?;
            return Ok(Dispatch { block: expert, row: token.name.sized(capacity), owners: None, places });
        }
        let counts = ((is_chosen.sum(pair.name())? + (share - 1))? / share)?;
        let ends = counts.cumsum(expert.name())?;
        let places = (((&ends - counts)?.gather(expert.name, choices)? * share)? + ranks)?;
        let numbers = iota(token.name.sized(most_blocks), DType::I64)?.led_by(expert)?;
        let owners = numbers.ge(ends)?.sum(expert.name())?.minimum(expert.size - 1)?;
        let owners = Some(owners.renamed(&[(token.name, expert.name)])?);
        Ok(Dispatch { block: expert.name.sized(most_blocks), row: token.name.sized(share), owners, places })
    }
}

/// The entries of `axis` at `positions`, which are clamped. With no tokens, both are empty.
fn pick(x: &NamedArray, axis: Axis, positions: &NamedArray) -> Result<NamedArray> {
    if axis.size == 0 { x.take(axis.name(), positions) } else { x.gather(axis.name, positions) }
}
