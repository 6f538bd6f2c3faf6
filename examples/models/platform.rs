//! Performance settings that depend on the platform. None of them requires a change to a model's code.

use axtree::LoopOptions;
use axtree::devices::Device;
use axtree::prelude::*;

pub fn is_accelerator() -> Result<bool> {
    Ok(Device::all()?.iter().any(|device| device.platform() != "cpu"))
}

/// How a model's weights are stored in memory.
#[derive(Clone, Copy)]
pub struct Storage {
    pub dtype: DType,
    /// Whether each layer has its own arrays, instead of being a slice of a stack.
    pub is_separate: bool,
}

impl Storage {
    pub const STACKED_F32: Self = Self { dtype: DType::F32, is_separate: false };

    /// Separate layers on an accelerator, because a GPU copies each layer out of a stack before using it. A stack on
    /// the CPU, which reads the layer in place and compiles a stack faster.
    pub fn for_decoding(dtype: DType) -> Result<Self> {
        Ok(Self { dtype, is_separate: is_accelerator()? })
    }
}

/// The options for the loop over layers when there is no KV cache. An unrolled loop takes longer to compile, but runs
/// faster on an accelerator.
pub fn training_loop() -> Result<LoopOptions> {
    Ok(LoopOptions::new().unroll(if is_accelerator()? { usize::MAX } else { 1 }))
}

/// The dtype of the KV cache. It is f32 on the CPU, where XLA would convert a whole bf16 cache to f32 and back just to
/// write one position.
pub fn cache_dtype(weights: DType) -> Result<DType> {
    Ok(if is_accelerator()? { weights } else { DType::F32 })
}
