//! `Layers` loop alike, stacked or separate.

use axtree::prelude::*;
use axtree::{ErrorKind, Layers, LoopOptions, RematPolicy, Tolerance, assert_close};

use crate::common::{array, assert_fails, floats, paths};

fn stacked(values: &[f32]) -> Layers<NamedArray> {
    Stacked::new(("layer", values.len()), array(values, [("layer", values.len())])).unwrap().into()
}

/// Each step multiplies by its layer and adds its input, and gives out what it was given.
fn run(
    options: LoopOptions,
    layers: &Layers<NamedArray>,
    inputs: &Layers<NamedArray>,
) -> Result<(NamedArray, Layers<NamedArray>)> {
    layers.scan_with(&options, &NamedArray::scalar(1.0f32), inputs, |x, layer, input| {
        Ok((((x * layer)? + input)?, x.clone()))
    })
}

#[test]
fn both_forms_give_the_same_values_in_either_direction() -> Result<()> {
    let (layers, inputs) = (stacked(&[2.0, 3.0, 4.0]), stacked(&[1.0, 0.0, -1.0]));
    for (layers, inputs) in [(layers.separate()?, inputs.separate()?), (layers, inputs)] {
        for (options, last, before) in
            [(LoopOptions::new(), 35.0, [1.0, 3.0, 9.0]), (LoopOptions::new().reverse(), 19.0, [9.0, 3.0, 1.0])]
        {
            let (carry, outputs) = run(options, &layers, &inputs)?;
            assert_eq!(floats(&carry), [last]);
            assert_eq!(outputs.trees().iter().flat_map(floats).collect::<Vec<_>>(), before);
            assert_eq!((outputs.count(), outputs.as_stacked().is_some()), (3, layers.as_stacked().is_some()));
        }
    }
    Ok(())
}

#[test]
fn separate_layers_have_gradients_with_remat() -> Result<()> {
    let options = LoopOptions::new().remat(RematPolicy::KeepNothing);
    let product =
        |layers: &Layers<NamedArray>| layers.fold_with(&options, &NamedArray::scalar(1.0f32), |x, layer| x * layer);
    let slopes = grad(&stacked(&[2.0, 3.0, 4.0]).separate()?, product)?;
    assert_close(&slopes, &stacked(&[12.0, 8.0, 6.0]).separate()?, Tolerance::EXACT);
    assert_eq!(paths(&slopes), paths(&slopes.trees().to_vec()));
    Ok(())
}

#[test]
fn inputs_must_be_held_as_the_layers_are() -> Result<()> {
    let (three, two, options) = (stacked(&[1.0; 3]), stacked(&[1.0; 2]), LoopOptions::new());
    assert_fails(run(options, &three.separate()?, &three), ErrorKind::InvalidArgument, &["only one is stacked"]);
    assert_fails(run(options, &three, &two), ErrorKind::Axis, &["3 layers", "inputs for 2"]);
    Ok(())
}
