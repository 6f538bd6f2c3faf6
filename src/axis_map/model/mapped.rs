//! Names a checkpoint's dimensions with an axis map, and checks the config against the tensors' shapes.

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

/// A tensor that matches a rule, before the axes' sizes are known.
struct MatchedTensor {
    stored: StoredTensor,
    rule: Arc<TensorRule>,
    layers: Vec<usize>,
}

impl Model {
    /// Matches each tensor to a rule, works out the size of each axis, and checks every shape against those sizes.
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
        for matched in &mut matches {
            let (formula_inputs, layer) = (self.formula_inputs(), matched.layers.first().copied().unwrap_or(0));
            let holds = |when| formula_inputs.value_at(when, layer).is_some_and(|value| is_true(&value));
            if let Some((_, case)) = matched.rule.cases.iter().find(|(when, _)| holds(when)) {
                matched.rule = case.clone();
            }
        }
        let add_sizes_from_tensors =
            |model: &mut Self| model.add_sizes(|model, name| model.size_from_tensors(&matches, name));
        add_sizes_from_tensors(self);
        let without_defaults = self.sizes.clone();
        while let Some((name, size)) = self.next_size(|model, _, rule| model.class_default(rule)) {
            self.sizes.insert(name, size);
            add_sizes_from_tensors(self);
        }
        // A hand-written config may not agree with transformers' defaults, so retry without them.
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
                None => error
                    .context(format_args!("the axis map disagrees with the tensors in {}", shown(&self.weights.path))),
            })
        })?;
        Ok(())
    }

    /// Reads the sizes that are written in the config.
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
                _ => bail!(
                    Checkpoint,
                    "{} in {} is not a size; expected a non-negative integer, or a list with one for each layer",
                    quoted(key),
                    shown(&self.folder().join(CONFIG))
                ),
            }
        }
        Ok(())
    }

    /// Finds the first axis whose size is still unknown and for which `source` gives one.
    fn next_size(&self, source: impl Fn(&Self, &str, &AxisRule) -> Option<usize>) -> Option<(String, usize)> {
        let mut unsized_axes =
            self.map.axes.iter().filter(|(name, _)| !self.sizes.contains_key(name) && !self.uneven.contains(name));
        unsized_axes.find_map(|(name, rule)| Some((name.clone(), source(self, name, rule)?)))
    }

    /// Adds the sizes that the config implies and those that `from_tensors` infers, until no more can be found. Either
    /// kind can enable the other, and the config's take precedence.
    fn add_sizes(&mut self, from_tensors: impl Fn(&Self, &str) -> Option<usize>) {
        let implied = |model: &Self, _: &str, rule: &AxisRule| model.implied_size(rule);
        let from_tensors =
            |model: &Self, name: &str, rule: &AxisRule| rule.same_as.is_none().then(|| from_tensors(model, name))?;
        while let Some((name, size)) = self.next_size(implied).or_else(|| self.next_size(from_tensors)) {
            self.sizes.insert(name, size);
        }
    }

    /// The size that an axis gets from `same_as` or from its default formula.
    fn implied_size(&self, rule: &AxisRule) -> Option<usize> {
        let copied = rule.same_as.as_ref().and_then(|other| self.sizes.get(other).copied());
        copied.or_else(|| self.formula_inputs().size(self.default_formula(rule)?))
    }

    /// The config class's default for an axis whose key is absent.
    pub(super) fn class_default(&self, rule: &AxisRule) -> Option<usize> {
        let mut absent = rule.config.iter().filter(|key| self.config.is_some() && self.settings.get(key).is_none());
        absent.find_map(|key| self.map.defaults.size(key))
    }

    /// Infers an axis's size from the highest layer number, or from a dimension whose other factors are all known.
    fn size_from_tensors(&self, matches: &[MatchedTensor], name: &str) -> Option<usize> {
        let unquantized = matches
            .iter()
            .filter(|matched| matched.rule.has(name) && !self.is_quantized(&matched.rule, &matched.stored.entry));
        let mut dims =
            unquantized.flat_map(|matched| matched.rule.dims.iter().flatten().zip(&matched.stored.entry.shape));
        let unknown = Factor::Axis(name.into());
        let in_dimension = |(factors, &size): (&Vec<Factor>, &usize)| {
            factors.iter().any(|factor| factor.has_axis(name)).then(|| self.solve(factors, &unknown, size))?
        };
        stack_size(matches, name).or_else(|| dims.find_map(in_dimension))
    }

    /// Attaches the size to a leaf factor, if it is known.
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

    /// The sized factors of a dimension, assuming that the factor `unknown` has this `size`.
    fn extents_with(&self, factors: &[Factor], unknown: &Factor, size: usize) -> Option<Vec<SizedFactor>> {
        Factor::measure(factors, &|factor| {
            if factor == unknown { Some(SizedFactor::Unnamed(size)) } else { self.extent(factor) }
        })
    }

    /// Solves for the factor `unknown`: the largest value for which the dimension is at most `size`.
    fn solve(&self, factors: &[Factor], unknown: &Factor, size: usize) -> Option<usize> {
        let [rest, with_one] =
            [0, 1].map(|guess| self.extents_with(factors, unknown, guess).map(|all| SizedFactor::product(&all)));
        size.saturating_sub(rest?).checked_div(with_one? - rest?)
    }

    /// Formats an axis with its size and where that size came from, for an error message.
    fn source_of(&self, axis: Axis) -> String {
        let Some(rule) = self.map.axis(axis.name()) else { return axis.to_string() };
        match (self.stated_key(rule), self.default_formula(rule)) {
            (Some(key), _) => format!("{axis} (from {})", quoted(key)),
            (_, Some(default)) => format!("{axis} (by default {default})"),
            _ => axis.to_string(),
        }
    }

    fn measure_all(&self, matches: &[MatchedTensor]) -> Result<Vec<Tensor>> {
        let tensors = matches.iter().map(|matched| self.measure(matched)).collect::<Result<Vec<_>>>()?;
        self.check_stacks(&tensors).map(|()| tensors)
    }

    /// Attaches sizes to a tensor's factors, and checks them against its stored shape.
    fn measure(&self, MatchedTensor { stored, rule, layers }: &MatchedTensor) -> Result<Tensor> {
        let (TensorHeader { name, shape, .. }, mut stacks) = (&stored.entry, Vec::new());
        for (axis, &layer) in rule.pattern.stack_axes().zip(layers) {
            let size = self.sizes.get(axis).ok_or_else(|| {
                err!(
                    Checkpoint,
                    "the size of {} is not known: neither the config nor the tensors give it",
                    quoted(axis)
                )
            })?;
            let stack = Axis::new(axis, *size);
            let is_inside = layer < stack.size || layer - stack.size < self.trailing(axis);
            ensure!(
                is_inside,
                Checkpoint,
                "the checkpoint has the tensor {}, whose number is out of range for {}",
                quoted(name),
                self.source_of(stack)
            );
            stacks.push(stack);
        }
        let values = match rule.dims.as_ref().filter(|_| !self.is_quantized(rule, &stored.entry)) {
            None => Encoding::Quantized,
            Some(dims) => {
                let count = dims.len();
                ensure!(
                    count == shape.len(),
                    Checkpoint,
                    "{} has shape {shape:?}, but the axis map expects {count} dimensions",
                    quoted(name)
                );
                let dimension = |(factors, &size): (&Vec<Factor>, &usize)| {
                    // If several factors have unknown sizes, treat the dimension as a single unnamed one.
                    let extents = self.dimension(factors, size).unwrap_or_else(|| vec![SizedFactor::Unnamed(size)]);
                    ensure!(
                        SizedFactor::product(&extents) == size,
                        Checkpoint,
                        "{} has shape {shape:?}, with {size} where {} was expected",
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

    /// The sized factors of a stored dimension, or `None` if more than one of them has an unknown size.
    fn dimension(&self, factors: &[Factor], size: usize) -> Option<Vec<SizedFactor>> {
        match Factor::leaves(factors).into_iter().find(|leaf| self.extent(leaf).is_none()) {
            Some(unknown) => self.extents_with(factors, unknown, self.solve(factors, unknown, size)?),
            None => Factor::measure(factors, &|factor| self.extent(factor)),
        }
    }

    /// Fails if a stack has tensors for some of its layers but not for all.
    fn check_stacks(&self, tensors: &[Tensor]) -> Result<()> {
        for (name, &size) in &self.sizes {
            let layers = tensors.iter().flat_map(|tensor| tensor.stacks.iter().zip(&tensor.layers));
            let present: BTreeSet<usize> = layers
                .filter(|(stack, layer)| stack.name() == name && **layer < size)
                .map(|(_, layer)| *layer)
                .collect();
            if !present.is_empty() && present.len() < size {
                let absent = list((0..size).filter(|layer| !present.contains(layer)).take(3));
                bail!(
                    Checkpoint,
                    "expected {}, but no tensor is in {name} {absent}",
                    self.source_of(Axis::new(name, size))
                );
            }
        }
        Ok(())
    }
}

/// The highest index that any tensor has in the stack `name`, plus one.
fn stack_size(matches: &[MatchedTensor], name: &str) -> Option<usize> {
    let layers = matches.iter().flat_map(|matched| matched.rule.pattern.stack_axes().zip(&matched.layers));
    layers.filter(|(stack, _)| *stack == name).map(|(_, layer)| layer.saturating_add(1)).max()
}
