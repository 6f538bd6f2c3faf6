//! A stored tensor with named dimensions.

use std::sync::Arc;

use crate::axis::Axis;
use crate::axis_map::dimension::SizedFactor;
use crate::axis_map::tensor_rule::TensorRule;
use crate::store::header::StoredTensor;

/// How a tensor's values lie in its bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// By these dimensions, each with its factors, slowest first.
    Dense(Vec<Vec<SizedFactor>>),
    /// They are codes that the axes do not lay out.
    Quantized,
}

/// A stored tensor that a rule describes.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub stored: StoredTensor,
    pub rule: Arc<TensorRule>,
    /// The stacks that it lies in, outermost first.
    pub stacks: Vec<Axis>,
    /// Its layer in each of them. A trailing layer's number is beyond the stack's size.
    pub layers: Vec<usize>,
    pub values: Encoding,
}

impl Tensor {
    pub fn name(&self) -> &str {
        &self.stored.entry.name
    }

    pub fn is_quantized(&self) -> bool {
        self.values == Encoding::Quantized
    }

    /// The factors of each dimension. A quantized tensor has none.
    pub fn dims(&self) -> &[Vec<SizedFactor>] {
        if let Encoding::Dense(dims) = &self.values { dims } else { &[] }
    }

    /// The factors of all dimensions: the shape of the same bytes with nothing fused.
    pub fn factors(&self) -> impl Iterator<Item = &SizedFactor> {
        self.dims().iter().flatten()
    }

    /// The axes in its dimensions.
    pub fn axes(&self) -> impl Iterator<Item = Axis> + '_ {
        self.factors().flat_map(SizedFactor::axes)
    }

    /// The name of this tensor in other layers, with the prefix and the ending that it has here.
    pub fn name_in(&self, layers: &[usize]) -> String {
        self.name_with(layers.iter().map(usize::to_string))
    }

    /// The name with placeholders for the layers. A placeholder is one segment, so it leaves out a qualifier.
    pub fn folded_name(&self) -> String {
        self.name_with(
            self.stacks.iter().map(|stack| format!("{{{}}}", stack.name().rsplit('.').next().unwrap_or_default())),
        )
    }

    fn name_with(&self, layers: impl Iterator<Item = String>) -> String {
        let mut parts: Vec<String> = self.name().split('.').map(String::from).collect();
        for (from_end, layer) in self.rule.pattern.placeholders_from_end().zip(layers) {
            if let Some(part) = parts.iter_mut().nth_back(from_end) {
                *part = layer;
            }
        }
        parts.join(".")
    }
}
