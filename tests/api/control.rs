//! Branches, loops and derivatives: what the laws in `primitives` and JAX's results do not show.

use axtree::prelude::*;
use axtree::{
    ErrorKind, LoopOptions, RematPolicy, cond, custom_vjp, jvp, remat_with, scan_with, switch, vjp, vmap_along,
    while_loop,
};

use crate::common::{Lm, array, assert_fails, counting, floats};

fn scalar(value: f32) -> NamedArray {
    NamedArray::scalar(value)
}

#[test]
fn a_branch_that_an_entry_does_not_take_leaves_no_nan_in_a_shared_weight() -> Result<()> {
    let root = |[x, w]: &[NamedArray; 2]| cond(&x.gt(0.0)?, || (x * w)?.sqrt(), || x * w);
    let inputs = [array(&[-2.0f32, 0.0, 4.0], [("batch", 3)]), scalar(1.0)];
    let [of_x, of_w] = grad(&inputs, |inputs| vmap("batch", inputs, root)?.sum(..))?;
    assert_eq!((floats(&of_x), floats(&of_w)), (vec![1.0, 1.0, 0.25], vec![-2.0 + 0.0 + 1.0]));
    // No entry takes the root.
    let inputs = [array(&[-2.0f32, -3.0], [("batch", 2)]), scalar(1.0)];
    assert_eq!(floats(&grad(&inputs, |inputs| vmap("batch", inputs, root)?.sum(..))?[1]), [-5.0]);
    Ok(())
}

#[test]
fn a_loop_never_runs_on_an_entry_that_was_meant_to_avoid_it() -> Result<()> {
    // From zero, doubling would never end.
    let double = |n: &NamedArray| while_loop(n, |n| n.lt(10), |n| n * 2);
    let n = array(&[3, 0, 5], [("batch", 3)]);
    let guarded = vmap("batch", &n, |n| cond(&n.gt(0)?, || double(n), || n - 1))?;
    assert_eq!(guarded.to_vec::<i32>()?, [12, -1, 10]);
    let countdown = |n: &NamedArray| {
        let step = |[n, total]: &[NamedArray; 2]| Ok([(n - 1)?, (total + double(n))?]);
        Ok(while_loop(&[n.clone(), NamedArray::scalar(0)], |[n, _]| n.gt(0), step)?[1].clone())
    };
    assert_eq!(vmap("batch", &n, countdown)?.to_vec::<i32>()?, [12 + 16 + 16, 0, 10 + 16 + 12 + 16 + 16]);
    assert_eq!(vmap("batch", &n.slice("batch", ..0)?, |n| cond(&n.gt(0)?, || countdown(n), || n - 1))?.size(), 0);
    Ok(())
}

#[test]
fn branches_give_whole_trees_and_indices_are_clamped() -> Result<()> {
    let (model, flag) = (Lm::new(), NamedArray::scalar(false));
    let chosen = cond(&flag, || Ok(model.clone()), || tree_map(&model, |x| x * 0.0))?;
    assert_eq!(floats(&chosen.embed.abs()?), [0.0; 10]);
    for (index, expected) in
        [(NamedArray::scalar(u64::MAX), 2), (NamedArray::scalar(i64::MIN), 0), (NamedArray::scalar(1i8), 1)]
    {
        assert_eq!(switch(&index, 3, |branch| Ok(NamedArray::scalar(branch as i32)))?.item::<i32>()?, expected);
    }
    cond(&flag, || Ok(()), || Ok(()))
}

#[test]
fn mistakes_in_control_flow_are_named() {
    let (x, flag, row) = (scalar(1.0), NamedArray::scalar(true), counting(&[("i", 2)]));
    let same = || Ok(x.clone());
    assert_fails(cond(&x, same, same), ErrorKind::DType, &["cond", "boolean", "f32[]"]);
    assert_fails(cond(&row.gt(0.0).unwrap(), same, same), ErrorKind::Axis, &["scalar", "vmap"]);
    assert_fails(cond(&flag, same, || Ok(row.clone())), ErrorKind::Structure, &["branches", "f32[i=2]"]);
    assert_fails(cond(&flag, same, || x.cast(DType::F16)), ErrorKind::DType, &["branches", "f16"]);
    assert_fails(switch(&NamedArray::scalar(0), 0, |_| same()), ErrorKind::InvalidArgument, &["0 branches"]);
    assert_fails(switch(&x, 2, |_| same()), ErrorKind::DType, &["integer"]);
    assert_fails(
        while_loop(&x, |x| x.lt(2.0), |x| x + &row),
        ErrorKind::Structure,
        &["while_loop: the step must keep", "of the state"],
    );
    assert_fails(while_loop(&x, |x| x + 1.0, |x| x + 1.0), ErrorKind::DType, &["while_loop", "boolean"]);
    assert_fails(grad(&x, |x| while_loop(x, |x| x.lt(9.0), |x| x * 2.0)), ErrorKind::InvalidArgument, &["`scan`"]);
    assert_fails(jvp(&x, &row, |x| x.sin()), ErrorKind::Structure, &["tangent"]);
    assert_fails(vjp(&x, |x| x.sin()).unwrap().1.call(&row), ErrorKind::Structure, &["cotangent"]);
    assert_fails(
        custom_vjp(&x, |x| Ok((x.sin()?, ())), |(), _| Ok(row.clone())),
        ErrorKind::Structure,
        &["`backward` must return"],
    );
    let capturing = |w: &NamedArray| custom_vjp(&x, |x| Ok(((x * w)?, ())), |(), slope| Ok(slope.clone()));
    assert_fails(grad(&x, capturing), ErrorKind::InvalidArgument, &["captures"]);
}

