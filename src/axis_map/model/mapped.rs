//! Naming tensors by an axis map, and checking the config against them.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::Model;
use super::tensor::{Encoding, Tensor};
use crate::axis::Axis;
use crate::axis_map::axis_rule::{AxisRule, Role};
use crate::axis_map::dimension::{Factor, SizedFactor};
use crate::axis_map::formula::is_true;
use crate::axis_map::tensor_rule::TensorRule;
use crate::error::{Result, bail, ensure, err, list};
use crate::folder::CONFIG;
use crate::store::header::{StoredTensor, TensorHeader};
use crate::store::json::whole;
use crate::store::text::{quoted, shown};

/// A tensor that a rule describes, before sizes are known.
struct MatchedTensor {
    stored: StoredTensor,
    rule: Arc<TensorRule>,
    layers: Vec<usize>,
}

impl Model {
    pub(super) fn name_by_map(&mut self) -> Result<()> {
        let mut matches = Vec::new();
        for stored in std::mem::take(&mut self.unknown) {
            match self.map.find(&stored.entry.name).filter(|(rule, _)| rule.dims.is_some()) {
                Some((rule, layers)) => matches.push(MatchedTensor { stored, rule: rule.clone(), layers }),
                None => self.unknown.push(stored),
            }
        }
        self.read_sizes()?;
        self.add_sizes(|_, name| stack_size(&matches, name));
        for found in &mut matches {
            let (facts, layer) = (self.facts(), found.layers.first().copied().unwrap_or(0));
            let holds = |when| facts.value_at(when, layer).is_some_and(|value| is_true(&value));
            if let Some((_, case)) = found.rule.cases.iter().find(|(when, _)| holds(when)) {
                found.rule = case.clone();
            }
        }
        let add_shown = |model: &mut Self| model.add_sizes(|model, name| model.shown_size(&matches, name));
        add_shown(self);
        let without_defaults = self.sizes.clone();
        while let Some((name, size)) = self.next_size(|model, _, rule| model.class_default(rule)) {
            self.sizes.insert(name, size);
            add_shown(self);
        }
        // A config that was written by hand need not have been meant for transformers' defaults.
        let tensors = self.measure_all(&matches).or_else(|_| {
            self.sizes = without_defaults;
            self.measure_all(&matches)
        });
        self.tensors = tensors.map_err(|error| {
            let misplaced = self.map.axes.iter().find_map(|(name, _)| self.check_not_nested(name).err());
            misplaced.unwrap_or_else(|| match self.config {
                Some(_) => {
                    error.context(format_args!("{} disagrees with the tensors", shown(&self.folder().join(CONFIG))))
                }
                None => error.context(format_args!("the axis map disagrees with {}", shown(&self.weights.path))),
            })
        })?;
        Ok(())
    }

    /// Takes the sizes that the config states.
    fn read_sizes(&mut self) -> Result<()> {
        let stacks = self.map.axes.iter().filter(|(_, rule)| rule.role == Some(Role::Layer));
        let is_single_layer =
            stacks.filter_map(|(_, rule)| self.stated_key(rule)).any(|key| self.settings.size(key) == Some(1));
        for (name, rule) in &self.map.axes {
            let Some(key) = self.stated_key(rule) else { continue };
            let items = self.settings.get(key).and_then(Value::as_array);
            let is_per_layer = |items: &Vec<Value>| {
                (items.len() > 1 || is_single_layer) && items.iter().all(|item| whole(item).is_some())
            };
            match (self.settings.size(key), items.map(is_per_layer)) {
                (Some(size), None | Some(true)) => _ = self.sizes.insert(name.clone(), size),
                (None, Some(true)) => _ = self.uneven.insert(name.clone()),
                _ => bail!(Checkpoint, "{} in {} is not a size", quoted(key), shown(&self.folder().join(CONFIG))),
            }
        }
        Ok(())
    }

