//! Emitting custom calls to kernels.

use std::fmt::Display;

use super::writer::{Value, Writer};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::list;

/// A layout attribute, given the dimensions from minor to major.
pub(super) fn layout(minor_to_major: &[usize]) -> String {
    let dimensions = if minor_to_major.len() < 2 { list(minor_to_major) } else { format!("{minor_to_major:?}") };
    format!("dense<{dimensions}> : tensor<{}xindex>", minor_to_major.len())
}

pub(super) fn row_major(value: &Value) -> String {
    layout(&(0..value.axes.len()).rev().collect::<Vec<_>>())
}

impl Writer {
    /// Packs the sizes and flags that a kernel takes into one i64 operand.
    pub(super) fn settings(&mut self, settings: &[impl Display]) -> Value {
        let detail = format!("{{value = dense<[{}]> : tensor<{}xi64>}}", list(settings), settings.len());
        self.op("constant", &[], &detail, &[Axis::new("#setting", settings.len())], DType::I64)
    }

    /// Emits a call to one of the kernels in `runtime::kernels`, which defines `results`.
    pub(super) fn call_kernel(&mut self, name: &str, args: &[Value], results: &[Value]) {
        self.call_kernel_with(name, args, results, "");
    }

    /// Emits a call to a kernel that updates its first operand in place. The result aliases that operand's buffer.
    pub(super) fn call_kernel_in_place(&mut self, name: &str, args: &[Value]) -> Value {
        let result = self.fresh(&args[0].axes, args[0].dtype);
        let alias = ", output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], \
                     operand_index = 0, operand_tuple_indices = []>]";
        self.call_kernel_with(name, args, std::slice::from_ref(&result), alias);
        result
    }

    fn call_kernel_with(&mut self, name: &str, args: &[Value], results: &[Value], attributes: &str) {
        let [operand_layouts, result_layouts] = [args, results].map(|values| list(values.iter().map(row_major)));
        let detail = format!(
            "{{call_target_name = \"{name}\", api_version = 4 : i32, backend_config = {{}}, \
             operand_layouts = [{operand_layouts}], result_layouts = [{result_layouts}]{attributes}}}"
        );
        self.define(results, "custom_call", &args.iter().collect::<Vec<_>>(), &detail);
    }
}
