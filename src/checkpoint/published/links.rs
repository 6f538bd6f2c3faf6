//! Locating each leaf's elements in the stored tensors, using only the headers.

use std::collections::HashMap;

use super::layout::{Coverage, Layout, ParsedRules};
use super::stored_axes::StoredAxes;
use super::window::{Window, WindowDimension};
use crate::axis::Axis;
use crate::axis_map::SizedFactor;
use crate::axis_map::model::{Model, Naming, Tensor};
use crate::checkpoint::manifest::layer_axes;
use crate::checkpoint::matcher::{Layer, Mismatch, TensorMatcher};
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
    pub window: Window,
}

/// Links leaves to the tensors of a published model, and tracks which parts of each tensor are used.
pub(super) struct TensorLinker<'m> {
    pub matcher: TensorMatcher<'m>,
    /// The tensors that the axis map describes, by their stored names.
    named: HashMap<&'m str, &'m Tensor>,
    layout: &'m Layout,
    renames: ParsedRules<'m>,
    stored_axes: StoredAxes<'m>,
    casts_floats: bool,
    /// Whether a leaf whose axis names do not match a tensor's may match its dimensions by position instead.
    may_match_by_position: bool,
    /// The parts of each tensor that leaves use, by the tensor's stored name.
    usage: HashMap<&'m str, TensorUsage<'m>>,
}

/// The parts of one tensor that leaves use. Two parts are disjoint only if they are different slices along the same
/// axis.
#[derive(Default)]
struct TensorUsage<'m> {
    /// The number of elements in each used slice, by axis and then by index. The axis `None` means the whole tensor.
    parts: HashMap<Option<&'m str>, HashMap<usize, usize>>,
    overlaps: bool,
}

impl<'m> TensorUsage<'m> {
    fn add(&mut self, coverage: &'m Coverage, len: usize) {
        let (axis, index) = match coverage {
            Coverage::Entry(axis, index) => (Some(axis.as_str()), *index),
            Coverage::Whole | Coverage::Joined(_) => (None, 0),
        };
        let is_repeated = self.parts.entry(axis).or_default().insert(index, len).is_some();
        self.overlaps |= len > 0 && (is_repeated || self.parts.len() > 1);
    }

    /// The most elements that the slices along any one axis cover. Only such slices can add up to the whole tensor.
    fn elements(&self) -> usize {
        self.parts.values().map(|entries| entries.values().sum()).max().unwrap_or(0)
    }
}

/// The name of a tensor as its axis map writes it, prefixed by its component's qualifier.
pub(super) fn bare_name(tensor: &Tensor) -> String {
    format!("{}{}", tensor.rule.qualifier, tensor.rule.pattern.name(&tensor.layers))
}

/// Pairs each of the row-major `factors` with its stride.
fn with_strides<T: Clone>(factors: &[T], size: fn(&T) -> usize) -> Vec<(T, usize)> {
    (0..factors.len()).map(|index| (factors[index].clone(), factors[index + 1..].iter().map(size).product())).collect()
}

/// Stored factors, each with its stride.
type StridedFactors = Vec<(SizedFactor, usize)>;

/// A tensor's dimensions, as factors without axis names.
fn unnamed(stored: &StoredTensor) -> Vec<SizedFactor> {
    stored.entry.shape.iter().map(|&size| SizedFactor::Unnamed(size)).collect()
}

impl<'m> TensorLinker<'m> {
    pub fn new(model: &'m Model, layout: &'m Layout, casts_floats: bool) -> Result<Self> {
        let may_match_by_position = matches!(model.naming, Naming::Map { is_binding: false });
        let aliases = model.tensors.iter().map(|tensor| (bare_name(tensor), &tensor.stored)).collect();
        let named = model.tensors.iter().map(|tensor| (tensor.name(), tensor)).collect();
        let (matcher, renames) = (TensorMatcher::new(&model.weights, aliases), layout.parsed()?);
        let stored_axes = StoredAxes::new(layout, &model.weights)?;
        Ok(Self {
            matcher,
            named,
            layout,
            renames,
            stored_axes,
            casts_floats,
            may_match_by_position,
            usage: HashMap::new(),
        })
    }

    /// The factors of a tensor's dimensions, or `None` if it is quantized.
    fn factors(&self, stored: &StoredTensor) -> Option<Vec<SizedFactor>> {
        match self.named.get(stored.entry.name.as_str()) {
            Some(tensor) => (!tensor.is_quantized()).then(|| tensor.factors().cloned().collect()),
            None => Some(unnamed(stored)),
        }
    }

