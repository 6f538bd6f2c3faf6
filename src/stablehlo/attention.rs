//! Helpers that the CPU and CUDA lowerings of fused attention share.

use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::ir::{Attend, AttentionOperands};

pub(super) type Operands<'a> = AttentionOperands<'a, &'a Value>;

/// The axes of an attention, sorted by their role.
pub(super) struct AttentionAxes {
    /// The axes that the query and the key both have, such as the batch and the KV heads.
    pub shared: AxisList,
    /// The query's remaining axes, apart from its positions. Queries along these share keys, as in grouped-query
    /// attention.
    pub group: AxisList,
    pub queries: Axis,
    pub keys: Axis,
    pub features: Axis,
}

impl AttentionAxes {
    pub fn new(attend: &Attend, &Operands { query, key, .. }: &Operands) -> Self {
        let axis = |value: &Value, name| value.axes[value.position(name)];
        let shared = key.axes.iter().filter(|axis| ![attend.keys, attend.features].contains(&axis.name));
        let group = query.axes.iter().filter(|axis| !key.has(axis.name) && axis.name != attend.queries);
        Self {
            shared: shared.copied().collect(),
            group: group.copied().collect(),
            queries: axis(query, attend.queries),
            keys: axis(key, attend.keys),
            features: axis(key, attend.features),
        }
    }
}

/// A single axis with the total size of `axes`, and a private name that cannot clash with a user's.
pub(super) fn merged(name: &str, axes: &[Axis]) -> Axis {
    Name::new(&format!("#{name}")).sized(axes.iter().map(Axis::size).product())
}

impl Writer {
    /// Broadcasts and transposes `x` to `axes`, and then reshapes it to `merged`.
    pub(super) fn arranged(&mut self, x: &Value, axes: &[Axis], merged: &[Axis]) -> Value {
        let ordered = self.align(x, axes);
        self.reshape(&ordered, merged)
    }

    /// An i32 array with `axes`, filled with `value`.
    pub(super) fn i32_filled(&mut self, axes: &[Axis], value: usize) -> Value {
        let scalar = self.constant(DType::I32, value as u64);
        self.align(&scalar, axes)
    }

    pub(super) fn iota_along(&mut self, axis: Axis) -> Value {
        self.op("iota", &[], "{iota_dimension = 0 : i64}", &[axis], DType::I32)
    }

    /// For each query, the start and the exclusive end of the range of keys that it may attend to. Both have `axes`.
    pub(super) fn key_range(
        &mut self,
        attend: &Attend,
        operands: &Operands,
        attention_axes: &AttentionAxes,
        axes: &[Axis],
    ) -> [Value; 2] {
        let [mut first, mut end] =
            [(operands.first, 0), (operands.end, attention_axes.keys.size)].map(|(bound, default)| match bound {
                Some(bound) => self.align(bound, axes),
                None => self.i32_filled(axes, default),
            });
        if attend.is_causal {
            let positions = self.iota_along(attention_axes.queries);
            let one = self.i32_filled(axes, 1);
            let positions = self.align(&positions, axes);
            let next = self.like("add", &[&positions, &one], "");
            end = self.like("minimum", &[&end, &next], "");
            if let Some(window) = attend.window {
                let window = self.i32_filled(axes, window);
                let start = self.like("subtract", &[&next, &window], "");
                first = self.like("maximum", &[&first, &start], "");
            }
        }
        [first, end]
    }
}
