//! Splits the resize of one tensor into steps, one for each occurrence of a changing axis in its dimensions.

use super::plan::{AxisPlan, Plans};
use super::step::SliceMargins;
use crate::axis::Axis;
use crate::axis_map::SizedFactor;

/// One factor of a dimension that changes, and the tensor's layout around it at the time of its step.
pub(super) struct FactorChange {
    pub axis: &'static str,
    pub plan: AxisPlan,
    /// For each sum that encloses the factor, outermost first, the index of the term that contains it.
    pub terms: Vec<usize>,
    /// For each of those sums, the elements of the other terms, which are copied unchanged.
    pub margins: Vec<SliceMargins>,
    /// Inside the innermost margins, the elements are laid out as `[outer, entries, inner]`.
    pub outer: usize,
    pub inner: usize,
}

/// The factor's axis and its plan, or `None` if the factor does not change.
fn plan_of(factor: &SizedFactor, plans: &Plans) -> Option<(Axis, AxisPlan)> {
    match factor {
        SizedFactor::Axis(axis) => Some((*axis, plans.get(axis.name())?.clone())),
        // When whole groups are added or dropped, the group size stays, and the axis of the groups changes instead.
        SizedFactor::InGroup { axis, .. } => plans
            .get(axis.name())
            .filter(|plan| plan.changes_within_groups)
            .map(|plan| (*axis, AxisPlan { parts: 1, ..plan.clone() })),
        SizedFactor::Unnamed(_) | SizedFactor::Sum(_) => None,
    }
}

/// The size of a product after the resize.
pub(super) fn new_size(factors: &[SizedFactor], plans: &Plans) -> usize {
    let size = |factor: &SizedFactor| match (factor, plan_of(factor, plans)) {
        (SizedFactor::Sum(terms), _) => terms.iter().map(|term| new_size(term, plans)).fold(0, usize::saturating_add),
        (_, Some((_, plan))) => plan.sizes().1,
        (_, None) => factor.size(),
    };
    factors.iter().map(size).fold(1, usize::saturating_mul)
}

/// One step into a sum: the sum's index in its product, and the index of one of its terms.
#[derive(Clone, Copy)]
struct SumTerm {
    place: usize,
    term: usize,
}

/// Locates a factor in a tensor's dimensions.
struct FactorPath {
    /// The sums that enclose the factor, outermost first.
    sums: Vec<SumTerm>,
    /// The factor's index in the innermost product.
    place: usize,
}

/// Appends to `found` each of `factors` that changes, at any depth. `sums` is the path to `factors`.
fn find_changing(
    factors: &[SizedFactor],
    plans: &Plans,
    sums: &[SumTerm],
    found: &mut Vec<(FactorPath, Axis, AxisPlan)>,
) {
    for (place, factor) in factors.iter().enumerate() {
        if let SizedFactor::Sum(terms) = factor {
            for (term, inner) in terms.iter().enumerate() {
                find_changing(inner, plans, &[sums, &[SumTerm { place, term }]].concat(), found);
            }
        }
        if let Some((axis, plan)) = plan_of(factor, plans) {
            found.push((FactorPath { sums: sums.to_vec(), place }, axis, plan));
        }
    }
}

/// The changes to a tensor with these factors, in the order in which to apply them.
pub(super) fn changes(mut factors: Vec<SizedFactor>, plans: &Plans) -> Vec<FactorChange> {
    let mut changing = Vec::new();
    find_changing(&factors, plans, &[], &mut changing);
    // Shrink first, so that no intermediate tensor is larger than both the input and the output.
    changing.sort_by_key(|(.., plan)| plan.new_len() > plan.old);
    let change = |(path, axis, plan): (FactorPath, Axis, AxisPlan)| {
        let (mut product, mut margins, mut inner) = (&mut factors, Vec::new(), 1);
        for &SumTerm { place, term } in &path.sums {
            let count = SizedFactor::product(&product[..place]);
            inner *= SizedFactor::product(&product[place + 1..]);
            let SizedFactor::Sum(terms) = &mut product[place] else {
                unreachable!("the path was found in these factors")
            };
            margins.push(SliceMargins {
                count,
                before: SizedFactor::total(&terms[..term]) * inner,
                after: SizedFactor::total(&terms[term + 1..]) * inner,
            });
            product = &mut terms[term];
        }
        let outer = SizedFactor::product(&product[..path.place]) * plan.parts;
        inner *= SizedFactor::product(&product[path.place + 1..]);
        product[path.place] = SizedFactor::Unnamed(plan.sizes().1);
        FactorChange {
            axis: axis.name(),
            plan,
            terms: path.sums.iter().map(|sum| sum.term).collect(),
            margins,
            outer,
            inner,
        }
    };
    changing.into_iter().map(change).collect()
}
