//! Finds mistakes in an axis map. Without these checks, a misspelt name could silently keep a tensor from being
//! resized.

use super::dimension::Factor;
use super::rules::Rules;
use super::tensor_rule::TensorRule;
use crate::error::{Result, bail, ensure};
use crate::store::text::quoted;

/// Checks that every name in the map is declared, and that each rule is consistent.
pub(super) fn check(rules: &Rules) -> Result<()> {
    for (name, axis) in &rules.axes {
        for other in [&axis.same_as, &axis.follows, &axis.groups].into_iter().flatten() {
            check_declared(rules, other, name)?;
            let is_independent =
                rules.axis(other).is_some_and(|other| other.same_as.is_none() && other.follows.is_none());
            // `same_as` may refer to an axis that has `follows`, because followers are planned before aliases.
            let is_alias =
                axis.same_as.as_ref() == Some(other) && rules.axis(other).is_some_and(|other| other.same_as.is_none());
            ensure!(
                (is_independent || is_alias) && other != name,
                Checkpoint,
                "the axis {} depends on {}, which itself depends on another axis; refer directly to an axis that has \
                 no `same_as` or `follows`",
                quoted(name),
                quoted(other)
            );
        }
        if let Some(tensor) = axis.scaled.keys().chain(&axis.unnormed).find(|tensor| rules.rule(tensor).is_none()) {
            bail!(Checkpoint, "the axis {} refers to {}, which is not in [tensors]", quoted(name), quoted(tensor));
        }
        if let Some(norm) = axis.head_norm.iter().find(|&norm| rules.norms.iter().all(|known| known.name != *norm)) {
            bail!(Checkpoint, "the axis {} refers to {}, which is not in [norms]", quoted(name), quoted(norm));
        }
        axis.multiple_of.iter().try_for_each(|other| check_declared(rules, other, name))?;
    }
    for setting in &rules.settings {
        setting.axes().iter().try_for_each(|axis| check_declared(rules, axis, &setting.key))?;
    }
    for invariant in &rules.invariants {
        invariant.per.iter().try_for_each(|axis| check_declared(rules, axis, &invariant.value.to_string()))?;
    }
    rules.tensors().flat_map(|rule| rule.with_cases()).try_for_each(|rule| check_tensor(rules, rule))
}

fn check_declared(rules: &Rules, axis: &str, user: &str) -> Result<()> {
    ensure!(
        rules.axis(axis).is_some(),
        Checkpoint,
        "{} uses the axis {}, which is not in [axes]; declare it there, or check its spelling",
        quoted(user),
        quoted(axis)
    );
    Ok(())
}

/// Finds an axis that occurs in two factors of one product. The same axis may occur in several terms of a sum.
fn repeated<'a>(factors: &[&'a Factor]) -> Option<&'a str> {
    factors.iter().enumerate().find_map(|(position, &factor)| {
        let mut axes = Factor::leaves(std::slice::from_ref(factor)).into_iter().filter_map(Factor::axis);
        axes.find(|axis| factors[..position].iter().any(|earlier| earlier.has_axis(axis))).or_else(|| match factor {
            Factor::Sum(terms) => terms.iter().find_map(|term| repeated(&term.iter().collect::<Vec<_>>())),
            _ => None,
        })
    })
}

/// Whether two lists of dimensions are the same. A dimension that is just `_` matches any number.
fn have_same_axes(a: &[Vec<Factor>], b: &[Vec<Factor>]) -> bool {
    let is_same = |(a, b): (&Vec<Factor>, &Vec<Factor>)| {
        a == b
            || matches!((&a[..], &b[..]), ([Factor::Any], [Factor::Number(_)]) | ([Factor::Number(_)], [Factor::Any]))
    };
    a.len() == b.len() && a.iter().zip(b).all(is_same)
}

fn check_tensor(rules: &Rules, rule: &TensorRule) -> Result<()> {
    let (Some(dims), name) = (&rule.dims, quoted(&rule.name)) else { return Ok(()) };
    let stacks: Vec<Factor> = rule.pattern.stack_axes().map(|axis| Factor::Axis(axis.into())).collect();
    for factors in dims.iter().chain([&stacks]) {
        let leaves = Factor::leaves(factors);
        let wildcards = leaves.iter().filter(|leaf| ***leaf == Factor::Any).count();
        ensure!(
            wildcards <= 1,
            Checkpoint,
            "{name} has a dimension with more than one `_`, so their sizes cannot be inferred"
        );
        for leaf in leaves {
            leaf.axis().map_or(Ok(()), |axis| check_declared(rules, axis, &rule.name))?;
            if let Factor::InGroup { axis, groups } = leaf {
                let (axis_name, divisor) = (quoted(axis), quoted(groups));
                let is_grouped = rules.axis(axis).is_some_and(|axis| axis.groups.as_ref() == Some(groups));
                ensure!(
                    is_grouped,
                    Checkpoint,
                    "{name} divides {axis_name} by {divisor}, but that is not the axis that {axis_name} declares as \
                     its `groups`"
                );
            }
        }
    }
    if let Some(axis) = repeated(&stacks.iter().chain(dims.iter().flatten()).collect::<Vec<_>>()) {
        bail!(
            Checkpoint,
            "{name} has the axis {} twice; declare a second axis with `same_as`, and use that for one of them",
            quoted(axis)
        );
    }
    if let Some(axis) = rule.fills.keys().find(|axis| !rule.has(axis)) {
        bail!(Checkpoint, "{name} has a fill for {}, but does not have that axis", quoted(axis));
    }
    if let Some(axis) = rule.writes.as_ref().filter(|axis| !rule.has(axis)) {
        bail!(Checkpoint, "{name} writes {}, but does not have that axis", quoted(axis));
    }
    if let Some(tied) = rule.tied_rule() {
        let is_valid_target = rules.rule(tied).is_some_and(|other| {
            other.tied.is_none() && other.dims.as_ref().is_some_and(|others| have_same_axes(dims, others))
        });
        ensure!(
            is_valid_target,
            Checkpoint,
            "{name} is tied to {}, which must be listed in [tensors] with the same axes, and must not be tied itself",
            quoted(tied)
        );
    }
    Ok(())
}
