//! Calls of kernels.

use super::writer::{Value, Writer};
use crate::error::list;

/// A layout, by its dimensions from the fastest to the slowest.
pub(super) fn layout(minor_to_major: &[usize]) -> String {
    let dimensions = if minor_to_major.len() < 2 { list(minor_to_major) } else { format!("{minor_to_major:?}") };
    format!("dense<{dimensions}> : tensor<{}xindex>", minor_to_major.len())
}

pub(super) fn row_major(value: &Value) -> String {
    layout(&(0..value.axes.len()).rev().collect::<Vec<_>>())
}

impl Writer {
    /// Defines `results` by a kernel of `runtime::kernels`.
    pub(super) fn call_kernel(&mut self, name: &str, args: &[Value], results: &[Value]) {
        let [operand_layouts, result_layouts] = [args, results].map(|values| list(values.iter().map(row_major)));
        let detail = format!(
            "{{call_target_name = \"{name}\", api_version = 4 : i32, backend_config = {{}}, \
             operand_layouts = [{operand_layouts}], result_layouts = [{result_layouts}]}}"
        );
        self.define(results, "custom_call", &args.iter().collect::<Vec<_>>(), &detail);
    }
}
