//! Finding each leaf's elements among the stored tensors, from headers alone.

use std::collections::HashMap;

use super::layout::{Coverage, Layout, Renames};
use super::stored_axes::StoredAxes;
use super::window::{OverlapDimension, SharedElements};
use crate::axis::Axis;
use crate::axis_map::SizedFactor;
use crate::axis_map::model::{Model, Naming, Tensor};
use crate::checkpoint::manifest::layer_axes;
use crate::checkpoint::matcher::{Layer, MatchFault, TensorMatcher};
use crate::dtype::DType;
use crate::error::{Result, list};
use crate::folder::packing::is_emptied;
use crate::store::header::{StoredTensor, leaf_type};
use crate::store::text::{Plain, quoted};
use crate::trace::NamedArray;
use crate::tree::Path;

/// A part of a leaf, and the tensor that holds it.
pub(super) struct TensorLink<'m> {
    pub tensor: &'m StoredTensor,
    pub dtype: DType,
    pub window: SharedElements,
}

pub(super) struct TensorLinker<'m> {
    pub matcher: TensorMatcher<'m>,
    /// The tensors that the axis map describes, by their stored names.
    named: HashMap<&'m str, &'m Tensor>,
    layout: &'m Layout,
    renames: Renames<'m>,
    stored_axes: StoredAxes<'m>,
    casts_floats: bool,
    /// Whether a leaf that does not fit a tensor by the names of its axes may take its dimensions in their order.
    may_go_by_order: bool,
    /// What the leaves have taken of each tensor, by its stored name.
    taken: HashMap<&'m str, Taken<'m>>,
}

/// The parts of one tensor that belong to leaves. Only different entries of one axis are apart.
#[derive(Default)]
struct Taken<'m> {
    /// For each axis that it is split along, or `None` for the whole, the sizes of the entries by index.
    parts: HashMap<Option<&'m str>, HashMap<usize, usize>>,
    overlaps: bool,
}

impl<'m> Taken<'m> {
    fn add(&mut self, share: &'m Coverage, len: usize) {
        let (axis, index) = match share {
            Coverage::Entry(axis, index) => (Some(axis.as_str()), *index),
            Coverage::Whole | Coverage::Joined(_) => (None, 0),
        };
        let is_repeated = self.parts.entry(axis).or_default().insert(index, len).is_some();
        self.overlaps |= len > 0 && (is_repeated || self.parts.len() > 1);
    }

    /// It is all of the tensor only if the entries of one axis are.
    fn elements(&self) -> usize {
        self.parts.values().map(|entries| entries.values().sum()).max().unwrap_or(0)
    }
}

/// The name of a tensor as its axis map spells it, after its component's qualifier.
pub(super) fn bare_name(tensor: &Tensor) -> String {
    format!("{}{}", tensor.rule.qualifier, tensor.rule.pattern.name(&tensor.layers))
}

/// Each of the row-major `factors`, with the distance between its entries.
fn strided<T: Clone>(factors: &[T], size: fn(&T) -> usize) -> Vec<(T, usize)> {
    (0..factors.len()).map(|index| (factors[index].clone(), factors[index + 1..].iter().map(size).product())).collect()
}

/// Stored factors, each with the distance between its entries.
type Strided = Vec<(SizedFactor, usize)>;

fn unnamed(stored: &StoredTensor) -> Vec<SizedFactor> {
    stored.entry.shape.iter().map(|&size| SizedFactor::Unnamed(size)).collect()
}

impl<'m> TensorLinker<'m> {
    pub fn new(model: &'m Model, layout: &'m Layout, casts_floats: bool) -> Result<Self> {
        let may_go_by_order = matches!(model.naming, Naming::Map { is_binding: false });
        let aliases = model.tensors.iter().map(|tensor| (bare_name(tensor), &tensor.stored)).collect();
        let named = model.tensors.iter().map(|tensor| (tensor.name(), tensor)).collect();
        let (matcher, renames) = (TensorMatcher::new(&model.weights, aliases), layout.parsed()?);
        let stored_axes = StoredAxes::new(layout, &model.weights)?;
        Ok(Self { matcher, named, layout, renames, stored_axes, casts_floats, may_go_by_order, taken: HashMap::new() })
    }

