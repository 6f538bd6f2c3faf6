//! The positions and gradients of maxima and minima.

use axtree::prelude::*;
use axtree::{ErrorKind, nn};

use crate::common::{array, assert_fails, floats};

#[test]
fn the_first_extreme_or_the_first_nan_is_found() -> Result<()> {
    const INF: f32 = f32::INFINITY;
    let rows = [[1.0, 3.0, 3.0, 1.0], [-INF; 4], [INF; 4], [INF, f32::NAN, -INF, f32::NAN], [0.0, -0.0, -0.0, 0.0]];
    let x = array(rows.as_flattened(), [("row", 5), ("i", 4)]);
    assert_eq!(x.argmax("i")?.to_vec::<i32>()?, [1, 0, 0, 1, 0]);
    assert_eq!(x.argmin("i")?.to_vec::<i32>()?, [0, 0, 0, 1, 0]);
    assert_eq!(array(&[i8::MIN; 3], [("i", 3)]).argmax("i")?.item::<i32>()?, 0);
    assert_eq!(array(&[u64::MAX, 1 << 63, 1, 1], [("i", 4)]).argmin("i")?.item::<i32>()?, 2);
    assert_eq!(array(&[false, true, true], [("i", 3)]).argmax("i")?.item::<i32>()?, 1);
    assert_fails(array::<f32>(&[], [("i", 0)]).argmax("i"), ErrorKind::Axis, &["argmax", "`i`", "empty"]);
    Ok(())
}

/// A GPU computes these activations twice, with different rounding, if they are read by two kernels.
#[test]
fn the_extremes_of_a_fused_activation_are_found_in_every_row() -> Result<()> {
    let (rows, vocab) = (64, 32000);
    let peak = |row: usize| row * 499;
    let value = |at: usize| {
        if at % vocab == peak(at / vocab) { 1.1 + (at / vocab) as f32 / 77.0 } else { (at % 97) as f32 / 97.0 }
    };
    let x = array(&(0..rows * vocab).map(value).collect::<Vec<_>>(), [("row", rows), ("vocab", vocab)]);
    let expected: Vec<i32> = (0..rows).map(|row| peak(row) as i32).collect();
    for activation in [nn::gelu, NamedArray::erf] {
        let found = jit(|x: &NamedArray| {
            let is_hit = grad(&activation(x)?, |y| y.max("vocab")?.sum(..))?.eq(1.0)?;
            Ok((activation(x)?.argmax("vocab")?, is_hit.argmax("vocab")?, is_hit.sum("vocab")?))
        });
        let (positions, hits, counts) = found.call(&x)?;
        assert_eq!((&positions.to_vec::<i32>()?, &hits.to_vec::<i32>()?), (&expected, &expected));
        assert_eq!(counts.to_vec::<i32>()?, [1; 64]);
    }
    Ok(())
}

#[test]
fn ties_share_a_gradient_equally() -> Result<()> {
    let x = array(&[2.0f32, 5.0, 2.0, 2.0, 5.0, 2.0], [("a", 2), ("b", 3)]);
    assert_eq!(floats(&grad(&x, |x| x.max(..))?), [0.0, 0.5, 0.0, 0.0, 0.5, 0.0]);
    assert_eq!(floats(&grad(&x, |x| x.min(..))?), [0.25, 0.0, 0.25, 0.25, 0.0, 0.25]);

    let pair = (array(&[1.0f32, 2.0, 3.0], [("i", 3)]), array(&[2.0f32; 3], [("i", 3)]));
    let (left, right) = grad(&pair, |(a, b)| (a.maximum(b)? + a.minimum(b)? * 4.0)?.sum(..))?;
    assert_eq!((floats(&left), floats(&right)), (vec![4.0, 2.5, 1.0], vec![1.0, 2.5, 4.0]));
    Ok(())
}
