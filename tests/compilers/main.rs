//! The real CUDA and TPU plugins, on a machine that need have neither device. `cargo test` leaves
//! this out; .ci/steps/devices.sh installs the plugins and runs it with no network.

mod costs;
mod dtypes;

// Its own tests come along, and are skipped by name.
#[path = "../api/primitives.rs"]
mod primitives;

#[path = "../api/cudnn/calls.rs"]
#[allow(dead_code, reason = "only the cases are needed here")]
mod cudnn;

use axtree::devices::{Mesh, Sharding, Target, shard};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close};
use rand::SeedableRng;
use rand::rngs::StdRng;

type Inputs = Vec<Vec<NamedArray>>;

/// The results of all cases and their gradients, as one program, which compiles much sooner than many.
fn everything(inputs: &Inputs) -> Result<Inputs> {
    let one = |(case, inputs): (primitives::Case, &Vec<NamedArray>)| {
        let mut outputs = grad(inputs, |inputs| (case.f)(inputs)?.cast(DType::F32)?.sin()?.sum(..))?;
        outputs.push((case.f)(inputs)?);
        Ok(outputs)
    };
    primitives::cases().into_iter().zip(inputs).map(one).collect()
}

fn shapes(dtype: DType) -> Result<Inputs> {
    eval_shape(|| primitives::cases().iter().map(|case| case.inputs(dtype, &mut StdRng::seed_from_u64(0))).collect())
}

fn compiles_every_primitive(name: &str) -> Result<()> {
    let target = Target::new(name)?;
    for dtype in [DType::F32, DType::BF16] {
        assert!(jit(everything).lower(&shapes(dtype)?)?.compile_for(&target)?.len() > 10_000);
    }
    Ok(())
}

#[test]
fn every_primitive_and_its_gradient_compile_for_an_h100() -> Result<()> {
    compiles_every_primitive("cuda:h100")
}

#[test]
fn every_primitive_and_its_gradient_compile_for_a_tpu() -> Result<()> {
    compiles_every_primitive("tpu:v5e:2x2")
}

#[test]
fn every_primitive_compiles_sharded_over_a_tpu_slice() -> Result<()> {
    let target = Target::new("tpu:v5e:2x2")?;
    let sharding = Sharding::new(&target.mesh([("x", 2), ("y", 2)])?, [("b", "x"), ("c", "y")])?;
    let constrained = jit(|inputs: &Inputs| everything(&shard(inputs, &sharding)?));
    let lowered = constrained.lower(&shard(&shapes(DType::F32)?, &sharding)?)?;
    assert!(lowered.compile_for(&target)?.len() > 10_000);
    assert_eq!(lowered.compile_for(&Target::new("cuda:h100")?).unwrap_err().kind(), ErrorKind::Device);
    Ok(())
}

#[test]
fn an_absent_target_holds_no_values_and_has_only_its_own_devices() -> Result<()> {
    let target = Target::new("tpu:v5e:2x2")?;
    assert_eq!(target.device_count(), 4);
    assert_eq!(target.mesh([("x", 8)]).unwrap_err().kind(), ErrorKind::Device);
    let sharding = Sharding::new(&target.mesh([("x", 4)])?, [])?;
    let x = NamedArray::from_slice(&[1.0f32], [("i", 1)])?;
    let shape = shard(&NamedArray::placeholder(x.axes(), x.dtype())?, &sharding)?;
    assert!(jit(|x: &NamedArray| -x).lower(&shape)?.cost().unwrap_err().to_string().contains("is compile-only"));
    for result in [shard(&x, &sharding), jit(|x: &NamedArray| shard(x, &sharding)).call(&x)] {
        assert!(result.unwrap_err().to_string().contains("is compile-only"));
    }
    for name in ["tpu:v99:2x2", "tpu:v5e:3x7", "tpu:v5e:0x0", "tpu:v5e:", "tpu::", "cuda:h100:0x8", "cuda:h100:8"] {
        assert!(Target::new(name).unwrap_err().to_string().contains(name));
    }
    Ok(())
}

/// What the TPU can only compile, the CPU can run. It needs AXTREE_CPU_DEVICES=4.
#[test]
fn every_primitive_and_its_gradient_give_the_same_sharded() -> Result<()> {
    let sharding = Sharding::new(&Mesh::new([("x", 2), ("y", 2)])?, [("b", "x"), ("c", "y")])?;
    let rng = &mut StdRng::seed_from_u64(0);
    let inputs = primitives::cases().iter().map(|case| case.inputs(DType::F32, rng)).collect::<Result<Inputs>>()?;
    let compiled = jit(everything);
    assert_close(&compiled.call(&shard(&inputs, &sharding)?)?, &compiled.call(&inputs)?, Tolerance::new(1e-4, 1e-4));
    Ok(())
}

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
fn prints_and_checks_compile_for_a_gpu_and_a_sharded_tpu() -> Result<()> {
    use axtree::debug::{self, Checks};
    let loss = |x: &NamedArray| {
        let halve = |x: &NamedArray| debug::print("halving", x).and_then(|()| x / 2.0);
        let small = axtree::while_loop(&x.stop_gradient()?, |x| x.max(..)?.gt(1.0), halve)?;
        let step = |sum: &NamedArray, x: &NamedArray| {
            debug::check(&x.ge(0.0)?, "negative")?;
            sum + debug::print_gradient("slope", x)?.sqrt()?.take("batch", x.argmax("batch"))
        };
        fold("time", &small.sum(..)?, x, step)
    };
    let slope = jit(|x: &NamedArray| value_and_grad(x, loss));
    let x = NamedArray::placeholder([("time", 3), ("batch", 8)], DType::BF16)?;
    let (gpu, tpu) = (Target::new("cuda:h100")?, Target::new("tpu:v5e:2x2")?);
    let sharded = shard(&x, &Sharding::new(&tpu.mesh([("x", 4)])?, [("batch", "x")])?)?;
    for (x, target) in [(x, gpu), (sharded, tpu)] {
        assert!(debug::with_checks(Checks::All, || slope.lower(&x))?.compile_for(&target)?.len() > 1000);
    }
    Ok(())
}
