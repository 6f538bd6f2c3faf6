//! The cross-entropy in blocks agrees with the plain one, and holds no whole array of logits.

use axtree::nn::{blocked_cross_entropy, cross_entropy};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, cast_floats};

use crate::common::{array, assert_fails, floats};

/// The hidden states and the table.
type Inputs = [NamedArray; 2];

fn scattered(axes: &[(&str, usize)]) -> NamedArray {
    let count = axes.iter().map(|axis| axis.1).product();
    array(&(0..count).map(|index: usize| ((index * (index + count)) as f32).sin()).collect::<Vec<_>>(), axes)
}

fn inputs(classes: usize) -> Inputs {
    [scattered(&[("batch", 2), ("position", 3), ("embed", 5)]), scattered(&[("vocab", classes), ("embed", 5)])]
}

fn targets(values: [i32; 6]) -> NamedArray {
    array(&values, [("batch", 2), ("position", 3)])
}

/// The losses, and the gradient of an uneven sum of those that are numbers: first in blocks, then plainly.
fn both_ways(inputs: &Inputs, block: usize, targets: &NamedArray) -> Result<[(NamedArray, Inputs); 2]> {
    let run = |losses: &dyn Fn(&Inputs) -> Result<NamedArray>| -> Result<(NamedArray, Inputs)> {
        let total = |inputs: &Inputs| {
            let losses = losses(inputs)?;
            losses.eq(&losses)?.where_(&losses, 0.0)?.square()?.sum(..)
        };
        Ok((losses(inputs)?, grad(inputs, total)?))
    };
    jit(|| {
        Ok([
            run(&|[hidden, table]| blocked_cross_entropy(hidden, table, ("vocab", block), targets))?,
            run(&|[hidden, table]| cross_entropy(&hidden.dot(table, "embed")?, "vocab", targets))?,
        ])
    })
    .call()
}

#[test]
fn losses_and_gradients_are_the_plain_ones_whether_or_not_the_blocks_divide_the_classes() -> Result<()> {
    for (classes, block) in [(24, 8), (23, 5), (23, 23)] {
        let [blocked, plain] = both_ways(&inputs(classes), block, &targets([0, 22, 7, 8, 21, 1]))?;
        assert_close(&blocked, &plain, Tolerance::new(1e-4, 1e-4));
    }
    Ok(())
}

#[test]
fn a_class_out_of_range_gives_nan_and_leaves_the_gradient_clean() -> Result<()> {
    // The table is padded to 25 rows.
    let [(losses, blocked), (_, plain)] = both_ways(&inputs(23), 5, &targets([-100, 23, 7, -1, 24, 1]))?;
    assert_eq!(
        floats(&losses).iter().map(|loss| loss.is_nan()).collect::<Vec<_>>(),
        [true, true, false, true, true, false]
    );
    assert!(blocked.iter().flat_map(floats).all(f32::is_finite));
    assert_close(&blocked, &plain, Tolerance::new(1e-4, 1e-4));
    Ok(())
}

#[test]
fn probabilities_and_a_transposed_table_work_too() -> Result<()> {
    let inputs = [inputs(1)[0].clone(), scattered(&[("embed", 5), ("vocab", 23)])];
    let [blocked, plain] = both_ways(&inputs, 5, &scattered(&[("vocab", 23), ("position", 3)]).softmax("vocab")?)?;
    assert_close(&blocked, &plain, Tolerance::new(1e-4, 1e-4));
    Ok(())
}

#[test]
fn bf16_gives_f32_losses_and_does_not_round_the_gradient_after_each_block() -> Result<()> {
    let (narrow, targets) = (cast_floats(&inputs(1024), DType::BF16)?, targets([0, 1023, 7, 8, 500, 1]));
    let [(losses, gradient), _] = both_ways(&narrow, 2, &targets)?;
    let [_, expected] = both_ways(&cast_floats(&narrow, DType::F32)?, 1024, &targets)?;
    assert_close(&losses, &expected.0, Tolerance::new(1e-2, 1e-2));
    assert_eq!(gradient[0].dtype(), DType::BF16);
    for (ours, expected) in gradient.iter().zip(&expected.1) {
        let error = ((ours.cast(DType::F32)? - expected)?.norm()? / expected.norm())?.item::<f32>()?;
        assert!(error < 0.01, "{error}");
    }
    Ok(())
}

#[test]
fn vmap_gives_each_sequence_its_own_gradient_of_the_table() -> Result<()> {
    let ([hidden, table], targets) = (inputs(23), targets([0, 22, 7, 8, 21, 1]));
    let gradients = |block: usize| {
        vmap("batch", &[hidden.clone(), targets.clone()], |[hidden, targets]| {
            grad(&table, |table| blocked_cross_entropy(hidden, table, ("vocab", block), targets)?.sum(..))
        })
    };
    let [blocked, plain] = jit(|| Ok([gradients(5)?, gradients(23)?])).call()?;
    assert!(blocked.has_axis("batch"));
    assert_close(&blocked, &plain, Tolerance::new(1e-4, 1e-4));
    Ok(())
}

#[test]
fn no_array_in_the_gradient_is_larger_than_a_block_of_logits() -> Result<()> {
    let hidden = NamedArray::placeholder([("position", 1000), ("embed", 8)], DType::BF16)?;
    let table = NamedArray::placeholder([("vocab", 4999), ("embed", 8)], DType::BF16)?;
    let (inputs, targets) = ([hidden, table], NamedArray::placeholder([("position", 1000)], DType::I32)?);
    let largest = |block: usize| -> Result<usize> {
        let step = jit(|inputs: &Inputs, targets: &NamedArray| {
            value_and_grad(inputs, |[hidden, table]| {
                blocked_cross_entropy(hidden, table, ("vocab", block), targets)?.mean(..)
            })
        });
        let text = step.lower(&inputs, &targets)?.stablehlo()?;
        let elements = |ty: &str| ty.split('x').map_while(|size| size.parse::<usize>().ok()).product();
        Ok(text.split("tensor<").map(elements).max().unwrap())
    };
    assert_eq!((largest(500)?, largest(4999)?), (1000 * 500, 1000 * 4999));
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_refused() -> Result<()> {
    let ([hidden, table], ids) = (inputs(23), targets([0; 6]));
    let loss = |hidden, block, targets| blocked_cross_entropy(hidden, &table, block, targets);
    assert_fails(loss(&hidden, ("vocab", 0), &ids), ErrorKind::InvalidArgument, &["at least one class"]);
    assert_fails(loss(&hidden, ("class", 5), &ids), ErrorKind::Axis, &["class"]);
    assert_fails(loss(&ids, ("vocab", 5), &ids), ErrorKind::DType, &["floats of the same dtype"]);
    assert_fails(loss(&hidden, ("vocab", 5), &hidden), ErrorKind::Axis, &["do not fit the logits", "vocab=23"]);
    let narrow = scattered(&[("embed", 4)]);
    assert_fails(loss(&narrow, ("vocab", 5), &ids), ErrorKind::Axis, &["lacks embed=5", "vocab=23"]);
    Ok(())
}
