//! Lowering of attention to cuDNN. We emit only the forms of the call that are known to run, which are recorded in
//! `tests/data/cudnn`.

use serde_json::json;

use super::attention::{AttentionAxes, Operands, merged};
use super::custom_call::{layout, row_major};
use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Type};
use crate::dtype::{DType, Number};
use crate::error::list;
use crate::ir::{Attend, Reduction};

/// The bias that is added to the score of a masked key.
const MASKED_BIAS: f64 = -30_000.0;

/// How masking is passed to cuDNN, in addition to its built-in causal mask and sliding window.
#[derive(Clone, Copy, PartialEq)]
enum Masking {
    None,
    /// As the number of valid keys in each batch entry.
    Lengths,
    /// As an additive bias of shape `[batch, 1, queries, keys]`.
    Bias,
}

/// The axes of a cuDNN call. Its query heads are `kv_heads` and the group axes, merged in that order.
struct CudnnAxes {
    attention_axes: AttentionAxes,
    batch: AxisList,
    kv_heads: AxisList,
}

impl CudnnAxes {
    fn merged_batch(&self) -> Axis {
        merged("batch", &self.batch)
    }

    /// For an array with the axes `x`: those axes in cuDNN's order, and the dimensions that they are merged into.
    fn of(&self, x: &[Axis]) -> (Vec<Axis>, Vec<Axis>) {
        let AttentionAxes { group, queries, keys, features, .. } = &self.attention_axes;
        let (positions, heads) = if x.contains(keys) {
            (*keys, self.kv_heads.to_vec())
        } else {
            (*queries, [&self.kv_heads[..], group].concat())
        };
        let (batch, merged_heads) = (self.merged_batch(), merged("heads", &heads));
        match x.contains(features) {
            true => (
                [&self.batch[..], &[positions], &heads, &[*features]].concat(),
                vec![batch, positions, merged_heads, *features],
            ),
            false => ([&self.batch[..], &heads, &[positions]].concat(), vec![batch, merged_heads, positions]),
        }
    }
}