#[test]
fn a_loop_that_only_counts_does_not_stop_a_gradient() -> Result<()> {
    let scaled = |x: &NamedArray| x * while_loop(&scalar(1.0), |power| power.lt(x), |power| power * 2.0);
    assert_eq!(floats(&grad(&scalar(5.0), scaled)?), [8.0]);
    Ok(())
}

#[test]
fn a_custom_gradient_has_derivatives_of_its_own() -> Result<()> {
    // The cube, whose gradient is written as twice the true one.
    let cube = |x: &NamedArray| custom_vjp(x, |x| Ok((x.pow(3)?, x.square()?)), |square, slope| (square * 6.0) * slope);
    let x = scalar(2.0);
    assert_eq!(floats(&jvp(&x, &scalar(0.5), cube)?.1), [12.0]);
    assert_eq!(floats(&grad(&x, |x| grad(x, cube))?), [24.0]);
    assert_eq!(floats(&jvp(&x, &scalar(1.0), |x| grad(x, cube))?.1), [24.0]);
    let twice = |x: &NamedArray| {
        Ok(scan_with(("step", 2), &LoopOptions::new().remat(RematPolicy::KeepNothing), x, &(), |x, ()| {
            Ok((cube(x)?, ()))
        })?
        .0)
    };
    assert_eq!(floats(&grad(&x, twice)?), [24.0 * 6.0 * 64.0]);
    Ok(())
}

#[test]
fn a_pullback_outlives_its_input_and_takes_axes_in_any_order() -> Result<()> {
    let (_, pullback) = vjp(&counting(&[("a", 2), ("b", 2)]), |x| Ok((x.square()?, x.argmax("a")?)))?;
    let positions = array(&[0, 0], [("b", 2)]);
    for scale in [1.0, 3.0] {
        let cotangent = array(&[scale, 0.0f32, scale, scale], [("b", 2), ("a", 2)]);
        assert_eq!(floats(&pullback.call(&(cotangent, positions.clone()))?), [0.0, 2.0 * scale, 0.0, 6.0 * scale]);
    }
    Ok(())
}

fn count(program: &Jit<fn(&NamedArray) -> NamedArray>, operation: &str) -> Result<usize> {
    let text = program.lower(&counting(&[("layer", 6), ("i", 2)]))?.stablehlo()?;
    Ok(text.matches(&format!("\"stablehlo.{operation}\"")).count())
}

#[test]
fn a_gradient_computes_a_kept_product_only_once() -> Result<()> {
    let gradient = |keep| {
        jit(move |x: &NamedArray| {
            let (loss, slope) =
                value_and_grad(x, |x| remat_with(keep, || x.dot(&x.stop_gradient()?, "i")?.sin()?.sum(..)))?;
            slope * loss
        })
    };
    assert_eq!(
        [
            count(&gradient(RematPolicy::KeepNothing), "dot_general")?,
            count(&gradient(RematPolicy::KeepProducts), "dot_general")?
        ],
        [3, 2]
    );
    Ok(())
}

#[test]
fn unrolling_writes_out_steps_and_keeps_results() -> Result<()> {
    for (unroll, loops, steps) in [(1, 1, 1), (4, 1, 4 + 2), (6, 0, 6), (usize::MAX, 0, 6)] {
        let options = LoopOptions::new().unroll(unroll).reverse();
        let sums = jit(|x: &NamedArray| {
            let step = |sum: &NamedArray, row: &NamedArray, (): &()| {
                Ok(((sum + row.abs()?.sum(..))?, row.update_slice([("i", 0)], sum)?))
            };
            Ok(Stacked::new(x.axis("layer")?, x.clone())?.scan_with(&options, &scalar(0.0), &(), step)?.1)
        });
        assert_eq!([count(&sums, "while")?, count(&sums, "abs")?], [loops, steps]);
        let after = sums.call(&counting(&[("layer", 6), ("i", 2)]))?;
        assert_eq!(floats(&after), [65.0, 1.0, 60.0, 3.0, 51.0, 5.0, 38.0, 7.0, 21.0, 9.0, 0.0, 11.0]);
    }
    let rows = counting(&[("layer", 3), ("i", 2)]);
    for layers in [3, 0] {
        let (rows, options) = (rows.slice("layer", ..layers)?, LoopOptions::new().unroll(8));
        let write = |(): &(), row: &NamedArray| Ok(((), row.update_slice([("i", 1)], &scalar(9.0))?));
        let written = scan_with(("layer", layers), &options, &(), &rows, write)?.1;
        assert_eq!(floats(&written), [0.0, 9.0, 2.0, 9.0, 4.0, 9.0][..2 * layers]);
    }
    Ok(())
}

#[test]
fn a_declared_axis_needs_no_leaf() -> Result<()> {
    assert_eq!(floats(&vmap_along(("copy", 2), &scalar(3.0), |x| x * 2.0)?), [6.0, 6.0]);
    let row = counting(&[("i", 2)]);
    assert_fails(vmap_along(("i", 3), &row, |x| x.sin()), ErrorKind::Axis, &["i=3"]);
    assert_fails(scan_with(("i", 3), &LoopOptions::new(), &(), &row, |(), _| Ok(((), ()))), ErrorKind::Axis, &["i=3"]);
    Ok(())
}
