//! A stored tensor with named dimensions.

use std::sync::Arc;

use crate::axis::Axis;
use crate::axis_map::dimension::SizedFactor;
use crate::axis_map::tensor_rule::TensorRule;
use crate::store::header::StoredTensor;

/// How a tensor's values are laid out in its bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// A plain row-major array. This holds the factors of each dimension.
    Dense(Vec<Vec<SizedFactor>>),
    /// Quantized codes, whose layout the axes do not describe.
    Quantized,
}

/// A stored tensor that a rule describes.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub stored: StoredTensor,
    pub rule: Arc<TensorRule>,
    /// The stacks that the tensor is in, outermost first.
    pub stacks: Vec<Axis>,
    /// The tensor's index in each of those stacks. For a trailing layer, it is at least the stack's size.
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

    /// The factors of all dimensions in order, which is the tensor's shape with every fused dimension split up.
    pub fn factors(&self) -> impl Iterator<Item = &SizedFactor> {
        self.dims().iter().flatten()
    }

    /// The axes in the tensor's dimensions. Its stacks are not included.
    pub fn axes(&self) -> impl Iterator<Item = Axis> + '_ {
        self.factors().flat_map(SizedFactor::axes)
    }

    /// The name that this tensor would have at other stack indices. Its prefix and suffix stay as they are stored.
    pub fn name_in(&self, layers: &[usize]) -> String {
        self.name_with(layers.iter().map(usize::to_string))
    }

    /// The name with placeholders for the layer numbers. A placeholder cannot contain a dot, so `vision.layer` becomes
    /// `{layer}`.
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
