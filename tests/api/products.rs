//! The result dtype and the precision of products.

use axtree::nn::{Attention, Embedding, Linear};
use axtree::prelude::*;
use axtree::{ErrorKind, Precision, Tolerance, WindowOptions, assert_close, remat, with_precision};

use crate::common::{array, assert_fails, floats};

/// The precision of each product in a program's text.
fn precisions(text: &str) -> Vec<&str> {
    text.split("precision_config = [#stablehlo<precision ").skip(1).filter_map(|rest| rest.split('>').next()).collect()
}

#[test]
fn a_wider_dtype_keeps_what_the_operands_own_would_lose() -> Result<()> {
    let bytes = array(&[-128i8, 127, -128], [("k", 3)]);
    assert_eq!(bytes.dot_as(&bytes, "k", DType::I32)?.item::<i32>()?, 2 * 128 * 128 + 127 * 127);
    let unsigned = array(&[255u8, 255], [("k", 2)]);
    assert_eq!(unsigned.dot_as(&unsigned, "k", DType::I32)?.item::<i32>()?, 2 * 255 * 255);
    // `j` is summed before the product, and must not wrap either.
    let other = array(&[100i8, 100], [("j", 2)]);
    assert_eq!(bytes.dot_as(&other, .., DType::I64)?.item::<i64>()?, -129 * 200);

    let x = array(&[4096.0f32, 1.0], [("k", 2)]);
    let narrow = array(&[16.0f32, 1.0], [("k", 2)]).cast(DType::BF16)?;
    assert_eq!(narrow.dot_as(&narrow, "k", DType::F32)?.item::<f32>()?, 257.0);
    for x in [x.cast(DType::BF16)?, x] {
        assert_eq!(x.dot_as(&x, "k", DType::F64)?.item::<f64>()?, 4096.0 * 4096.0 + 1.0);
    }
    Ok(())
}

#[test]
fn a_large_product_of_narrow_floats_is_that_of_their_casts() -> Result<()> {
    let whole = |seed, axes: [(&str, usize); 2]| random::randint(&Key::new(seed), axes, -7..8)?.cast(DType::F32);
    let (a, b) = (whole(0, [("m", 64), ("k", 256)])?, whole(1, [("n", 64), ("k", 256)])?);
    let products = jit(|a: &NamedArray, b: &NamedArray| {
        let pairs = [(DType::BF16, DType::BF16), (DType::F8E4M3FN, DType::F8E5M2)];
        pairs.iter().map(|&(left, right)| a.cast(left)?.dot_as(&b.cast(right)?, "k", DType::F32)).collect()
    });
    let products: Vec<NamedArray> = products.call(&a, &b)?;
    assert_close(&products, &vec![a.dot(&b, "k")?; 2], Tolerance::EXACT);
    Ok(())
}

#[test]
fn narrow_operands_reach_an_accelerator_as_they_are() -> Result<()> {
    use DType::{BF16, F8E4M3FN, F8E5M2, F32, I8, I32};
    for (left, right, result, types) in [
        (I8, I8, I32, "(tensor<2xi8>, tensor<2xi8>) -> (tensor<i32>)"),
        (BF16, BF16, F32, "(tensor<2xbf16>, tensor<2xbf16>) -> (tensor<f32>)"),
        (F8E4M3FN, F8E5M2, F32, "(tensor<2xf8E4M3FN>, tensor<2xf8E5M2>) -> (tensor<f32>)"),
    ] {
        let (a, b) = (NamedArray::placeholder([("k", 2)], left)?, NamedArray::placeholder([("k", 2)], right)?);
        let text = jit(|a: &NamedArray, b: &NamedArray| a.dot_as(b, "k", result)).lower(&a, &b)?.stablehlo()?;
        assert!(text.contains(types) && !text.contains("convert"), "{text}");
    }
    Ok(())
}

#[test]
fn the_gradient_of_a_wider_product_has_its_operands_dtype() -> Result<()> {
    let x = array(&[1.0f32, 2.0], [("k", 2)]).cast(DType::BF16)?;
    let w = array(&[3.0f32, -4.0], [("k", 2)]).cast(DType::BF16)?;
    let slope = grad(&x, |x| x.dot_as(&w, "k", DType::F32)?.square())?;
    assert_eq!((slope.dtype(), floats(&slope.cast(DType::F32)?)), (DType::BF16, vec![-30.0, 40.0]));
    Ok(())
}

