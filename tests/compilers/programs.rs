//! Programs that must compile: every primitive with its gradient, also sharded, and prints and checks.

use axtree::devices::{Mesh, Sharding, Target, shard};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{Targets, primitives};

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

pub fn every_primitive_and_its_gradient_compile(targets: &Targets) -> Result<()> {
    let target = Target::new(targets.unsharded)?;
    for dtype in [DType::F32, DType::BF16] {
        assert!(jit(everything).lower(&shapes(dtype)?)?.compile_for(&target)?.len() > 10_000);
    }
    Ok(())
}

pub fn every_primitive_compiles_sharded(targets: &Targets) -> Result<()> {
    let target = Target::new(targets.four_devices)?;
    let sharding = Sharding::new(&target.mesh([("x", 2), ("y", 2)])?, [("b", "x"), ("c", "y")])?;
    let constrained = jit(|inputs: &Inputs| everything(&shard(inputs, &sharding)?));
    let lowered = constrained.lower(&shard(&shapes(DType::F32)?, &sharding)?)?;
    assert!(lowered.compile_for(&target)?.len() > 10_000);
    assert_eq!(lowered.compile_for(&Target::new("cuda:h100")?).unwrap_err().kind(), ErrorKind::Device);
    Ok(())
}

/// What is only compiled for the other platforms, the CPU can run. It needs AXTREE_CPU_DEVICES=4.
#[test]
fn every_primitive_and_its_gradient_give_the_same_sharded() -> Result<()> {
    let sharding = Sharding::new(&Mesh::new([("x", 2), ("y", 2)])?, [("b", "x"), ("c", "y")])?;
    let rng = &mut StdRng::seed_from_u64(0);
    let inputs = primitives::cases().iter().map(|case| case.inputs(DType::F32, rng)).collect::<Result<Inputs>>()?;
    let compiled = jit(everything);
    assert_close(&compiled.call(&shard(&inputs, &sharding)?)?, &compiled.call(&inputs)?, Tolerance::new(1e-4, 1e-4));
    Ok(())
}

pub fn an_absent_target_holds_no_values_and_has_only_its_own_devices(targets: &Targets) -> Result<()> {
    let target = Target::new(targets.four_devices)?;
    assert_eq!(target.device_count(), 4);
    assert_eq!(target.mesh([("x", 8)]).unwrap_err().kind(), ErrorKind::Device);
    let sharding = Sharding::new(&target.mesh([("x", 4)])?, [])?;
    let x = NamedArray::from_slice(&[1.0f32], [("i", 1)])?;
    let shape = shard(&NamedArray::placeholder(x.axes(), x.dtype())?, &sharding)?;
    assert!(jit(|x: &NamedArray| -x).lower(&shape)?.cost().unwrap_err().to_string().contains("is compile-only"));
    for result in [shard(&x, &sharding), jit(|x: &NamedArray| shard(x, &sharding)).call(&x)] {
        assert!(result.unwrap_err().to_string().contains("is compile-only"));
    }
    Ok(())
}

pub fn prints_and_checks_compile(targets: &Targets) -> Result<()> {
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
    let (unsharded, four_devices) = (Target::new(targets.unsharded)?, Target::new(targets.four_devices)?);
    let sharded = shard(&x, &Sharding::new(&four_devices.mesh([("x", 4)])?, [("batch", "x")])?)?;
    for (x, target) in [(x, unsharded), (sharded, four_devices)] {
        assert!(debug::with_checks(Checks::All, || slope.lower(&x))?.compile_for(&target)?.len() > 1000);
    }
    Ok(())
}