    /// The first axis with no size yet that `source` has one for.
    fn next_size(&self, source: impl Fn(&Self, &str, &AxisRule) -> Option<usize>) -> Option<(String, usize)> {
        let mut open =
            self.map.axes.iter().filter(|(name, _)| !self.sizes.contains_key(name) && !self.uneven.contains(name));
        open.find_map(|(name, rule)| Some((name.clone(), source(self, name, rule)?)))
    }

    /// Adds the sizes that the config implies and those that are `shown`. Each can feed the other, and what the
    /// config implies goes first.
    fn add_sizes(&mut self, shown: impl Fn(&Self, &str) -> Option<usize>) {
        let implied = |model: &Self, _: &str, rule: &AxisRule| model.implied_size(rule);
        let shown = |model: &Self, name: &str, rule: &AxisRule| rule.same_as.is_none().then(|| shown(model, name))?;
        while let Some((name, size)) = self.next_size(implied).or_else(|| self.next_size(shown)) {
            self.sizes.insert(name, size);
        }
    }

    fn implied_size(&self, rule: &AxisRule) -> Option<usize> {
        let copied = rule.same_as.as_ref().and_then(|other| self.sizes.get(other).copied());
        copied.or_else(|| self.facts().size(self.default_formula(rule)?))
    }

    /// What the model's class takes for a size whose key is absent.
    pub(super) fn class_default(&self, rule: &AxisRule) -> Option<usize> {
        let mut absent = rule.config.iter().filter(|key| self.config.is_some() && self.settings.get(key).is_none());
        absent.find_map(|key| self.map.defaults.size(key))
    }

    /// The size that a stack shows, or a dimension in which all else is known.
    fn shown_size(&self, matches: &[MatchedTensor], name: &str) -> Option<usize> {
        let plain =
            matches.iter().filter(|found| found.rule.has(name) && !self.is_quantized(&found.rule, &found.stored.entry));
        let mut dims = plain.flat_map(|found| found.rule.dims.iter().flatten().zip(&found.stored.entry.shape));
        let unknown = Factor::Axis(name.into());
        let in_dimension = |(factors, &size): (&Vec<Factor>, &usize)| {
            factors.iter().any(|factor| factor.has_axis(name)).then(|| self.solve(factors, &unknown, size))?
        };
        stack_size(matches, name).or_else(|| dims.find_map(in_dimension))
    }

    fn extent(&self, factor: &Factor) -> Option<SizedFactor> {
        let axis = |name: &String| self.sizes.get(name).map(|&size| Axis::new(name, size));
        match factor {
            Factor::Axis(name) => axis(name).map(SizedFactor::Axis),
            Factor::InGroup { axis: name, groups } => {
                let axis = axis(name)?;
                Some(SizedFactor::InGroup { axis, size: axis.size.checked_div(*self.sizes.get(groups)?)? })
            }
            Factor::Number(size) => Some(SizedFactor::Unnamed(*size)),
            Factor::Any | Factor::Sum(_) => None,
        }
    }

    /// The extents of a dimension in which the factor `unknown` has this `size`.
    fn extents_with(&self, factors: &[Factor], unknown: &Factor, size: usize) -> Option<Vec<SizedFactor>> {
        Factor::measure(factors, &|factor| {
            if factor == unknown { Some(SizedFactor::Unnamed(size)) } else { self.extent(factor) }
        })
    }

    /// The size of the one `unknown` factor that brings a dimension nearest to `size`, from below.
    fn solve(&self, factors: &[Factor], unknown: &Factor, size: usize) -> Option<usize> {
        let [rest, with_one] =
            [0, 1].map(|guess| self.extents_with(factors, unknown, guess).map(|all| SizedFactor::product(&all)));
        size.saturating_sub(rest?).checked_div(with_one? - rest?)
    }