    /// The factors of a tensor, unless it is quantized.
    fn factors(&self, stored: &StoredTensor) -> Option<Vec<SizedFactor>> {
        match self.named.get(stored.entry.name.as_str()) {
            Some(tensor) => (!tensor.is_quantized()).then(|| tensor.factors().cloned().collect()),
            None => Some(unnamed(stored)),
        }
    }

    /// Whether all of a tensor's elements belong to leaves.
    pub fn is_covered(&self, tensor: &StoredTensor) -> bool {
        self.taken.get(tensor.entry.name.as_str()).map_or(0, Taken::elements) >= tensor.entry.shape.iter().product()
    }

    /// Whether some element of a tensor belongs to two leaves.
    pub fn is_shared(&self, tensor: &StoredTensor) -> bool {
        self.taken.get(tensor.entry.name.as_str()).is_some_and(|taken| taken.overlaps)
    }

    /// The links of all layers of `leaf`. If a tensor is missing or does not fit, that is noted instead.
    /// A leaf that is `optional` may have no tensors at all.
    pub fn link(&mut self, path: &Path, leaf: &NamedArray, optional: bool) -> Result<Option<Vec<TensorLink<'m>>>> {
        let stacks: Vec<Axis> = path.stack_axes().collect();
        let inner = layer_axes(leaf, &stacks)?;
        let (own, of_stacks): (Vec<_>, Vec<_>) =
            strided(leaf.axes(), Axis::size).into_iter().partition(|(axis, _)| inner.contains(axis));
        let found = self.matcher.find(path, &stacks, optional, |name| self.renames.apply(name).0)?;
        let (mut links, mut mismatch) = (Vec::new(), None);
        for Layer { name, indices, tensors } in found.layers {
            let share = self.renames.apply(&name).1;
            let step = |stack: &Axis| of_stacks.iter().find(|own| own.0 == *stack).map_or(0, |own| own.1);
            let start = stacks.iter().zip(&indices).map(|(stack, layer)| layer * step(stack)).sum();
            match self.join(&tensors, share, &own, start, leaf.dtype()) {
                Ok(more) => {
                    for link in more {
                        self.taken.entry(&link.tensor.entry.name).or_default().add(share, link.window.len());
                        links.push(link);
                    }
                }
                Err(how) => {
                    mismatch.get_or_insert(format!(
                        "{} is {}[{}], but {how}",
                        quoted(&name),
                        leaf.dtype(),
                        list(&inner)
                    ));
                    // One fault is enough for a tensor, so it does not count as unused too.
                    for tensor in tensors {
                        let all = HashMap::from([(0, tensor.entry.shape.iter().product())]);
                        self.taken.entry(&tensor.entry.name).or_default().parts.insert(None, all);
                    }
                }
            }
        }
        let complete = found.is_complete && mismatch.is_none();
        self.matcher.note(MatchFault::Mismatched, mismatch);
        Ok(complete.then_some(links))
    }

    /// The links of one layer, which has the `axes` and begins at `start`, or what is wrong.
    fn join(
        &self,
        tensors: &[&'m StoredTensor],
        share: &Coverage,
        axes: &[(Axis, usize)],
        start: usize,
        dtype: DType,
    ) -> Result<Vec<TensorLink<'m>>, String> {
        let along = match share {
            Coverage::Joined(name) => {
                let axis = axes.iter().find(|own| own.0.name() == name);
                Some(*axis.ok_or_else(|| format!("the layout fuses along {}", quoted(name)))?)
            }
            _ => None,
        };
        let axes: Vec<_> = axes.iter().copied().filter(|own| Some(*own) != along).collect();
        let (mut links, mut filled) = (Vec::new(), 0);
        for &tensor in tensors {
            let name = quoted(&tensor.entry.name);
            if is_emptied(&tensor.entry) && axes.iter().all(|(axis, _)| axis.size > 0) {
                return Err(format!("{name} is empty"));
            }
            // 8-bit floats need their scales, so they are taken only as they are.
            let stored = leaf_type(tensor.entry.dtype).filter(|stored| !stored.is_float8() || *stored == dtype);
            let (Some(stored), Some(factors)) = (stored, self.factors(tensor)) else {
                return Err(format!("{name} is quantized"));
            };
            let given = self.stored_axes.factors(&tensor.entry, axes.iter().map(|own| own.0))?;
            let may_go_by_order = self.may_go_by_order && given.is_none();
            let factors = given.unwrap_or(factors);
            let shown = |factor: &SizedFactor| {
                factor.whole_axis().map_or_else(|| factor.size().to_string(), |axis| axis.to_string())
            };
            let described = || format!("{name} is {stored}[{}]", Plain(&list(factors.iter().map(shown))));
            let floats = stored.is_float() && dtype.is_float() && !dtype.is_float8();
            if stored != dtype && !(floats && self.casts_floats) {
                return Err(described() + if floats { " (`cast_floats` converts it)" } else { "" });
            }
            let fits = |(_, rest): &(SharedElements, Strided)| {
                along.is_some() || rest.iter().all(|(factor, _)| factor.size() == 1)
            };
            let by_order =
                || self.window(&unnamed(tensor), share, &axes).filter(|found| may_go_by_order && fits(found));
            let (mut window, rest) =
                self.window(&factors, share, &axes).filter(fits).or_else(by_order).ok_or_else(described)?;
            window.leaf = start;
            if let Some((_, step)) = along {
                window.leaf += filled * step;
                filled += merge(&rest, step, &mut window);
            }
            links.push(TensorLink { tensor, dtype: stored, window });
        }
        match along {
            Some((axis, _)) if axis.size != filled => Err(format!("its tensors make {}", axis.name.sized(filled))),
            _ => Ok(links),
        }
    }

    /// Gives each of a leaf's `axes` its stored factors. Those that are left over come back too.
    fn window(
        &self,
        factors: &[SizedFactor],
        share: &Coverage,
        axes: &[(Axis, usize)],
    ) -> Option<(SharedElements, Strided)> {
        let (mut rest, mut window) = (strided(factors, SizedFactor::size), SharedElements::default());
        let named = |rest: &Strided, name: &str| {
            rest.iter().position(|(factor, _)| factor.whole_axis().is_some_and(|axis| axis.name() == name))
        };
        if let Coverage::Entry(name, index) = share {
            let (axis, step) = rest.remove(named(&rest, name)?);
            window.stored = (*index < axis.size()).then(|| index * step)?;
        }
        for &(axis, step) in axes {
            let mut aliases = self.layout.axes.iter().filter(|alias| alias.0 == axis.name());
            let group = match aliases.find(|alias| alias.1.iter().all(|name| named(&rest, name).is_some())) {
                Some((_, names)) => {
                    names.iter().map(|name| Some(rest.remove(named(&rest, name)?))).collect::<Option<_>>()?
                }
                // Dimensions with no name go by their order.
                None => {
                    let unnamed =
                        || rest.iter().position(|(factor, _)| factor.whole_axis().is_none() && factor.size() != 1);
                    let index = named(&rest, axis.name()).or_else(|| unnamed().filter(|_| axis.size != 1));
                    // Where the rest of a tensor is fused, its order would be a guess.
                    let may_split = !matches!(share, Coverage::Joined(_));
                    Vec::from_iter(index.map(|index| take_factor(&mut rest, index, may_split.then_some(axis.size))))
                }
            };
            if merge(&group, step, &mut window) != axis.size {
                return None;
            }
        }
        Some((window, rest))
    }
}

/// Takes a factor out of `rest`. Of an unnamed one that is a multiple of `size`, it takes only that much, as the slowest
/// part, and leaves the other part to the leaf's next axes.
fn take_factor(rest: &mut Strided, index: usize, size: Option<usize>) -> (SizedFactor, usize) {
    match (&mut rest[index], size) {
        ((SizedFactor::Unnamed(whole), step), Some(size)) if *whole > size && whole.is_multiple_of(size) => {
            *whole /= size;
            (SizedFactor::Unnamed(size), *whole * *step)
        }
        _ => rest.remove(index),
    }
}

/// Lays stored `factors` along one axis of the leaf, whose entries are `step` apart, and gives their product.
fn merge(factors: &[(SizedFactor, usize)], step: usize, window: &mut SharedElements) -> usize {
    factors.iter().rev().fold(1, |inner, (factor, stored)| {
        window.dimensions.push(OverlapDimension { size: factor.size(), stored: *stored, leaf: inner * step });
        inner * factor.size()
    })
}
