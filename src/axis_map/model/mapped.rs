//! Naming tensors by an axis map, and checking the config against them.

use std::collections::BTreeSet;

use super::{Model, Tensor};
use crate::axis::Axis;
use crate::axis_map::Factor;
use crate::error::{Result, bail, ensure, err, list};
use crate::folder::CONFIG;
use crate::store::header::Entry;
use crate::store::text::{quoted, shown};

impl Model {
    pub(super) fn name_by_map(&mut self) -> Result<()> {
        for stored in std::mem::take(&mut self.unknown) {
            match self.map.find(&stored.entry.name).filter(|found| found.0.dims.is_some()) {
                Some((rule, layers)) => {
                    self.tensors.push(Tensor { stored, rule: rule.clone(), stacks: Vec::new(), layers, dims: None });
                }
                None => self.unknown.push(stored),
            }
        }
        for (name, rule) in &self.map.axes {
            let Some(key) = rule.config.as_ref().filter(|key| self.setting(key).is_some_and(|own| !own.is_null()))
            else {
                continue;
            };
            let no_size =
                || err!(Checkpoint, "{} in {} is not a size", quoted(key), shown(&self.folder().join(CONFIG)));
            let size = self.stated(key).ok_or_else(no_size)?;
            self.sizes.insert(name.clone(), size);
        }
        // Each source of sizes can feed the others, and what the config implies goes first.
        while let Some((name, size)) = self.implied_size().or_else(|| self.shown_size()) {
            self.sizes.insert(name, size);
        }
        let culprit = match self.config {
            Some(_) => format!("{} disagrees with the tensors", shown(&self.folder().join(CONFIG))),
            None => format!("the axis map disagrees with {}", shown(&self.weights.path)),
        };
        let mut tensors = std::mem::take(&mut self.tensors);
        tensors.iter_mut().try_for_each(|tensor| self.measure(tensor)).map_err(|error| error.context(&culprit))?;
        self.tensors = tensors;
        self.check_stacks().map_err(|error| error.context(&culprit))
    }

    /// The size of one more axis, from the defaults and the sizes so far.
    fn implied_size(&self) -> Option<(String, usize)> {
        self.map.axes.iter().filter(|axis| !self.sizes.contains_key(&axis.0)).find_map(|(name, rule)| {
            let copied = rule.same_as.as_ref().and_then(|other| self.sizes.get(other).copied());
            // With no config at all, what one would imply by leaving a key out does not hold.
            let default = rule.default.as_ref().filter(|_| self.config.is_some() || rule.config.is_none());
            Some((name.clone(), copied.or_else(|| default?.value(|term| self.term(term, &self.sizes)))?))
        })
    }

    /// The size of one more axis, from a stack or from a dimension whose other factors are known.
    fn shown_size(&self) -> Option<(String, usize)> {
        let in_stack = |name: &str| {
            let layers = self.tensors.iter().flat_map(|tensor| tensor.rule.pattern.stack_axes().zip(&tensor.layers));
            layers.filter(|layer| layer.0 == name).map(|layer| layer.1.saturating_add(1)).max()
        };
        let in_dimension = |name: &str| {
            let plain = self.tensors.iter().filter(|tensor| !self.is_quantized(&tensor.rule, &tensor.stored.entry));
            let mut dims = plain.flat_map(|tensor| tensor.rule.dims.iter().flatten().zip(&tensor.stored.entry.shape));
            dims.find_map(|(factors, size)| {
                factors.iter().find(|factor| factor.axis() == Some(name))?;
                size.checked_div(self.product(factors.iter().filter(|factor| factor.axis() != Some(name)))?)
            })
        };
        let mut open =
            self.map.axes.iter().filter(|axis| !self.sizes.contains_key(&axis.0) && axis.1.same_as.is_none());
        open.find_map(|(name, _)| Some((name.clone(), in_stack(name).or_else(|| in_dimension(name))?)))
    }

    fn factor(&self, factor: &Factor) -> Option<Axis> {
        match factor {
            Factor::Axis(name) => self.sizes.get(name).map(|&size| Axis::new(name, size)),
            Factor::Number(size) => Some(Axis::new("", *size)),
        }
    }

    fn product<'a>(&self, mut factors: impl Iterator<Item = &'a Factor>) -> Option<usize> {
        factors.try_fold(1usize, |product, factor| Some(product.saturating_mul(self.factor(factor)?.size)))
    }

    /// An axis's size, and who says so.
    fn source_of(&self, axis: Axis) -> String {
        let Some(rule) = self.map.axis(axis.name()) else { return axis.size.to_string() };
        match (&rule.config, &rule.default) {
            (Some(key), _) if self.stated(key).is_some() => format!("{axis} (from {})", quoted(key)),
            (_, Some(default)) => format!("{axis} (by default {default})"),
            _ => axis.to_string(),
        }
    }

    fn measure(&self, tensor: &mut Tensor) -> Result<()> {
        let (Entry { name, shape, .. }, rule) = (&tensor.stored.entry, &tensor.rule);
        for (axis, &layer) in rule.pattern.stack_axes().zip(&tensor.layers) {
            let size =
                self.sizes.get(axis).ok_or_else(|| err!(Checkpoint, "nothing gives the size of {}", quoted(axis)))?;
            let stack = Axis::new(axis, *size);
            ensure!(layer < stack.size, Checkpoint, "there is {}, beyond {}", quoted(name), self.source_of(stack));
            tensor.stacks.push(stack);
        }
        let Some(dims) = rule.dims.as_ref().filter(|_| !self.is_quantized(rule, &tensor.stored.entry)) else {
            return Ok(());
        };
        ensure!(
            dims.len() == shape.len(),
            Checkpoint,
            "{} is {shape:?}, not of {} dimensions",
            quoted(name),
            dims.len()
        );
        let dimension = |(factors, &size): (&Vec<Factor>, &usize)| {
            // Factors that nothing tells apart stay one, with no name.
            let Some(axes) = factors.iter().map(|factor| self.factor(factor)).collect::<Option<Vec<_>>>() else {
                return Ok(vec![Axis::new("", size)]);
            };
            let expected = || axes.iter().map(|&axis| self.source_of(axis)).collect::<Vec<_>>().join(" times ");
            let fits = self.product(factors.iter()) == Some(size);
            ensure!(fits, Checkpoint, "{} is {shape:?}, with {size} in place of {}", quoted(name), expected());
            Ok(axes)
        };
        tensor.dims = Some(dims.iter().zip(shape).map(dimension).collect::<Result<_>>()?);
        Ok(())
    }

    fn check_stacks(&self) -> Result<()> {
        for (name, &size) in &self.sizes {
            let layers = self.tensors.iter().flat_map(|tensor| tensor.stacks.iter().zip(&tensor.layers));
            let present: BTreeSet<usize> =
                layers.filter(|layer| layer.0.name() == name).map(|layer| *layer.1).collect();
            if !present.is_empty() && present.len() < size {
                let absent = list((0..size).filter(|layer| !present.contains(layer)).take(3));
                bail!(Checkpoint, "{}, but no tensor is in {name} {absent}", self.source_of(Axis::new(name, size)));
            }
        }
        Ok(())
    }
}
