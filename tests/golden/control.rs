//! The functions of `tests/peers/golden_control.py`.

use axtree::prelude::*;
use axtree::{LoopOptions, RematPolicy, Tolerance, cond, custom_vjp, jvp, scan_with, switch, vjp, while_loop};

use crate::cases::*;

type Inputs = [NamedArray; 2];

fn branch([row, w]: &Inputs) -> Result<NamedArray> {
    let first = row.take("i", 0)?;
    cond(&first.gt(0.0)?, || first.sqrt() * w * row, || (-&first)?.log()? + w.sin())
}

fn choose([row, w]: &Inputs) -> Result<NamedArray> {
    switch(&(row.take("i", 1)? * 2.0)?.floor()?.cast(DType::I32)?, 3, |branch| match branch {
        0 => row + w,
        1 => row * w,
        _ => w.exp(),
    })
}

fn grow([row, w]: &Inputs) -> Result<NamedArray> {
    while_loop(row, |h| h.dot(h, "i")?.lt(50.0), |h| h * (w.square()? + 1.5))
}

fn clipped_product(x: &Inputs) -> Result<NamedArray> {
    let backward =
        |[row, w]: &Inputs, slope: &NamedArray| Ok([(slope * w)?.clip(-0.3, 0.3)?, (slope * row)?.clip(-0.3, 0.3)?]);
    custom_vjp(x, |x| Ok(((&x[0] * &x[1])?, x.clone())), backward)
}

fn backwards([x, w]: &Inputs) -> Result<NamedArray> {
    let options = LoopOptions::new().reverse().unroll(2).remat(RematPolicy::KeepProducts);
    let step = |h: &NamedArray, row: &NamedArray| Ok(((h * row.dot(h, "i"))?.tanh()?, (h * row)?));
    let (last, steps) = scan_with(x.axis("batch")?, &options, w, x, step)?;
    steps + last
}

fn gradient(x: &Inputs, f: impl Fn(&Inputs) -> Result<NamedArray>) -> Result<Vec<NamedArray>> {
    Ok(grad(x, |x| f(x)?.sin()?.sum(..))?.into())
}

#[test]
fn control_flow_and_derivatives_are_those_of_jax() {
    let x: Inputs = [0, 1].map(|index| array(&file("control")["inputs"][index]));
    each("control", "cases", |case| {
        let name = text(&case["name"]);
        let (function, transform) = name.split_once('_').unwrap_or((name, "value"));
        let f = |x: &Inputs| match function {
            "cond" => vmap("batch", x, branch),
            "switch" => vmap("batch", x, choose),
            "while" => vmap("batch", x, grow),
            "custom" => vmap("batch", x, clipped_product),
            _ => backwards(x),
        };
        let direction = [x[0].cos()?, x[1].square()?];
        let results = match transform {
            "value" => vec![f(&x)?],
            "gradient" => gradient(&x, f)?,
            "tangent" => vec![jvp(&x, &direction, f)?.1],
            "pullback" => vjp(&x, f).and_then(|(y, pullback)| pullback.call(&y))?.into(),
            _ => jvp(&x, &direction, |x| gradient(x, f))?.1,
        };
        assert_matches(&results, &items(&case["results"]).iter().map(array).collect(), Tolerance::new(1e-5, 1e-4));
        Ok(())
    });
}
