//! The dimensions of a tensor: as an axis map declares them ([`Factor`]), and with a checkpoint's sizes
//! ([`SizedFactor`]).
//!
//! A dimension is a product of factors, in row-major order. A factor can be a sum, whose terms are concatenated.

use super::formula::syntax::{Expression, Operator};
use crate::axis::Axis;
use crate::error::{Result, ensure, err};
use crate::store::text::{Plain, quoted};

/// A factor of a dimension in a map.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Factor {
    Axis(String),
    /// `head / kv_head`: the entries of `axis` that share one entry of `groups`, such as the query heads of one KV
    /// head.
    InGroup {
        axis: String,
        groups: String,
    },
    Number(usize),
    /// `_`: a size that is inferred from the stored shape.
    Any,
    Sum(Vec<Vec<Self>>),
}

impl Factor {
    /// Parses a dimension such as `2 * mlp` into its factors.
    pub(super) fn parse(text: &str) -> Result<Vec<Self>> {
        ensure!(
            !text.contains('?'),
            Checkpoint,
            "a dimension is still the draft's placeholder `?`; replace it with the name of an axis"
        );
        Expression::parse(text).ok().as_ref().and_then(Self::product).ok_or_else(|| {
            err!(
                Checkpoint,
                "{} is not a valid dimension; expected something like `embed`, `head * head_dim` or `2 + position`",
                quoted(text)
            )
        })
    }

    /// Converts an expression to a product of factors, or returns `None` if it uses other operators.
    fn product(expression: &Expression) -> Option<Vec<Self>> {
        Some(vec![match expression {
            Expression::Literal(number) => Self::Number(number.as_u64()?.try_into().ok()?),
            Expression::Name(name) if name == "_" => Self::Any,
            Expression::Name(name) => Self::Axis(name.clone()),
            Expression::Binary(Operator::Multiply, left, right) => {
                return Some([Self::product(left)?, Self::product(right)?].concat());
            }
            Expression::Binary(Operator::Add, left, right) => {
                let terms = |side| {
                    Self::product(side).map(|factors| match &factors[..] {
                        [Self::Sum(terms)] => terms.clone(),
                        _ => vec![factors],
                    })
                };
                Self::Sum([terms(left)?, terms(right)?].concat())
            }
            Expression::Binary(Operator::Divide, left, right) => {
                // `a * head / kv_head` parses as `(a * head) / kv_head`, but only the last factor is divided.
                let mut factors = Self::product(left)?;
                let (Self::Axis(axis), Expression::Name(groups)) = (factors.pop()?, &**right) else { return None };
                factors.push(Self::InGroup { axis, groups: groups.clone() });
                return Some(factors);
            }
            _ => return None,
        }])
    }

    /// The factors that are not sums, including those nested inside sums.
    pub fn leaves(factors: &[Self]) -> Vec<&Self> {
        let mut leaves = Vec::new();
        for factor in factors {
            match factor {
                Self::Sum(terms) => leaves.extend(terms.iter().flat_map(|term| Self::leaves(term))),
                leaf => leaves.push(leaf),
            }
        }
        leaves
    }

    pub fn axis(&self) -> Option<&str> {
        if let Self::Axis(axis) | Self::InGroup { axis, .. } = self { Some(axis) } else { None }
    }

    pub fn has_axis(&self, name: &str) -> bool {
        match self {
            Self::Sum(terms) => terms.iter().flatten().any(|factor| factor.has_axis(name)),
            leaf => leaf.axis() == Some(name),
        }
    }

    pub(super) fn rename(&mut self, rename: &impl Fn(&mut String)) {
        match self {
            Self::Axis(axis) => rename(axis),
            Self::InGroup { axis, groups } => [axis, groups].into_iter().for_each(rename),
            Self::Sum(terms) => terms.iter_mut().flatten().for_each(|factor| factor.rename(rename)),
            Self::Number(_) | Self::Any => {}
        }
    }