impl Writer {
    /// Lowers one pass to cuDNN. Returns `None` if cuDNN does not support this case.
    pub(super) fn cudnn_attention(
        &mut self,
        attend: &Attend,
        operands: &Operands,
        types: &[Type],
    ) -> Option<Vec<Value>> {
        let attention_axes = AttentionAxes::new(attend, operands);
        let queries = attention_axes.queries;
        let keys = attention_axes.keys;
        let dtype = operands.query.dtype;
        let varies_mask = |axis: &Axis| {
            [operands.first, operands.end, operands.mask].into_iter().flatten().any(|limit| limit.has(axis.name))
        };
        // A query whose window begins after the last key attends to nothing. cuDNN's sliding window is untested for
        // that case.
        let has_empty_windows = attend.window.is_some_and(|window| queries.size >= keys.size + window);
        let masking = match (operands.first, operands.end, operands.mask) {
            (None, None, None) if !has_empty_windows => Masking::None,
            (None, Some(_), None) if attend.window.is_none() && (queries.size == 1 || !varies_mask(&queries)) => {
                Masking::Lengths
            }
            _ => Masking::Bias,
        };
        let is_supported = matches!(dtype, DType::BF16 | DType::F16)
            && attention_axes.features.size.is_multiple_of(8)
            && attention_axes.features.size <= 256
            && !attention_axes.group.iter().any(varies_mask)
            && (masking != Masking::Bias || (queries.size.is_multiple_of(2) && keys.size.is_multiple_of(2)));
        let mut splits = self.known_splits(&attention_axes.shared);
        if !is_supported || (self.partitioned && splits.is_empty()) {
            return None;
        }

        let mut batch = attention_axes.shared.clone();
        let kv_heads: AxisList = batch.last().filter(|last| !varies_mask(last)).copied().into_iter().collect();
        batch.truncate(batch.len() - kv_heads.len());
        // When axes are merged, only the most major one can stay sharded.
        batch.sort_by_key(|axis| !splits.iter().any(|(name, _)| *name == axis.name));
        splits.retain_mut(|(name, _)| {
            for (dimension, axes) in [("batch", &batch), ("heads", &kv_heads)] {
                if axes.first().is_some_and(|axis| axis.name == *name) {
                    *name = merged(dimension, &[]).name;
                    return true;
                }
            }
            false
        });
        let cudnn_axes = CudnnAxes { attention_axes, batch, kv_heads };
        let (limits, has_keys) = self.cudnn_limits(attend, operands, &cudnn_axes, masking);

        // cuDNN gives a fully masked query nonzero weights anyway, so its output and its cotangent are zeroed here.
        let cleared = |writer: &mut Self, x: &Value| match &has_keys {
            Some(has_keys) => {
                let zero = writer.constant(x.dtype, 0);
                let [has_keys, zero] = [has_keys, &zero].map(|operand| writer.align(operand, &x.axes));
                writer.op("select", &[&has_keys, x, &zero], "", &x.axes, x.dtype)
            }
            None => x.clone(),
        };
        let mut floats = vec![(*operands.query).clone(), (*operands.key).clone(), (*operands.value).clone()];
        if let [out, log_sums, cotangent] = operands.saved {
            floats.extend([(*log_sums).clone(), cleared(self, cotangent), (*out).clone()]);
        }
        let mut args: Vec<Value> = Vec::new();
        for x in &floats {
            let (axes, merged) = cudnn_axes.of(&x.axes);
            args.push(self.arranged(x, &axes, &merged));
        }
        let limits_index = if masking == Masking::Bias && attend.is_backward { args.len() - 1 } else { args.len() };
        args.splice(limits_index..limits_index, limits);

        let like: Vec<Value> =
            types.iter().map(|ty| Value::unset().relabeled(&cudnn_axes.of(ty.axes()).1, ty.dtype())).collect();
        let results = self.on_each_device(&splits, &args, &like, |writer, args, like| {
            writer.call_cudnn(attend, masking, args, &like)
        });
        let restore = |(result, ty): (&Value, &Type)| {
            let result = self.reshape(result, &cudnn_axes.of(ty.axes()).0);
            self.align(&result, ty.axes())
        };
        let mut results: Vec<Value> = results.iter().zip(types).map(restore).collect();
        if !attend.is_backward {
            results[0] = cleared(self, &results[0]);
        }
        Some(results)
    }

    /// The extra operands that `masking` needs. If some queries may be fully masked, also returns a mask of those that
    /// are not.
    fn cudnn_limits(
        &mut self,
        attend: &Attend,
        operands: &Operands,
        cudnn_axes: &CudnnAxes,
        masking: Masking,
    ) -> (Vec<Value>, Option<Value>) {
        let AttentionAxes { queries, keys, .. } = &cudnn_axes.attention_axes;
        let batch = cudnn_axes.merged_batch();
        let rows = [&cudnn_axes.batch[..], &[*queries]].concat();
        match (masking, operands.end) {
            (Masking::Lengths, Some(end)) => {
                let axes = if end.has(queries.name) { &rows[..] } else { &cudnn_axes.batch };
                let (lengths, one) = (self.align(end, axes), self.i32_filled(axes, 1));
                let at_least_one = self.like("maximum", &[&lengths, &one], "");
                let limits = vec![self.i32_filled(&[batch], queries.size), self.reshape(&at_least_one, &[batch])];
                (limits, Some(self.compare("GE", &lengths, &one)))
            }
            (Masking::Bias, _) => {
                let scores = [&rows[..], &[*keys]].concat();
                let dtype = operands.query.dtype;
                let [first, end] = self.key_range(attend, operands, &cudnn_axes.attention_axes, &rows);
                let positions = self.iota_along(*keys);
                let [first, end, positions] = [first, end, positions].map(|x| self.align(&x, &scores));
                let from_first = self.compare("GE", &positions, &first);
                let before_end = self.compare("LT", &positions, &end);
                let mut visible = self.like("and", &[&from_first, &before_end], "");
                if let Some(mask) = operands.mask {
                    let mask = self.align(mask, &scores);
                    visible = self.like("and", &[&visible, &mask], "");
                }
                let [seen, hidden] = [0.0, MASKED_BIAS].map(|bias| {
                    let scalar = self.constant(dtype, Number::Float(bias).bits(dtype).unwrap_or(0));
                    self.align(&scalar, &scores)
                });
                let bias = self.op("select", &[&visible, &seen, &hidden], "", &scores, dtype);
                let bias = self.reshape(&bias, &[batch, merged("all_heads", &[]), *queries, *keys]);
                (vec![bias], Some(self.reduce(Reduction::Max, &visible, &[keys.name], &rows)))
            }
            _ => (Vec::new(), None),
        }
    }

