use axtree::debug::{self, print, print_gradient};
use axtree::prelude::*;
use axtree::{LoopOptions, RematPolicy, cond, jvp, remat, scan_with, vjp, while_loop};

use super::{along, printed};
use crate::common::{Block, array, floats};

#[test]
fn a_print_shows_each_leaf_on_every_call_and_changes_no_result() -> Result<()> {
    let step = jit(|block: &mut Block| {
        block.bias = (&block.bias * 2.0)?;
        print("block", block)?;
        print("unused", &block.bias.sum(..)?.cast(DType::BF16)?)
    });
    let mut block = Block { weight: NamedArray::scalar(true), bias: along("out", &[1.0, 2.0]) };
    for [first, second] in [[2.0f32, 4.0], [4.0, 8.0]] {
        let (bias, sum) = (format!("block.bias: f32[out=2] [{first:?}, {second:?}]"), first + second);
        assert_eq!(
            printed(|| step.call(&mut block)),
            ["block.weight: bool[] true", &bias, &format!("unused: bf16[] {sum:?}")]
        );
    }
    assert_eq!((floats(&block.bias), step.traces()), (vec![4.0, 8.0], 1));
    assert!(step.lower(&block)?.stablehlo()?.contains("tf.aliasing_output"), "prints do not prevent donation");

    assert_eq!(printed(|| print("eager", &block.bias)), ["eager: f32[out=2] [4.0, 8.0]"]);
    assert!(printed(|| eval_shape(|| print("shapes", &block))).is_empty());
    Ok(())
}

#[test]
fn loops_and_branches_print_in_the_order_in_which_they_run() {
    let run = jit(|x: &NamedArray| {
        scan_with(("time", 3), &LoopOptions::new().reverse().unroll(2), &(), x, |(), x| {
            print("x", x)?;
            let halve = |x: &NamedArray| print("halving", x).and_then(|()| x / 2);
            let test = |x: &NamedArray| print("testing", x).and_then(|()| x.gt(1));
            cond(&x.gt(0)?, || while_loop(x, test, halve).map(drop), || print("negative", x))?;
            Ok(((), ()))
        })?;
        print("done", &x.sum(..)?)
    });
    let lines = printed(|| run.call(&array(&[1, -3, 4], [("time", 3)]))).join("; ").replace(": i32[]", "");
    assert_eq!(
        lines,
        "x 4; testing 4; halving 4; testing 2; halving 2; testing 1; x -3; negative -3; x 1; testing 1; done 2"
    );
}

#[test]
fn a_long_loop_keeps_its_first_and_last_values() -> Result<()> {
    let count = |x: &NamedArray| print("count", x).and_then(|()| x + 1);
    let (result, arrays) = debug::capture(|| while_loop(&NamedArray::scalar(0), |x| x.lt(2345), count));
    assert_eq!(result?.item::<i32>()?, 2345);
    assert!(arrays.iter().flat_map(|(_, count)| count.to_vec::<i32>().unwrap()).eq((0..500).chain(1845..2345)));
    Ok(())
}

#[test]
fn under_vmap_only_the_entries_that_reach_a_print_are_shown() {
    let x = along("batch", &[1.0, -2.0, 4.0]);
    let each = |x: &NamedArray| {
        print("all", x)?;
        let halve = |x: &NamedArray| remat(|| print("halving", x)).and_then(|()| x / 2.0);
        cond(&x.gt(0.0)?, || while_loop(x, |x| x.ge(1.0), halve), || print("negative", x).map(|()| x.clone()))
    };
    assert_eq!(
        printed(|| vmap("batch", &x, each)),
        [
            "all: f32[batch=3] [1.0, -2.0, 4.0]",
            "halving [batch=0]: f32[] 1.0",
            "halving [batch=2]: f32[] 4.0",
            "halving [batch=2]: f32[] 2.0",
            "halving [batch=2]: f32[] 1.0",
            "negative [batch=1]: f32[] -2.0",
        ]
    );
    let grid = array(&[1, 2], [("row", 2), ("column", 1)]);
    let nested = || vmap("row", &grid, |row| vmap("column", row, |x| print("x", x)));
    assert_eq!(printed(nested), ["x: i32[row=2, column=1] [[1], [2]]"]);
}

/// The product of `x` and the factors, with each partial product and its gradient printed.
fn product(x: &NamedArray, options: &LoopOptions) -> Result<NamedArray> {
    let step = |x: &NamedArray, factor: &NamedArray| {
        print("value", x)?;
        print("fixed", &NamedArray::scalar(7))?;
        Ok((print_gradient("slope", x)?.dot(factor, [])?, ()))
    };
    Ok(scan_with(("layer", 2), options, x, &along("layer", &[2.0, 3.0]), step)?.0)
}

#[test]
fn each_pass_of_a_derivative_prints_once_however_much_is_computed_again() -> Result<()> {
    let forward = ["value: f32[] 5.0", "fixed: i32[] 7", "value: f32[] 10.0", "fixed: i32[] 7"];
    let backward = ["slope: f32[] 3.0", "slope: f32[] 6.0"];
    let (both, x, one, plain) = (
        [&forward[..], &backward].concat(),
        NamedArray::scalar(5.0f32),
        NamedArray::scalar(1.0f32),
        LoopOptions::new(),
    );
    for options in [plain, plain.remat(RematPolicy::KeepNothing), plain.remat(RematPolicy::KeepProducts)] {
        assert_eq!(printed(|| grad(&x, |x| product(x, &options))), both, "{options:?}");
    }
    assert_eq!(printed(|| grad(&x, |x| remat(|| cond(&x.gt(0.0)?, || product(x, &plain), || x.abs())))), both);
    assert_eq!(printed(|| jvp(&x, &one, |x| product(x, &plain))), forward);
    assert_eq!(printed(|| grad(&x, |x| grad(x, |x| product(x, &plain)))), both);

    let mut pullback = None;
    assert_eq!(printed(|| vjp(&x, |x| product(x, &plain)).map(|(_, made)| pullback = Some(made))), forward);
    assert_eq!(printed(|| pullback.unwrap().call(&one)), backward);

    let rows = along("batch", &[3.0, -1.0]);
    let each = |x: &NamedArray| cond(&x.gt(0.0)?, || print_gradient("slope", x)?.square(), || x.abs());
    assert_eq!(printed(|| grad(&rows, |rows| vmap("batch", rows, each)?.sum(..))), ["slope [batch=0]: f32[] 6.0"]);
    Ok(())
}