    /// An axis's size, and who says so.
    fn source_of(&self, axis: Axis) -> String {
        let Some(rule) = self.map.axis(axis.name()) else { return axis.to_string() };
        match (self.stated_key(rule), self.default_formula(rule)) {
            (Some(key), _) => format!("{axis} (from {})", quoted(key)),
            (_, Some(default)) => format!("{axis} (by default {default})"),
            _ => axis.to_string(),
        }
    }

    fn measure_all(&self, matches: &[MatchedTensor]) -> Result<Vec<Tensor>> {
        let tensors = matches.iter().map(|found| self.measure(found)).collect::<Result<Vec<_>>>()?;
        self.check_stacks(&tensors).map(|()| tensors)
    }

    fn measure(&self, MatchedTensor { stored, rule, layers }: &MatchedTensor) -> Result<Tensor> {
        let (TensorHeader { name, shape, .. }, mut stacks) = (&stored.entry, Vec::new());
        for (axis, &layer) in rule.pattern.stack_axes().zip(layers) {
            let size =
                self.sizes.get(axis).ok_or_else(|| err!(Checkpoint, "nothing gives the size of {}", quoted(axis)))?;
            let stack = Axis::new(axis, *size);
            let is_inside = layer < stack.size || layer - stack.size < self.trailing(axis);
            ensure!(is_inside, Checkpoint, "there is {}, beyond {}", quoted(name), self.source_of(stack));
            stacks.push(stack);
        }
        let values = match rule.dims.as_ref().filter(|_| !self.is_quantized(rule, &stored.entry)) {
            None => Encoding::Quantized,
            Some(dims) => {
                let count = dims.len();
                ensure!(count == shape.len(), Checkpoint, "{} is {shape:?}, not of {count} dimensions", quoted(name));
                let dimension = |(factors, &size): (&Vec<Factor>, &usize)| {
                    // Factors that nothing tells apart stay one, with no name.
                    let extents = self.dimension(factors, size).unwrap_or_else(|| vec![SizedFactor::Unnamed(size)]);
                    ensure!(
                        SizedFactor::product(&extents) == size,
                        Checkpoint,
                        "{} is {shape:?}, with {size} in place of {}",
                        quoted(name),
                        SizedFactor::spell(&extents, " times ", &|axis| self.source_of(axis))
                    );
                    Ok(extents)
                };
                Encoding::Dense(dims.iter().zip(shape).map(dimension).collect::<Result<_>>()?)
            }
        };
        Ok(Tensor { stored: stored.clone(), rule: rule.clone(), stacks, layers: layers.clone(), values })
    }

    /// The extents of a stored dimension, if at most one of its factors has no known size.
    fn dimension(&self, factors: &[Factor], size: usize) -> Option<Vec<SizedFactor>> {
        match Factor::leaves(factors).into_iter().find(|leaf| self.extent(leaf).is_none()) {
            Some(unknown) => self.extents_with(factors, unknown, self.solve(factors, unknown, size)?),
            None => Factor::measure(factors, &|factor| self.extent(factor)),
        }
    }

    fn check_stacks(&self, tensors: &[Tensor]) -> Result<()> {
        for (name, &size) in &self.sizes {
            let layers = tensors.iter().flat_map(|tensor| tensor.stacks.iter().zip(&tensor.layers));
            let present: BTreeSet<usize> = layers
                .filter(|(stack, layer)| stack.name() == name && **layer < size)
                .map(|(_, layer)| *layer)
                .collect();
            if !present.is_empty() && present.len() < size {
                let absent = list((0..size).filter(|layer| !present.contains(layer)).take(3));
                bail!(Checkpoint, "{}, but no tensor is in {name} {absent}", self.source_of(Axis::new(name, size)));
            }
        }
        Ok(())
    }
}

fn stack_size(matches: &[MatchedTensor], name: &str) -> Option<usize> {
    let layers = matches.iter().flat_map(|found| found.rule.pattern.stack_axes().zip(&found.layers));
    layers.filter(|(stack, _)| *stack == name).map(|(_, layer)| layer.saturating_add(1)).max()
}
