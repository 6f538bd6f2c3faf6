//! The TPU compiler.

use axtree::ErrorKind;
use axtree::devices::Target;
use axtree::prelude::*;

use crate::Targets;

test_compiler!(Targets { unsharded: "tpu:v5e:2x2", four_devices: "tpu:v5e:2x2" });

#[test]
fn a_malformed_target_is_named_in_the_error() {
    for name in ["tpu:v99:2x2", "tpu:v5e:3x7", "tpu:v5e:0x0", "tpu:v5e:", "tpu::"] {
        assert!(Target::new(name).unwrap_err().to_string().contains(name));
    }
}

#[test]
fn a_tpus_compiler_refuses_what_exceeds_the_memory_that_we_state() -> Result<()> {
    for name in ["v2:2x2", "v3:2x2", "v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"] {
        let target = Target::new(&format!("tpu:{name}"))?;
        let x = NamedArray::placeholder([("a", 1 << 20), ("b", 1 << 15)], DType::F32)?;
        let error = jit(|x: &NamedArray| -x).lower(&x)?.cost_for(&target).unwrap_err();
        let stated = format!("available HBM ({:.2}G)", target.device_memory().unwrap() as f64 / f64::from(1 << 30));
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains(&stated), "{name}: {error}");
    }
    Ok(())
}

#[test]
fn a_tpu_takes_over_two_thousand_arguments_as_a_tuple_and_updates_them_in_place() -> Result<()> {
    let leaves = vec![NamedArray::placeholder([("i", 1024)], DType::F32)?; 2001];
    let mix = jit(|leaves: &mut Vec<NamedArray>| {
        leaves[0] = NamedArray::concatenate("i", leaves.iter())?.strided_slice("i", .., 2001)?;
        Ok(())
    });
    let cost = mix.lower(&leaves)?.cost_for(&Target::new("tpu:v5e:2x2")?)?;
    // The tuple is a table on the device, beside the leaves.
    assert!(cost.argument_bytes > 2001 * 4096 && cost.result_bytes < 4096, "{cost}");
    Ok(())
}
