//! What a fused kernel needs to know of an attention.

use crate::axis::Name;

/// One pass of `softmax(query · key * scale) · value`.
///
/// The key and the value have the same axes. The query has those too, with others in place of `keys`.
/// A query that sees no key gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attend {
    pub queries: Name,
    pub keys: Name,
    pub features: Name,
    /// The bits of an f64.
    pub scale: u64,
    /// Whether query i sees no key past i.
    pub is_causal: bool,
    /// If it is causal: how many keys up to i it sees.
    pub window: Option<usize>,
    /// Which of `first`, `end` and `mask` are among the operands.
    pub limits: [bool; 3],
    /// The forward pass gives `[out, log_sums]`, and the backward one the cotangents of `[query, key, value]`.
    pub is_backward: bool,
}

pub(crate) struct AttentionOperands<'a, T> {
    pub query: &'a T,
    pub key: &'a T,
    pub value: &'a T,
    /// In the backward pass: `[out, log_sums, cotangent of out]`.
    pub saved: &'a [T],
    /// A query sees only the keys from `first` up to `end`. Both are i32, with some of the query's axes.
    pub first: Option<&'a T>,
    pub end: Option<&'a T>,
    /// And only those where this is true.
    pub mask: Option<&'a T>,
}

impl Attend {
    /// The number of operands before the limits. They are the floats.
    pub fn floats(&self) -> usize {
        if self.is_backward { 6 } else { 3 }
    }

    pub fn operands<'a, T>(&self, args: &'a [T]) -> AttentionOperands<'a, T> {
        let mut limits = args[self.floats()..].iter();
        let [first, end, mask] = self.limits.map(|is_given| is_given.then(|| limits.next()).flatten());
        AttentionOperands {
            query: &args[0],
            key: &args[1],
            value: &args[2],
            saved: &args[3..self.floats()],
            first,
            end,
            mask,
        }
    }
}
