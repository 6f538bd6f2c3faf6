//! Lowering of attention to our CPU kernel.

use axtree_kernels::attention::FEATURE_STEP;

use super::attention::{AttentionAxes, Operands, merged};
use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Type};
use crate::dtype::DType;
use crate::ir::Attend;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{AttentionBackward, AttentionForward};

/// The kernel processes 64 queries at a time, so with far fewer than that, most of its work is wasted.
const MIN_ROWS: usize = 24;

impl Writer {
    /// Lowers one pass to the kernel. Returns `None` if the portable implementation should be used instead.
    pub(super) fn attention_kernel(
        &mut self,
        attend: &Attend,
        operands: &Operands,
        types: &[Type],
    ) -> Option<Vec<Value>> {
        let attention_axes = AttentionAxes::new(attend, operands);
        let AttentionAxes { shared, keys, features, .. } = &attention_axes;
        let row_axes = [shared, &attention_axes.group, &[attention_axes.queries][..]].concat();
        let rows = merged("rows", &row_axes[shared.len()..]);
        let splits = self.known_splits(shared);
        if rows.size < MIN_ROWS || operands.query.dtype == DType::F64 || (self.partitioned && splits.is_empty()) {
            return None;
        }
        // For an array with the axes `x`: its axes in the kernel's order, and the same with the row axes merged.
        let layout = |x: &[Axis]| {
            let (before, merged) =
                if x.contains(keys) { ([shared, &[*keys][..]].concat(), *keys) } else { (row_axes.clone(), rows) };
            let last = if x.contains(features) { &[*features][..] } else { &[] };
            ([&before, last].concat(), [shared, &[merged][..], last].concat())
        };
        let padded = features.name.sized(features.size.next_multiple_of(FEATURE_STEP));
        let mut prepare = |x: &&Value| {
            let (axes, merged) = layout(&x.axes);
            let wide = self.convert(x, DType::F32);
            let arranged = self.arranged(&wide, &axes, &merged);
            self.zero_padded(&arranged, padded)
        };
        let inputs = [operands.query, operands.key, operands.value].map(&mut prepare);
        let saved: Vec<Value> = operands.saved.iter().map(prepare).collect();

        // The kernel takes a table of distinct mask rows, and for each query the index of its row in that table.
        let (masks, mask_of_row) = match operands.mask {
            Some(mask) => {
                let others: AxisList = mask.axes.iter().copied().filter(|axis| axis != keys).collect();
                let count = merged("masks", &others);
                let bytes = self.convert(mask, DType::U8);
                let numbers = self.iota_along(count);
                (
                    self.arranged(&bytes, &[&others, &[*keys][..]].concat(), &[count, *keys]),
                    self.reshape(&numbers, &others),
                )
            }
            None => {
                let none = self.constant(DType::U8, 0);
                (self.align(&none, &[keys.name.sized(0)]), self.i32_filled(&[], 0))
            }
        };
        let [first, end] = self.key_range(attend, operands, &attention_axes, &row_axes);
        let [first, end, mask_of_row] = [first, end, mask_of_row].map(|x| self.arranged(&x, &row_axes, &layout(&[]).1));
        let scale = self.constant(DType::F32, (f64::from_bits(attend.scale) as f32).to_bits().into());

        let log_sums = first.relabeled(&first.axes, DType::F32);
        let (name, result_types) = match attend.is_backward {
            true => (AttentionBackward::NAME, inputs.to_vec()),
            false => (AttentionForward::NAME, vec![inputs[0].clone(), log_sums]),
        };
        let args = [&[scale][..], &inputs, &[first, end, masks, mask_of_row], &saved].concat();
        let results = self.on_each_device(&splits, &args, &result_types, |writer, args, results| {
            writer.call_kernel(name, args, &results);
            results
        });
        let restore = |(result, ty): (&Value, &Type)| {
            let result = if result.has(features.name) { self.slice(result, *features, 0) } else { result.clone() };
            let result = self.reshape(&result, &layout(ty.axes()).0);
            let result = self.convert(&result, ty.dtype());
            self.align(&result, ty.axes())
        };
        Some(results.iter().zip(types).map(restore).collect())
    }

    /// Pads `x` with zeros to the size of `axis`. If `x` lacks that axis, it is returned unchanged.
    fn zero_padded(&mut self, x: &Value, axis: Axis) -> Value {
        let (dim, mut axes) = (x.position(axis.name), x.axes.clone());
        if !x.has(axis.name) || axes[dim] == axis {
            return x.clone();
        }
        axes[dim].size = axis.size - axes[dim].size;
        let zero = self.constant(x.dtype, 0);
        let zeros = self.align(&zero, &axes);
        axes[dim] = axis;
        self.op("concatenate", &[x, &zeros], &format!("{{dimension = {dim} : i64}}"), &axes, x.dtype)
    }
}
