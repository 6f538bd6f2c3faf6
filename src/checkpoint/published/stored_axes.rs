//! The axis names that a layout gives to stored tensors, which override those of an axis map.

use super::layout::Layout;
use crate::axis::Axis;
use crate::axis_map::SizedFactor;
use crate::axis_map::pattern::Pattern;
use crate::error::{Result, ensure, list};
use crate::store::header::TensorHeader;
use crate::store::text::{quoted, shown};
use crate::store::weights::Weights;

/// One rule of [`Layout::stored_axes`]. `segments` is the number of segments in `ending`.
struct StoredAxesPattern<'a> {
    ending: Pattern,
    segments: usize,
    names: &'a [String],
}

impl StoredAxesPattern<'_> {
    fn fits(&self, tensor: &str) -> bool {
        let start = tensor.rmatch_indices('.').nth(self.segments - 1).map_or(0, |(dot, _)| dot + 1);
        self.ending.matches(&tensor[start..]).is_some()
    }
}

/// The rules, in the order in which they are tried.
pub(super) struct StoredAxes<'a>(Vec<StoredAxesPattern<'a>>);

impl<'a> StoredAxes<'a> {
    pub fn new(layout: &'a Layout, weights: &Weights) -> Result<Self> {
        let mut rules = Vec::<StoredAxesPattern>::new();
        for (ending, names) in &layout.stored_axes {
            let rule =
                StoredAxesPattern { ending: Pattern::parse(ending)?, segments: ending.split('.').count(), names };
            let ending = quoted(ending);
            let is_first = rules.iter().all(|earlier| earlier.ending != rule.ending);
            ensure!(
                is_first,
                InvalidArgument,
                "the layout gives the axes of {ending} twice; remove one of the two `stored_axes` rules"
            );
            let are_distinct = (0..names.len()).all(|index| !names[..index].contains(&names[index]));
            ensure!(
                are_distinct,
                InvalidArgument,
                "the layout names one axis of {ending} twice; the axes of a tensor need distinct names"
            );
            // If a misspelled rule were ignored, a square tensor would be matched by position, and might be transposed.
            ensure!(
                weights.tensors().any(|tensor| rule.fits(&tensor.entry.name)),
                Checkpoint,
                "the layout gives the axes of {ending}, but no tensor of {} has a name that ends with that; check the \
                 spelling",
                shown(&weights.path)
            );
            rules.push(rule);
        }
        rules.sort_by_key(|rule| (std::cmp::Reverse(rule.segments), rule.ending.stack_axes().count()));
        Ok(Self(rules))
    }

    /// The factors that a rule gives to `tensor`, with sizes from the leaf's `axes`. It returns `None` if no rule
    /// matches, and an error text if the axes do not fit the tensor.
    pub fn factors(
        &self,
        tensor: &TensorHeader,
        axes: impl Iterator<Item = Axis> + Clone,
    ) -> Result<Option<Vec<SizedFactor>>, String> {
        let Some(StoredAxesPattern { names, .. }) = self.0.iter().find(|rule| rule.fits(&tensor.name)) else {
            return Ok(None);
        };
        let size = |name: &String| axes.clone().find(|axis| axis.name() == name).map(|axis| axis.size);
        let (name, shape) = (quoted(&tensor.name), &tensor.shape);
        let unsized_axes: Vec<_> = names.iter().filter(|name| size(name).is_none()).map(quoted).collect();
        if unsized_axes.len() > 1 {
            return Err(format!(
                "the layout gives {name} the axes {}, which the leaf lacks, and only one can take its size from the \
                 tensor",
                list(unsized_axes)
            ));
        }
        let (len, known_product) = (shape.iter().product::<usize>(), names.iter().filter_map(size).product::<usize>());
        let inferred_size = len.checked_div(known_product).unwrap_or(0);
        let stored_axes: Vec<Axis> =
            names.iter().map(|name| Axis::new(name, size(name).unwrap_or(inferred_size))).collect();
        // Every boundary between stored dimensions must also be a boundary between axes.
        let product = |count: usize| stored_axes[..count].iter().map(Axis::size).product::<usize>();
        let is_boundary = |count: usize| {
            (0..=stored_axes.len()).any(|axis_count| product(axis_count) == shape[..count].iter().product::<usize>())
        };
        if product(stored_axes.len()) != len || !(0..shape.len()).all(is_boundary) {
            return Err(format!("{name} has the shape {shape:?}, which does not split into [{}]", list(&stored_axes)));
        }
        Ok(Some(stored_axes.into_iter().map(SizedFactor::Axis).collect()))
    }
}
