//! The steps that resize the dimensions of one tensor, one occurrence of an axis at a time.

use super::plan::{AxisPlan, Plans};
use super::step::SliceMargins;
use crate::axis::Axis;
use crate::axis_map::SizedFactor;

/// A factor that changes, and where its entries lie when its turn comes.
pub(super) struct FactorChange {
    pub axis: &'static str,
    pub plan: AxisPlan,
    /// The term that it is in, for each sum around it.
    pub terms: Vec<usize>,
    pub frames: Vec<SliceMargins>,
    /// Inside the last frame, the elements are `[outer, entries, inner]`.
    pub outer: usize,
    pub inner: usize,
}

/// The axis of a factor that changes, and how.
fn plan_of(factor: &SizedFactor, plans: &Plans) -> Option<(Axis, AxisPlan)> {
    match factor {
        SizedFactor::Axis(axis) => Some((*axis, plans.get(axis.name())?.clone())),
        // Where whole groups come and go, the axis of the groups has that plan.
        SizedFactor::InGroup { axis, .. } => plans
            .get(axis.name())
            .filter(|plan| plan.changes_groups_alike)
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

/// The way to a factor: for each sum around it, the sum's place and the term's, and then its own place.
struct Way {
    sums: Vec<(usize, usize)>,
    place: usize,
}

fn changing(factors: &[SizedFactor], plans: &Plans, sums: &[(usize, usize)], found: &mut Vec<(Way, Axis, AxisPlan)>) {
    for (place, factor) in factors.iter().enumerate() {
        if let SizedFactor::Sum(terms) = factor {
            terms
                .iter()
                .enumerate()
                .for_each(|(term, inner)| changing(inner, plans, &[sums, &[(place, term)]].concat(), found));
        }
        found.extend(plan_of(factor, plans).map(|(axis, plan)| (Way { sums: sums.to_vec(), place }, axis, plan)));
    }
}

/// The changes to a tensor with these factors, in the order in which to make them.
pub(super) fn changes(mut factors: Vec<SizedFactor>, plans: &Plans) -> Vec<FactorChange> {
    let mut found = Vec::new();
    changing(&factors, plans, &[], &mut found);
    // What shrinks goes first, so that nothing in between is larger than both ends.
    found.sort_by_key(|(.., plan)| plan.new_len() > plan.old);
    let change = |(way, axis, plan): (Way, Axis, AxisPlan)| {
        let (mut product, mut frames, mut inner) = (&mut factors, Vec::new(), 1);
        for &(place, term) in &way.sums {
            let count = SizedFactor::product(&product[..place]);
            inner *= SizedFactor::product(&product[place + 1..]);
            let SizedFactor::Sum(terms) = &mut product[place] else {
                unreachable!("the way was found in these factors")
            };
            frames.push(SliceMargins {
                count,
                before: SizedFactor::total(&terms[..term]) * inner,
                after: SizedFactor::total(&terms[term + 1..]) * inner,
            });
            product = &mut terms[term];
        }
        let outer = SizedFactor::product(&product[..way.place]) * plan.parts;
        inner *= SizedFactor::product(&product[way.place + 1..]);
        product[way.place] = SizedFactor::Unnamed(plan.sizes().1);
        FactorChange {
            axis: axis.name(),
            plan,
            terms: way.sums.iter().map(|&(_, term)| term).collect(),
            frames,
            outer,
            inner,
        }
    };
    found.into_iter().map(change).collect()
}
