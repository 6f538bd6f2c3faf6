//! The axes that a layout gives to stored tensors, in place of an axis map's.

use super::layout::Layout;
use crate::axis::Axis;
use crate::axis_map::SizedFactor;
use crate::axis_map::pattern::Pattern;
use crate::error::{Result, ensure, list};
use crate::store::header::TensorHeader;
use crate::store::text::{quoted, shown};
use crate::store::weights::Weights;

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
            let is_first = rules.iter().all(|other| other.ending != rule.ending);
            ensure!(is_first, InvalidArgument, "the layout gives the axes of {ending} twice");
            let are_distinct = (0..names.len()).all(|index| !names[..index].contains(&names[index]));
            ensure!(are_distinct, InvalidArgument, "the layout names one axis of {ending} twice");
            // After a misspelling, a square tensor would be taken by order, and perhaps transposed.
            ensure!(
                weights.tensors().any(|tensor| rule.fits(&tensor.entry.name)),
                Checkpoint,
                "the layout gives the axes of {ending}, but no tensor of {} has a name that ends with that",
                shown(&weights.path)
            );
            rules.push(rule);
        }
        rules.sort_by_key(|rule| (std::cmp::Reverse(rule.segments), rule.ending.stack_axes().count()));
        Ok(Self(rules))
    }

    /// The factors of a tensor that has a rule, with the sizes of a leaf's `axes`; or why it cannot have them.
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
        let lacking: Vec<_> = names.iter().filter(|name| size(name).is_none()).map(quoted).collect();
        if lacking.len() > 1 {
            return Err(format!(
                "the layout gives {name} the axes {}, and only one can take its size from the tensor",
                list(lacking)
            ));
        }
        let (len, known) = (shape.iter().product::<usize>(), names.iter().filter_map(size).product::<usize>());
        let left_over = len.checked_div(known).unwrap_or(0);
        let given: Vec<Axis> = names.iter().map(|name| Axis::new(name, size(name).unwrap_or(left_over))).collect();
        // Each stored dimension must end where an axis does.
        let product = |count: usize| given[..count].iter().map(Axis::size).product::<usize>();
        let is_boundary =
            |count: usize| (0..=given.len()).any(|own| product(own) == shape[..count].iter().product::<usize>());
        if product(given.len()) != len || !(0..shape.len()).all(is_boundary) {
            return Err(format!("{name} has the shape {shape:?}, which does not split into [{}]", list(&given)));
        }
        Ok(Some(given.into_iter().map(SizedFactor::Axis).collect()))
    }
}
