//! `Stacked` and the maps that see one layer at a time.

use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, stacked_map_nodes};
use proptest::prelude::*;

use crate::common::*;

#[test]
fn each_layer_is_made_from_its_own_split_of_the_key() -> Result<()> {
    let key = Key::new(4);
    let expected = key.split::<3>()?.iter().map(Block::init).collect::<Result<Vec<_>>>()?;
    let stack = Stacked::init(("layer", 3), &key, Block::init)?;
    assert_close(&stack.unstack()?, &expected, Tolerance::EXACT);
    assert_close(&Stacked::stack("layer", &expected)?, &stack, Tolerance::EXACT);
    Ok(())
}

#[test]
fn bad_stacks_are_refused() {
    let (model, x) = (Lm::new(), counting(&[("i", 2)]));
    assert_fails(model.blocks.layer(3), ErrorKind::InvalidArgument, &["3", "layer=3"]);
    assert_fails(Stacked::<Block>::stack("layer", &[]), ErrorKind::InvalidArgument, &["at least one"]);
    assert_fails(Stacked::stack("depth", &[model.clone(), Lm { eps: 1.0, ..model }]), ErrorKind::Structure, &["`eps`"]);
    assert_fails(
        Stacked::stack("layer", &[[x.clone()], [x.cast(DType::F16).unwrap()]]),
        ErrorKind::DType,
        &["`0`", "f16"],
    );
    assert_fails(Stacked::new(("i", 3), vec![x]), ErrorKind::Axis, &["`0`", "i=2", "i=3"]);
}

#[test]
fn a_loop_rejects_a_leaf_that_lost_its_layer_axis() -> Result<()> {
    let (norms, init) = (tree_map(&Lm::new(), |x| x.norm())?, NamedArray::scalar(0.0f32));
    assert_fails(
        norms.blocks.fold(&init, |sum, block| sum + &block.bias),
        ErrorKind::Axis,
        &["`weight`", "stacked_map"],
    );
    let inputs = (norms, counting(&[("layer", 3)]));
    assert_fails(fold("layer", &init, &inputs, |sum, _| Ok(sum.clone())), ErrorKind::Axis, &["`0.blocks.weight`"]);
    Ok(())
}

#[test]
fn a_loop_over_layers_has_an_input_and_an_output_for_each() -> Result<()> {
    let scales = Stacked::new(("layer", 3), array(&[1.0f32, 2.0, 3.0], [("layer", 3)]))?;
    let cache = NamedArray::zeros([("layer", 3), ("position", 2)], DType::F32)?;
    let (last, cache) = scales.scan(&NamedArray::scalar(1.0f32), &cache, |h, scale, cache| {
        let h = (h * scale)?;
        Ok((h.clone(), cache.update_slice([("position", 1)], &h)?))
    })?;
    assert_eq!((last.item::<f32>()?, floats(&cache)), (6.0, vec![0.0, 1.0, 0.0, 2.0, 0.0, 6.0]));
    Ok(())
}

#[test]
fn the_function_is_called_once_for_each_leaf_without_the_layer_axis() -> Result<()> {
    let mut seen = Vec::new();
    stacked_map(&Lm::new(), |x| {
        seen.push(x.axes().iter().map(Axis::name).collect::<Vec<_>>().join(" "));
        Ok(x.clone())
    })?;
    assert_eq!(seen, ["vocab embed", "embed out", "out"]);
    Ok(())
}

#[test]
fn nodes_in_a_stack_get_a_key_for_each_layer() -> Result<()> {
    let models = [Lm::new(), Lm::new()];
    let redrawn = stacked_map_nodes::<Block, _>(&models, &Key::new(1), |_, block, key| {
        Ok(Block { weight: block.weight.sum(..)?, bias: random::normal(key, (), DType::F32)? })
    })?;
    let sums = models[0].blocks.stacked().weight.sum(["embed", "out"])?;
    assert_close(&redrawn[0].blocks.stacked().weight, &sums, Tolerance::default());
    let draws = redrawn.iter().flat_map(|model| floats(&model.blocks.stacked().bias)).map(f32::to_bits);
    assert_eq!(draws.collect::<std::collections::HashSet<_>>().len(), 6);
    Ok(())
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    #[ignore = "slow"]
    fn stacked_map_equals_unstack_map_restack(seed: u64, layers in 1..4usize, experts in 1..3usize, function in 0..3usize) {
        let f = |x: &NamedArray| match function {
            0 => x / x.norm(),
            1 => x.sort("out")?.cumsum("out"),
            _ => x.flatten_axes(.., "flat")?.argmax("flat"),
        };
        let layer = |key: &Key| Ok((Block::init(key)?, Stacked::init(("expert", experts), key, Block::init)?));
        let stack = Stacked::init(("layer", layers), &Key::new(seed), layer)?;
        let by_hand = stack.unstack()?.iter().map(|(block, inner)| {
            Ok((tree_map(block, f)?, Stacked::stack("expert", &tree_map(&inner.unstack()?, f)?)?))
        }).collect::<Result<Vec<_>>>()?;
        assert_close(&stacked_map(&stack, f)?, &Stacked::stack("layer", &by_hand)?, Tolerance::default());
    }
}

#[test]
fn parts_combine_in_one_layer_and_again_when_stacked() -> Result<()> {
    let whole = [array(&[1.0f32, 2.0], [("layer", 2)]), array(&[10.0f32, 20.0], [("layer", 2)])];
    let parts = partition(&whole, |path, _| path.starts_with("0"))?;
    let total = |(a, b): &(Part<_>, Part<_>)| combine(a, b).and_then(|[x, y]: [NamedArray; 2]| x + y);
    let (stack, zero) = (Stacked::new(("layer", 2), parts.clone())?, NamedArray::scalar(0.0f32));
    assert_eq!(floats(&vmap("layer", &parts, total)?), [11.0, 22.0]);
    assert_eq!(floats(&stack.fold(&zero, |sum, layer| sum + total(layer))?), [33.0]);
    assert_eq!(floats(&total(&stack.layer(1)?)?), [22.0]);

    let mapped = vmap("layer", &parts.0, |part| Ok(part.clone()))?;
    let ((), scanned) = scan("layer", &(), &parts.0, |(), part| Ok(((), part.clone())))?;
    let restacked = Stacked::stack("layer", &stack.unstack()?)?.stacked().0.clone();
    for part in [mapped, scanned, restacked] {
        assert_eq!(floats(&total(&(part, parts.1.clone()))?), [11.0, 22.0]);
    }
    Ok(())
}
