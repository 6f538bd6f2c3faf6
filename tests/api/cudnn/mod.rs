//! The calls of cuDNN that a GPU's programs get are those that are known to run.

mod calls;

use axtree::__private::{fused_stablehlo, run_as_for_cuda};
use axtree::nn::Attention;
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};
use calls::{Inputs, both_passes, calls_in, known_calls, lowered, shapes};

#[test]
fn each_call_is_one_that_ran_on_an_h100() -> Result<()> {
    // The sharded one needs a mesh, and is in `tests/devices`.
    let cases: Vec<_> = known_calls().into_iter().filter(|(name, _)| name != "sharded").collect();
    assert_eq!(cases.len(), 13);
    for (name, expected) in cases {
        let lowered = lowered(&name, None)?;
        assert_eq!(calls_in(&fused_stablehlo(&lowered, "cuda")?), expected, "{name}");
        assert!(!lowered.stablehlo()?.contains("custom_call"));
    }
    Ok(())
}

#[test]
fn what_cudnn_is_not_known_to_take_is_portable() -> Result<()> {
    type Change = fn(&NamedArray) -> Result<NamedArray>;
    let changes: [(&str, Change); 3] = [
        ("causal", |x| if x.dtype().is_float() { x.cast(DType::F32) } else { Ok(x.clone()) }),
        ("causal", |x| if x.has_axis("d") { x.slice("d", ..60) } else { Ok(x.clone()) }),
        ("bias", |x| if x.has_axis("key") { x.slice("key", ..255) } else { Ok(x.clone()) }),
    ];
    for (name, change) in changes {
        let lowered = jit(|inputs: &Inputs| both_passes(name, inputs)).lower(&tree_map(&shapes(name)?, change)?)?;
        assert!(!fused_stablehlo(&lowered, "cuda")?.contains("custom_call"));
    }
    Ok(())
}

/// The CPU's compiler refuses cuDNN's calls, as a GPU's may.
#[test]
fn a_refused_call_falls_back_to_the_portable_form() -> Result<()> {
    let attend = |x: &NamedArray| {
        let keys = x.rename("position", "key")?;
        Attention::new("key", "d").causal("position").apply(x, &keys, &keys)
    };
    let x = random::normal(&Key::new(0), [("position", 6), ("d", 8)], DType::F16)?;
    let lowered = jit(attend).lower(&x)?;
    assert!(fused_stablehlo(&lowered, "cuda")?.contains("__cudnn$fmha"));
    let out = run_as_for_cuda(&lowered, &[&x])?[0].cast(DType::F32)?;
    assert_close(&out, &attend(&x.cast(DType::F32)?)?, Tolerance::new(4e-3, 4e-3));
    Ok(())
}