    /// Whether every element of a tensor belongs to some leaf.
    pub fn is_covered(&self, tensor: &StoredTensor) -> bool {
        self.usage.get(tensor.entry.name.as_str()).map_or(0, TensorUsage::elements)
            >= tensor.entry.shape.iter().product()
    }

    /// Whether some element of a tensor belongs to two leaves.
    pub fn is_shared(&self, tensor: &StoredTensor) -> bool {
        self.usage.get(tensor.entry.name.as_str()).is_some_and(|usage| usage.overlaps)
    }

    /// Links all layers of `leaf` to their tensors. If a tensor is missing or does not match, it records that in the
    /// matcher and returns `None`. If the leaf is `optional`, it is not a mismatch for all of its tensors to be
    /// missing.
    pub fn link(&mut self, path: &Path, leaf: &NamedArray, optional: bool) -> Result<Option<Vec<TensorLink<'m>>>> {
        let stacks: Vec<Axis> = path.stack_axes().collect();
        let inner = layer_axes(leaf, &stacks)?;
        let (layer_strides, stack_strides): (Vec<_>, Vec<_>) =
            with_strides(leaf.axes(), Axis::size).into_iter().partition(|(axis, _)| inner.contains(axis));
        let matched = self.matcher.find(path, &stacks, optional, |name| self.renames.apply(name).0)?;
        let (mut links, mut mismatch) = (Vec::new(), None);
        for Layer { name, indices, tensors } in matched.layers {
            let (_, coverage) = self.renames.apply(&name);
            let stride_of =
                |stack: &Axis| stack_strides.iter().find(|(axis, _)| axis == stack).map_or(0, |&(_, stride)| stride);
            let start = stacks.iter().zip(&indices).map(|(stack, layer)| layer * stride_of(stack)).sum();
            match self.link_layer(&tensors, coverage, &layer_strides, start, leaf.dtype()) {
                Ok(layer_links) => {
                    for link in layer_links {
                        self.usage.entry(&link.tensor.entry.name).or_default().add(coverage, link.window.len());
                        links.push(link);
                    }
                }
                Err(difference) => {
                    mismatch.get_or_insert(format!(
                        "{} is {}[{}], but {difference}",
                        quoted(&name),
                        leaf.dtype(),
                        list(&inner)
                    ));
                    // Mark the tensors as fully used, so that they are not also reported as unused.
                    for tensor in tensors {
                        let whole_tensor = HashMap::from([(0, tensor.entry.shape.iter().product())]);
                        self.usage.entry(&tensor.entry.name).or_default().parts.insert(None, whole_tensor);
                    }
                }
            }
        }
        let complete = matched.is_complete && mismatch.is_none();
        self.matcher.note(Mismatch::Mismatched, mismatch);
        Ok(complete.then_some(links))
    }

    /// Links one layer of a leaf, which has these `axes` with their strides and begins at element `start`. The error is
    /// a description of the mismatch.
    fn link_layer(
        &self,
        tensors: &[&'m StoredTensor],
        coverage: &Coverage,
        axes: &[(Axis, usize)],
        start: usize,
        dtype: DType,
    ) -> Result<Vec<TensorLink<'m>>, String> {
        let fused_axis = match coverage {
            Coverage::Joined(name) => {
                let missing = || format!("the layout fuses along {}, which the leaf does not have", quoted(name));
                Some(*axes.iter().find(|(axis, _)| axis.name() == name).ok_or_else(missing)?)
            }
            _ => None,
        };
        let axes: Vec<_> = axes.iter().copied().filter(|&axis| Some(axis) != fused_axis).collect();
        let (mut links, mut filled) = (Vec::new(), 0);
        for &tensor in tensors {
            let name = quoted(&tensor.entry.name);
            if is_emptied(&tensor.entry) && axes.iter().all(|(axis, _)| axis.size > 0) {
                return Err(format!("{name} is empty"));
            }
            // 8-bit floats mean nothing without their scales, so they are never cast.
            let stored = leaf_type(tensor.entry.dtype).filter(|stored| !stored.is_float8() || *stored == dtype);
            let (Some(stored), Some(factors)) = (stored, self.factors(tensor)) else {
                return Err(format!("{name} is quantized"));
            };
            let from_layout = self.stored_axes.factors(&tensor.entry, axes.iter().map(|&(axis, _)| axis))?;
            let may_match_by_position = self.may_match_by_position && from_layout.is_none();
            let factors = from_layout.unwrap_or(factors);
            let shown = |factor: &SizedFactor| {
                factor.whole_axis().map_or_else(|| factor.size().to_string(), |axis| axis.to_string())
            };
            let described = || format!("{name} is {stored}[{}]", Plain(&list(factors.iter().map(shown))));
            let is_castable = stored.is_float() && dtype.is_float() && !dtype.is_float8();
            if stored != dtype && !(is_castable && self.casts_floats) {
                return Err(described() + if is_castable { " (`cast_floats` converts it)" } else { "" });
            }
            let fits = |(_, leftover): &(Window, StridedFactors)| {
                fused_axis.is_some() || leftover.iter().all(|(factor, _)| factor.size() == 1)
            };
            let by_position = || {
                self.window(&unnamed(tensor), coverage, &axes)
                    .filter(|candidate| may_match_by_position && fits(candidate))
            };
            let (mut window, leftover) =
                self.window(&factors, coverage, &axes).filter(fits).or_else(by_position).ok_or_else(described)?;
            window.leaf = start;
            if let Some((_, stride)) = fused_axis {
                window.leaf += filled * stride;
                filled += merge(&leftover, stride, &mut window);
            }
            links.push(TensorLink { tensor, dtype: stored, window });
        }
        match fused_axis {
            Some((axis, _)) if axis.size != filled => Err(format!("its tensors add up to {}", axis.name.sized(filled))),
            _ => Ok(links),
        }
    }

    /// Assigns stored factors to each of a leaf's `axes`, and returns the window with the factors that are left over.
    /// It returns `None` if an axis cannot be matched.
    fn window(
        &self,
        factors: &[SizedFactor],
        coverage: &Coverage,
        axes: &[(Axis, usize)],
    ) -> Option<(Window, StridedFactors)> {
        let (mut unassigned, mut window) = (with_strides(factors, SizedFactor::size), Window::default());
        let position_of = |unassigned: &StridedFactors, name: &str| {
            unassigned.iter().position(|(factor, _)| factor.whole_axis().is_some_and(|axis| axis.name() == name))
        };
        if let Coverage::Entry(name, index) = coverage {
            let (axis, stride) = unassigned.remove(position_of(&unassigned, name)?);
            window.stored = (*index < axis.size()).then(|| index * stride)?;
        }
        for &(axis, stride) in axes {
            let mut aliases = self.layout.axes.iter().filter(|(name, _)| name == axis.name());
            let are_available = |names: &[String]| names.iter().all(|name| position_of(&unassigned, name).is_some());
            let group = match aliases.find(|(_, names)| are_available(names)) {
                Some((_, names)) => names
                    .iter()
                    .map(|name| Some(unassigned.remove(position_of(&unassigned, name)?)))
                    .collect::<Option<_>>()?,
                // Dimensions without a name are matched by position.
                None => {
                    let unnamed = || {
                        unassigned.iter().position(|(factor, _)| factor.whole_axis().is_none() && factor.size() != 1)
                    };
                    let index = position_of(&unassigned, axis.name()).or_else(|| unnamed().filter(|_| axis.size != 1));
                    // When the leftover factors are fused into one axis, splitting a dimension would mean guessing its
                    // order.
                    let may_split = !matches!(coverage, Coverage::Joined(_));
                    Vec::from_iter(
                        index.map(|index| take_factor(&mut unassigned, index, may_split.then_some(axis.size))),
                    )
                }
            };
            if merge(&group, stride, &mut window) != axis.size {
                return None;
            }
        }
        Some((window, unassigned))
    }
}

/// Removes the factor at `index` from `unassigned`. If it is unnamed and a multiple of `size`, only its slowest part of
/// that size is removed, and the remainder is left for the leaf's next axes.
fn take_factor(unassigned: &mut StridedFactors, index: usize, size: Option<usize>) -> (SizedFactor, usize) {
    match (&mut unassigned[index], size) {
        ((SizedFactor::Unnamed(dimension), stride), Some(size))
            if *dimension > size && dimension.is_multiple_of(size) =>
        {
            *dimension /= size;
            (SizedFactor::Unnamed(size), *dimension * *stride)
        }
        _ => unassigned.remove(index),
    }
}

/// Maps stored `factors` onto one axis of the leaf, which has this `stride`, and returns the product of their sizes.
fn merge(factors: &[(SizedFactor, usize)], stride: usize, window: &mut Window) -> usize {
    factors.iter().rev().fold(1, |inner, (factor, stored)| {
        window.dimensions.push(WindowDimension { size: factor.size(), stored: *stored, leaf: inner * stride });
        inner * factor.size()
    })
}
