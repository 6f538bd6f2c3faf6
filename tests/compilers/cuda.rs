//! The CUDA compiler.

use axtree::devices::Target;
use axtree::prelude::*;

use crate::{Targets, cudnn};

test_compiler!(Targets { unsharded: "cuda:h100", four_devices: "cuda:h100:2x2" });

/// cuDNN plans with a device. The compiler reads a call, and its configuration, before it misses that.
#[test]
fn the_gpu_compiler_accepts_each_call_of_cudnn_until_it_needs_a_device() -> Result<()> {
    let target = Target::new("cuda:h100")?;
    for name in ["window", "lengths_causal", "bias", "one"] {
        let error = axtree::__private::compile_fused(&cudnn::lowered(name, None)?, &target).unwrap_err();
        assert!(error.to_string().contains("StreamExecutor is null"), "{name}: {error}");
    }
    Ok(())
}

#[test]
fn a_malformed_target_is_named_in_the_error() {
    for name in ["cuda:h100:0x8", "cuda:h100:8"] {
        assert!(Target::new(name).unwrap_err().to_string().contains(name));
    }
}
