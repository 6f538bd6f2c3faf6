//! The choices that suit one platform and not another. None changes a model's code.

use axtree::LoopOptions;
use axtree::devices::Device;
use axtree::prelude::*;

pub fn is_accelerator() -> Result<bool> {
    Ok(Device::all()?.iter().any(|device| device.platform() != "cpu"))
}

/// How a model's weights are held.
#[derive(Clone, Copy)]
pub struct Storage {
    pub dtype: DType,
    /// Whether each layer has arrays of its own, and not a part of a stack.
    pub is_separate: bool,
}

impl Storage {
    pub const STACKED_F32: Self = Self { dtype: DType::F32, is_separate: false };

    /// A GPU copies a layer out of its stack before it uses it. The CPU reads it in place, and a stack compiles sooner.
    pub fn for_decoding(dtype: DType) -> Result<Self> {
        Ok(Self { dtype, is_separate: is_accelerator()? })
    }
}

/// The loop over the layers, for whole texts. Unrolled, it takes longer to compile, and an accelerator runs it faster.
pub fn training_loop() -> Result<LoopOptions> {
    Ok(LoopOptions::new().unroll(if is_accelerator()? { usize::MAX } else { 1 }))
}

/// To write one position of a bf16 cache, XLA's CPU compiler converts all of it to f32 and back.
pub fn cache_dtype(weights: DType) -> Result<DType> {
    Ok(if is_accelerator()? { weights } else { DType::F32 })
}
