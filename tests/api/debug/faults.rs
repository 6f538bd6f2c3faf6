//! The checks that a switch turns on.

use axtree::debug::{self, Checks, with_checks};
use axtree::nn::{self, Attention, Embedding};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, cond, named_scope, while_loop};

use super::along;
use crate::common::{Lm, array, assert_fails, counting, floats};

fn checked<R: Tree>(x: &NamedArray, f: impl Fn(&NamedArray) -> Result<R> + Send + Sync) -> Result<R> {
    with_checks(Checks::All, || jit(f).call(x))
}

#[track_caller]
fn assert_not_finite<R: std::fmt::Debug>(result: Result<R>, start: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::NotFinite && error.to_string().starts_with(start), "{error:?}");
    assert_eq!(error.location().map(|at| at.file()), Some(file!()));
}

#[test]
fn unused_debugging_leaves_a_program_as_it_was() -> Result<()> {
    let (model, ids) = (eval_shape(|| Ok(Lm::new()))?, array(&[1, 2], [("position", 2)]));
    let text = |is_printing: bool| {
        let step = jit(|model: &mut Lm| {
            let gradient = grad(&*model, |model| model.loss(&ids))?;
            *model = if is_printing { debug::print_gradient("never", &gradient)? } else { gradient };
            Ok(())
        });
        let text = step.lower(&model)?.stablehlo()?;
        Ok::<_, axtree::Error>(
            text.lines().map(|line| line.split(" loc(").next().unwrap().to_owned()).collect::<Vec<_>>(),
        )
    };
    let plain = text(false)?;
    assert_eq!(with_checks(Checks::All, || with_checks(Checks::Off, || text(false)))?, plain);
    assert_eq!(text(true)?.len(), plain.len());
    // The program gives the model's three leaves, and nothing more.
    let returned = plain.iter().rfind(|line| line.contains("return")).unwrap();
    assert_eq!(returned.matches('%').count(), 3, "{returned}");
    assert!(with_checks(Checks::Indices, || text(false))?.len() > plain.len());
    Ok(())
}

#[test]
fn the_first_fault_that_reaches_a_result_is_named_with_its_line() -> Result<()> {
    let line = line!() + 3;
    let run = jit(|x: &mut NamedArray| {
        let harmless = x.gt(0.0)?.where_(x.log(), 0.0)?;
        let overflowing = named_scope("head", || (&*x * 50.0)?.exp())?;
        *x = ((harmless + &overflowing)? - overflowing.sum(..))?;
        Ok(())
    });
    let mut x = (along("i", &[-1.0, 2.0]) + 0.0)?;
    let error = with_checks(Checks::Floats, || run.call(&mut x)).unwrap_err();
    assert_eq!(error.location().unwrap().line(), line);
    assert_not_finite::<()>(
        Err(error),
        "exp: it gave an infinity in f32[i=2], which reached the result, in the scope `head`",
    );
    assert_eq!(floats(&x), [-1.0, 2.0]);

    run.call(&mut x)?;
    assert!(floats(&x)[1].is_nan());
    assert_eq!(run.retrace_reason().unwrap(), "the debug checks changed from Floats to Off");
    assert_not_finite(
        with_checks(Checks::Floats, || run.call(&mut x)),
        "argument 0, f32[i=2], already contained a NaN",
    );
    Ok(())
}

#[test]
fn faults_are_found_eagerly_in_every_float_and_behind_integers() {
    let x = along("i", &[-1.0, 7e4]);
    assert_not_finite(with_checks(Checks::All, || x.sqrt()), "sqrt: it gave a NaN");
    assert_not_finite(with_checks(Checks::All, || &x / 0.0), "div: it gave an infinity");
    assert_not_finite(checked(&x, |x| x.cast(DType::F16)?.cast(DType::F32)), "cast: it gave an infinity in f16");
    assert_not_finite(checked(&x, |x| x.cast(DType::F8E4M3FN)), "cast: it gave a NaN");
    for dtype in [DType::BF16, DType::F64] {
        assert_not_finite(checked(&x, |x| x.cast(dtype)?.log()), "log: it gave a NaN");
    }
    assert_not_finite(checked(&x, |x| x.log()?.argmax("i")? + 1), "log: it gave a NaN");
    assert_not_finite(checked(&x, |x| vmap("i", x, |x| x.rsqrt())), "rsqrt: it gave a NaN in f32[],");
    assert_not_finite(checked(&x, |x| x.log()?.argsort("i")), "log: it gave a NaN");
    // The choice may cover just a part of a function.
    let partly = jit(|x: &NamedArray| x.log()? + with_checks(Checks::Floats, || x.sqrt()));
    assert_not_finite(partly.call(&x), "sqrt: it gave a NaN");
}