#[test]
fn a_result_dtype_that_cannot_hold_the_operands_is_refused() -> Result<()> {
    use DType::{BF16, Bool, F8E4M3FN, F8E5M2, F16, F32, I8, I32, U8, U32};
    let x = |dtype| NamedArray::placeholder([("k", 2)], dtype);
    for (from, to) in [(F32, BF16), (F16, BF16), (I8, U32), (U8, I8), (I8, F32), (BF16, I32), (I8, Bool)] {
        assert_fails(x(from)?.dot_as(&x(from)?, "k", to), ErrorKind::DType, &["dot_as", &format!("not {to}")]);
    }
    assert_fails(x(BF16)?.dot_as(&x(F16)?, "k", F32), ErrorKind::DType, &["differ in dtype"]);
    assert_fails(x(BF16)?.dot(&x(F32)?.rename("k", "j")?, ..), ErrorKind::DType, &["differ in dtype"]);
    assert_fails(x(F8E4M3FN)?.dot(&x(F8E5M2)?, "k"), ErrorKind::DType, &["differ in dtype"]);
    Ok(())
}

type Layers = (Embedding, Stacked<Linear>);

fn loss((table, layers): &Layers) -> Result<NamedArray> {
    let x = table.forward(&NamedArray::arange(("position", 3), DType::I32)?)?;
    let x = layers.fold(&x, |x, layer| remat(|| layer.forward(x)?.tanh()))?;
    let past = x.rename("position", "key")?;
    let x = Attention::new("key", "embed").apply(&x, &past, &past)?;
    vmap("position", &x, |x| table.unembed(x))?.square()?.sum(..)
}

#[test]
fn a_precision_reaches_the_products_of_layers_and_of_their_gradients() -> Result<()> {
    let (key, embed) = (Key::new(0), Axis::new("embed", 4));
    let layer = |key: &Key| Linear::init([embed], [embed], key);
    let model =
        eval_shape(|| Ok((Embedding::init(("vocab", 5), embed, &key)?, Stacked::init(("layer", 2), &key, layer)?)))?;
    let step = jit(|model: &Layers| grad(model, loss));
    let full = step.lower(&model)?.stablehlo()?;
    let count = precisions(&full).len();
    assert!(count >= 12 && precisions(&full) == vec!["HIGHEST"; count], "{full}");

    let around_the_call = with_precision(Precision::High, || step.lower(&model))?;
    assert_eq!(precisions(&around_the_call.stablehlo()?), vec!["HIGH"; count]);
    // The backward steps are made after this closure has returned.
    let inside = jit(|model: &Layers| grad(model, |model| with_precision(Precision::Fast, || loss(model))));
    assert_eq!(precisions(&inside.lower(&model)?.stablehlo()?), vec!["DEFAULT"; count]);
    Ok(())
}

#[test]
fn a_precision_reaches_convolutions_and_their_gradients() -> Result<()> {
    let x = NamedArray::placeholder([("time", 9), ("in", 2)], DType::F32)?;
    let kernel = NamedArray::placeholder([("time", 3), ("in", 2), ("out", 4)], DType::F32)?;
    let loss = |[x, kernel]: &[NamedArray; 2]| {
        let options = WindowOptions::new().stride(2);
        x.conv(kernel, "time", "in", &options)?.conv_transpose(kernel, "time", "out", &options)?.square()?.sum(..)
    };
    for (precision, name) in [(Precision::Full, "HIGHEST"), (Precision::Fast, "DEFAULT")] {
        let slopes = jit(|inputs: &[NamedArray; 2]| grad(inputs, |inputs| with_precision(precision, || loss(inputs))));
        let text = slopes.lower(&[x.clone(), kernel.clone()])?.stablehlo()?;
        assert_eq!(precisions(&text), [name; 6]);
    }
    Ok(())
}

#[test]
fn the_innermost_precision_wins_and_ends_with_its_closure() -> Result<()> {
    let x = NamedArray::placeholder([("k", 2)], DType::F32)?;
    let products = jit(|x: &NamedArray| {
        let exact = with_precision(Precision::Full, || x.dot(x, "k"))?;
        assert!(std::panic::catch_unwind(|| with_precision(Precision::High, || panic!("on purpose"))).is_err());
        Ok((exact, x.dot(x, "k")?))
    });
    let text = with_precision(Precision::Fast, || products.lower(&x))?.stablehlo()?;
    assert_eq!(precisions(&text), ["HIGHEST", "DEFAULT"]);
    Ok(())
}

#[test]
fn a_function_is_traced_once_for_each_precision() -> Result<()> {
    let (square, x) = (jit(|x: &NamedArray| x.dot(x, "k")), array(&[3.0f32, 4.0], [("k", 2)]));
    for precision in [Precision::Full, Precision::Fast, Precision::Full, Precision::Fast] {
        assert_eq!(with_precision(precision, || square.call(&x))?.item::<f32>()?, 25.0);
    }
    assert_eq!(
        (square.traces(), square.retrace_reason().unwrap().as_str()),
        (2, "the precision changed from Full to Fast")
    );
    Ok(())
}
