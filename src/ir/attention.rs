//! The settings and operands of an attention, in the form that fused kernels need.

use crate::axis::Name;

/// The forward or backward pass of `softmax(query · key * scale) · value`.
///
/// The key and the value have the same axes. The query has the same axes except `keys`, and has further ones, including
/// `queries`. A query that can attend to no key gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attend {
    pub queries: Name,
    pub keys: Name,
    pub features: Name,
    /// The bits of the scale as an f64. Floats themselves cannot be hashed.
    pub scale: u64,
    /// Whether query i attends only to keys at positions up to i.
    pub is_causal: bool,
    /// For causal attention, the sliding window: query i attends to this many keys, ending at position i.
    pub window: Option<usize>,
    /// Whether each of the optional operands `first`, `end` and `mask` is present.
    pub limits: [bool; 3],
    /// The forward pass returns `[out, log_sums]`. The backward pass returns the cotangents of `[query, key, value]`.
    pub is_backward: bool,
}

/// The operands of an attention equation, by name.
pub(crate) struct AttentionOperands<'a, T> {
    pub query: &'a T,
    pub key: &'a T,
    pub value: &'a T,
    /// In the backward pass, `[out, log_sums, cotangent of out]`. Empty in the forward pass.
    pub saved: &'a [T],
    /// A query attends only to the keys in `first..end`. Both bounds are i32, and have a subset of the query's axes.
    pub first: Option<&'a T>,
    pub end: Option<&'a T>,
    /// A query also attends only to the keys where this mask is true.
    pub mask: Option<&'a T>,
}

impl Attend {
    /// The number of float operands. They come before the optional `first`, `end` and `mask`.
    pub fn floats(&self) -> usize {
        if self.is_backward { 6 } else { 3 }
    }

    /// Names the entries of a flat operand list.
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