    /// Emits the custom call, and returns results with the same types as `like`.
    fn call_cudnn(&mut self, attend: &Attend, masking: Masking, args: &[Value], like: &[Value]) -> Vec<Value> {
        // cuDNN's results have the heads before the positions, with a layout that makes transposing them back free.
        let heads_first = |like: &Value| match like.axes[..] {
            [batch, positions, heads, features] => {
                (self.fresh(&[batch, heads, positions, features], like.dtype), layout(&[3, 1, 2, 0]))
            }
            _ => (self.fresh(&like.axes, like.dtype), row_major(like)),
        };
        let (mut results, mut layouts): (Vec<Value>, Vec<String>) = like.iter().map(heads_first).unzip();
        let workspace = self.fresh(&[merged("workspace", &[]).name.sized(0)], DType::U8);
        layouts.push(row_major(&workspace));
        results.push(workspace);
        let detail = format!(
            "{{call_target_name = \"__cudnn$fmha{}Softmax{}\", api_version = 2 : i32, backend_config = \"{}\", \
             operand_layouts = [{}], result_layouts = [{}]}}",
            if masking == Masking::Bias { "ScaleBias" } else { "" },
            if attend.is_backward { "Backward" } else { "" },
            config(attend, masking, &args[0], &args[1]).to_string().replace('"', "\\22"),
            list(args.iter().map(row_major)),
            list(layouts),
        );
        self.define(&results, "custom_call", &args.iter().collect::<Vec<_>>(), &detail);
        self.may_be_refused = true;
        results.iter().zip(like).map(|(result, like)| self.align(result, &like.axes)).collect()
    }
}

/// The `backend_config` of the custom call.
fn config(attend: &Attend, masking: Masking, query: &Value, key: &Value) -> serde_json::Value {
    let mask_type = match (masking == Masking::Lengths, attend.is_causal) {
        (true, true) => "PADDING_CAUSAL",
        (true, false) => "PADDING",
        (false, true) => "CAUSAL",
        (false, false) => "NO_MASK",
    };
    let mut config = json!({
        "fmha_scale": f64::from_bits(attend.scale),
        "is_flash_attention": true,
        "mask_type": mask_type,
        // A bias already includes the sliding window.
        "sliding_window_length": attend.window.filter(|_| masking == Masking::None).unwrap_or(0),
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": query.dtype.to_string().to_uppercase(),
            "dimensions": [query.axes[0].size, query.axes[2].size, query.axes[1].size, key.axes[1].size],
            "layout": { "minor_to_major": [3, 2, 1, 0] },
            "is_dynamic_dimension": [false, false, false, false],
        },
    });
    // For each matmul: its name, the contracting dimensions on the left and the right, and the left side's head
    // dimension.
    let products: &[(&str, usize, usize, usize)] = match attend.is_backward {
        false => &[("bmm1", 3, 3, 2), ("bmm2", 3, 1, 1)],
        true => &[
            ("bmm1_grad_gemm1", 2, 1, 1),
            ("bmm1_grad_gemm2", 3, 1, 1),
            ("bmm2_grad_gemm1", 2, 1, 1),
            ("bmm2_grad_gemm2", 3, 3, 2),
        ],
    };
    for (name, left, right, heads) in products {
        config[format!("{name}_dot_dimension_numbers")] = json!({
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, heads],
            "rhs_batch_dimensions": [0, 2],
        });
    }
    json!({ "cudnn_fmha_backend_config": config })
}