#[test]
fn faults_are_found_in_loops_branches_and_backward_passes() {
    let x = along("layer", &[4.0, 0.0, 1.0]);
    let sum_of = |x: &NamedArray, f: fn(&NamedArray) -> Result<NamedArray>| {
        fold("layer", &NamedArray::scalar(0.0f32), x, |sum, x| sum + f(x))
    };
    let result = checked(&x, |x| grad(x, |x| sum_of(x, |x| x.sqrt())));
    assert_not_finite(
        result,
        "sqrt: its gradient gave an infinity in f32[], which reached the result, in iteration 1 of its loop",
    );
    let result = checked(&x, |x| scan("layer", &(), x, |(), x| Ok(((), cond(&x.lt(2.0)?, || x.log(), || x.abs())?))));
    assert_not_finite(result, "log: it gave an infinity in f32[], which reached the result, in iteration 1");
    let result = checked(&x, |x| while_loop(x, |x| x.is_finite()?.all(..), |x| x.square()));
    assert_not_finite(result, "square: it gave an infinity in f32[layer=3], which reached the result, in iteration 5");
    // The value is finite, but the gradient multiplies the NaN by zero.
    let result = checked(&(x - 1.0).unwrap(), |x| grad(x, |x| x.gt(0.0)?.where_(x.sqrt(), 0.0)?.sum(..)));
    assert_not_finite(result, "sqrt: it gave a NaN");
}

#[test]
fn masks_and_padding_raise_no_alarm() -> Result<()> {
    let (model, targets) = (Lm::new(), array(&[1, -100], [("position", 2)]));
    let x = counting(&[("position", 2), ("vocab", 3)]);
    let loss = |x: &NamedArray| {
        let masked = x.lt(5.0)?.where_(x, f64::NEG_INFINITY)?;
        let losses = targets.ge(0)?.where_(nn::cross_entropy(&masked, "vocab", &targets), 0.0)?;
        let keys = x.take("vocab", 0)?.broadcast([("key", 128)])?.rename("position", "d")?;
        let queries = keys.rename("key", "query")?;
        let attended = Attention::new("key", "d").causal("query").apply(&queries, &keys, &keys)?;
        (losses.sum(..)? + attended.mean(..))? + model.loss(&targets.maximum(0)?)
    };
    let everything = |x: &NamedArray| Ok((value_and_grad(x, loss)?, x.gt(1.0)?.where_(x, f64::NEG_INFINITY)?));
    assert_close(&checked(&x, everything)?, &jit(everything).call(&x)?, Tolerance::default());
    Ok(())
}

#[test]
fn an_index_out_of_range_is_named_with_its_axis() -> Result<()> {
    let (table, ids) = (counting(&[("vocab", 3), ("embed", 2)]), array(&[0, 3, -1], [("position", 3)]));
    let fails =
        |result: Result<NamedArray>, text: &str| assert_fails(result, ErrorKind::InvalidArgument, &[text, file!()]);
    let (embedding, two) = (Embedding::new(table.clone(), "vocab")?, NamedArray::scalar(2));
    fails(
        checked(&ids, |ids| embedding.forward(ids)),
        "Embedding: index 3 is out of range for vocab=3, at [position=1]",
    );
    with_checks(Checks::Indices, || {
        fails(ids.take("position", NamedArray::scalar(-1)), "take: index -1 is out of range for position=3");
        fails(table.scatter_add("vocab", &ids, 1.0), "scatter_add: index 3 is out of range");
        fails(table.dynamic_slice([(("vocab", 2), &two)]), "dynamic_slice: 2..4 is out of range for vocab=3");
        fails(table.update_slice([("embed", &two)], &NamedArray::scalar(0.0f32)), "update_slice: index 2 is out");
        let logits = counting(&[("position", 3), ("vocab", 3)]);
        fails(nn::cross_entropy(&logits, "vocab", &ids), "cross_entropy: index 3 is out of range for vocab=3");
        table.dynamic_slice([(("vocab", 1), &two)])
    })?;
    assert!(floats(&embedding.forward(&ids)?)[2].is_nan());
    Ok(())
}
