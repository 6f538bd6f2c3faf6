use axtree::debug::{self, check, print};
use axtree::prelude::*;
use axtree::{ErrorKind, cond, custom_vjp, while_loop};

use super::along;
use crate::common::{assert_fails, floats};

#[test]
fn a_failed_check_gives_its_message_and_line_and_leaves_the_state() -> Result<()> {
    let line = line!() + 4;
    let spend = jit(|balance: &mut NamedArray, cost: &NamedArray| {
        *balance = (&*balance - cost)?;
        print("balance", balance)?;
        check(&balance.ge(0.0)?, "overdrawn")?;
        check(&balance.ge(-0.5)?, "a later check")
    });
    let (mut balance, cost) = ((along("account", &[5.0, 3.0]) + 0.0)?, NamedArray::scalar(2.0f32));
    debug::capture(|| spend.call(&mut balance, &cost)).0?;
    let (result, arrays) = debug::capture(|| spend.call(&mut balance, &cost));
    let error = result.unwrap_err();
    assert!(error.to_string().starts_with("debug::check: overdrawn, at [account=1] (at"), "{error}");
    assert_eq!(
        (error.kind(), error.location().map(|at| (at.file(), at.line()))),
        (ErrorKind::CheckFailed, Some((file!(), line)))
    );
    assert_eq!((floats(&balance), arrays[0].1.to_vec::<f32>()?), (vec![3.0, 1.0], vec![1.0, -1.0]));
    Ok(())
}

#[test]
fn a_check_works_eagerly_and_takes_only_booleans() -> Result<()> {
    check(&along("i", &[]).gt(0.0)?, "empty")?;
    check(&NamedArray::scalar(true), "true")?;
    assert_fails(check(&NamedArray::scalar(false), "no"), ErrorKind::CheckFailed, &["debug::check: no (at", file!()]);
    assert_fails(check(&NamedArray::scalar(1), "one"), ErrorKind::DType, &["a boolean array", "i32[]"]);
    Ok(())
}

#[test]
fn a_check_names_the_step_of_its_loop_and_ends_a_loop_that_would_not() {
    let small = |(): &(), x: &NamedArray| check(&x.lt(2.5)?, "too large");
    let result = fold("time", &(), &along("time", &[1.0, 2.0, 3.0, 4.0]), small);
    assert_fails(result, ErrorKind::CheckFailed, &["too large, in iteration 2 of its loop"]);

    let count = |x: &NamedArray| check(&x.lt(5)?, "no end in sight").and_then(|()| x + 1);
    let result = while_loop(&NamedArray::scalar(0), |_| Ok(NamedArray::scalar(true)), count);
    assert_fails(result, ErrorKind::CheckFailed, &["in iteration 5 of its loop"]);
}

#[test]
fn under_vmap_a_check_concerns_only_the_entries_that_reach_it() -> Result<()> {
    let count_down = jit(|x: &NamedArray| {
        let step = |x: &NamedArray| check(&x.ge(1.0)?, "a fraction").and_then(|()| x - 1.0);
        vmap("batch", x, |x| cond(&x.lt(0.0)?, || x.abs(), || while_loop(x, |x| x.gt(0.0), step)))
    });
    assert_eq!(floats(&count_down.call(&along("batch", &[1.0, -4.0, 3.0]))?), [0.0, 4.0, 0.0]);
    let result = count_down.call(&along("batch", &[1.0, -4.0, 2.5]));
    assert_fails(result, ErrorKind::CheckFailed, &["a fraction, at [batch=2], in iteration 2"]);
    Ok(())
}

#[test]
fn a_check_in_a_backward_pass_runs_only_there() -> Result<()> {
    let backward = |(): &(), slope: &NamedArray| check(&slope.lt(5.0)?, "steep").map(|()| slope.clone());
    let square = |x: &NamedArray| custom_vjp(x, |x| Ok((x.clone(), ())), backward)?.square();
    assert_eq!(floats(&square(&NamedArray::scalar(3.0f32))?), [9.0]);
    assert_fails(grad(&NamedArray::scalar(3.0f32), square), ErrorKind::CheckFailed, &["steep"]);
    Ok(())
}
