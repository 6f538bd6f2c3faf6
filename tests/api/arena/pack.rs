//! Trees as flat buffers.

use axtree::arena::{Packed, pack};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close, bf16, checkpoint, f16};

use super::{Linear, counting, linear, refused};

#[test]
fn any_tree_comes_back_bit_for_bit() -> Result<()> {
    // Signalling NaNs with payloads, minus zero, and subnormals.
    let floats = NamedArray::from_slice(&[0x7f80_0123, 0x8000_0000, 1].map(f32::from_bits), [("i", 3)])?;
    let brains = NamedArray::from_slice(&[0x7f81, 0x8000, 1].map(bf16::from_bits), [("i", 3), ("j", 1)])?;
    let halves = NamedArray::from_slice(&[0x7c01, 0x8000, 1].map(f16::from_bits), [("i", 3)])?;
    let twice = [[floats.clone(), brains.clone(), halves.clone()], [floats, brains, halves]];
    let others = [NamedArray::scalar(true), NamedArray::scalar(u64::MAX), counting(&[("none", 0), ("i", 2)], 0)];
    let stack = Stacked::stack("layer", &[linear(), linear()])?;
    let tree = (twice, others, stack, Axis::new("vocab", 9), None::<NamedArray>);

    let again = pack(&tree)?.unpack()?;
    assert_eq!(axtree::tree_structure(&again)?, axtree::tree_structure(&tree)?);
    for (new, old) in tree_leaves(&again)?.into_iter().zip(tree_leaves(&tree)?) {
        assert_eq!(new.to_host()?.as_bytes(), old.to_host()?.as_bytes(), "{old:?}");
    }
    let keys = [Key::new(1), Key::new(2)];
    assert_close(&pack(&keys)?.unpack()?, &keys, Tolerance::new(0.0, 0.0));
    pack(&())?.unpack()
}

#[test]
fn a_part_keeps_its_holes() -> Result<()> {
    let (biases, rest) = partition(&linear(), |path, _| path.ends_with("bias"))?;
    let mut packed = pack(&biases)?;
    packed.set_flat(DType::F32, &counting(&[("flat", 2)], 8))?;
    assert_eq!(combine(&packed.unpack()?, &rest)?.bias.to_vec::<f32>()?, [8.0, 9.0]);
    Ok(())
}

#[test]
fn adam_takes_the_same_steps_packed_and_unpacked() -> Result<()> {
    let slope = |model: &Linear| grad(model, |model| (&model.weight * &model.bias)?.sin()?.sum(..));
    let step = jit(|optimizer: &mut Optimizer, packed: &mut Packed<Linear>| {
        optimizer.update(packed, &pack(&slope(&packed.unpack()?)?)?)
    });
    let (mut model, mut packed) = (linear(), pack(&linear())?);
    let (mut plain, mut flat) = (Adam::new(0.1).init(&model)?, Adam::new(0.1).init(&packed)?);
    for _ in 0..3 {
        let grads = slope(&model)?;
        plain.update(&mut model, &grads)?;
        step.call(&mut flat, &mut packed)?;
    }
    assert_close(&packed.unpack()?, &model, Tolerance::default());
    assert_eq!(step.traces(), 1);
    Ok(())
}

#[test]
fn a_packed_tree_goes_through_a_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("packed.safetensors");
    checkpoint::save(&pack(&linear())?, &path)?;
    let loaded = checkpoint::load(&eval_shape(|| pack(&linear()))?, &path)?;
    assert_close(&loaded.unpack()?, &linear(), Tolerance::new(0.0, 0.0));
    Ok(())
}

#[test]
fn a_buffer_of_another_size_is_named() -> Result<()> {
    let mut packed = pack(&linear())?;
    refused(packed.set_flat(DType::F32, &counting(&[("flat", 2)], 0)), "expected f32[flat=6], found f32[flat=2]");
    refused(packed.flat(DType::I32), "there is no buffer of i32");
    refused(tree_map(&packed, |x| x.slice("flat", 1..))?.unpack(), "have 6 elements, but their buffer has 5");
    refused(tree_map(&packed, NamedArray::norm)?.unpack(), "the f32 buffer became f32[]");
    Ok(())
}