    /// Attaches sizes to `factors`. `extent` gives the size of each leaf.
    pub(super) fn measure(
        factors: &[Self],
        extent: &impl Fn(&Self) -> Option<SizedFactor>,
    ) -> Option<Vec<SizedFactor>> {
        let one = |factor: &Self| match factor {
            Self::Sum(terms) => {
                terms.iter().map(|term| Self::measure(term, extent)).collect::<Option<_>>().map(SizedFactor::Sum)
            }
            leaf => extent(leaf),
        };
        factors.iter().map(one).collect()
    }
}

/// A factor of a stored dimension, with its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SizedFactor {
    Axis(Axis),
    /// The entries of `axis` that are in one of its equal groups. There are `size` of them.
    InGroup {
        axis: Axis,
        size: usize,
    },
    Unnamed(usize),
    Sum(Vec<Vec<Self>>),
}

impl SizedFactor {
    pub fn size(&self) -> usize {
        match self {
            Self::Axis(axis) => axis.size,
            Self::InGroup { size, .. } | Self::Unnamed(size) => *size,
            Self::Sum(terms) => Self::total(terms),
        }
    }

    /// The size of a product of factors.
    pub fn product(factors: &[Self]) -> usize {
        factors.iter().map(Self::size).fold(1, usize::saturating_mul)
    }

    /// The size of a sum of terms.
    pub fn total(terms: &[Vec<Self>]) -> usize {
        terms.iter().map(|term| Self::product(term)).fold(0, usize::saturating_add)
    }

    /// The axis, if this factor is one entire axis.
    pub fn whole_axis(&self) -> Option<Axis> {
        if let Self::Axis(axis) = self { Some(*axis) } else { None }
    }

    /// Whether this factor is, or contains, one group of the axis `name`.
    pub fn is_in_group(&self, name: &str) -> bool {
        match self {
            Self::InGroup { axis, .. } => axis.name() == name,
            Self::Sum(terms) => terms.iter().flatten().any(|factor| factor.is_in_group(name)),
            Self::Axis(_) | Self::Unnamed(_) => false,
        }
    }

    /// The offset and the stride, in elements, of the first occurrence of the axis `name` in a product.
    pub fn locate(factors: &[Self], name: &str) -> Option<(usize, usize)> {
        factors.iter().enumerate().find_map(|(place, factor)| {
            let (start, stride) = match factor {
                Self::Axis(axis) if axis.name() == name => (0, 1),
                Self::Sum(terms) => (0..terms.len()).find_map(|term| {
                    Self::locate(&terms[term], name)
                        .map(|(start, stride)| (Self::total(&terms[..term]) + start, stride))
                })?,
                _ => return None,
            };
            let inner = Self::product(&factors[place + 1..]);
            Some((start * inner, stride * inner))
        })
    }

    /// The axes in this factor, each with its full size even if the factor is only one group of it.
    pub fn axes(&self) -> Vec<Axis> {
        match self {
            Self::Axis(axis) | Self::InGroup { axis, .. } => vec![*axis],
            Self::Unnamed(_) => Vec::new(),
            Self::Sum(terms) => terms.iter().flatten().flat_map(Self::axes).collect(),
        }
    }

    /// Formats a product, with `times` between its factors. `axis` formats each axis.
    pub fn spell(factors: &[Self], times: &str, axis: &impl Fn(Axis) -> String) -> String {
        let one = |factor: &Self| match factor {
            Self::Axis(whole) => axis(*whole),
            Self::InGroup { axis: whole, .. } => format!("{}/group", Plain(whole.name())),
            Self::Unnamed(size) => size.to_string(),
            Self::Sum(terms) => {
                let sum = terms.iter().map(|term| Self::spell(term, times, axis)).collect::<Vec<_>>().join(" + ");
                if factors.len() == 1 { sum } else { format!("({sum})") }
            }
        };
        factors.iter().map(one).collect::<Vec<_>>().join(times)
    }
}
