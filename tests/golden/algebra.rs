use axtree::linalg::{self, Triangle};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};
use serde_json::Value;

use crate::cases::*;

type Arrays = Vec<NamedArray>;

fn list(value: &Value) -> Arrays {
    items(value).iter().map(array).collect()
}

fn dtype(name: &Value) -> DType {
    use DType::{BF16, F8E4M3FN, F8E5M2, F16, F32, I8, I32};
    [I8, I32, BF16, F16, F32, F8E4M3FN, F8E5M2].into_iter().find(|dtype| dtype.to_string() == text(name)).unwrap()
}

fn decompose(op: &str, inputs: &Arrays) -> Result<Arrays> {
    let a = &inputs[0];
    Ok(match op {
        "cholesky" => vec![linalg::cholesky(a, "i", "j")?],
        "solve_lower" => vec![linalg::solve_triangular(a, "i", "j", Triangle::Lower, &inputs[1])?],
        "solve_upper" => vec![linalg::solve_triangular(a, "i", "j", Triangle::Upper, &inputs[1])?],
        "qr" => <[_; 2]>::from(linalg::qr(a, "i", "j", "k")?).into(),
        "eigh" => {
            // Times its own first entry, a vector loses its arbitrary sign.
            let (values, vectors) = linalg::eigh(a, "i", "j")?;
            vec![values, (&vectors * vectors.take("i", 0))?]
        }
        other => panic!("unknown op {other}"),
    })
}

fn total(arrays: &Arrays, term: fn(&NamedArray) -> Result<NamedArray>) -> Result<NamedArray> {
    arrays.iter().try_fold(NamedArray::scalar(0.0f32), |total, array| total + term(array)?.sum(..))
}

#[test]
#[ignore = "slow"]
fn decompositions_and_their_first_two_gradients_are_those_of_jax() {
    each("algebra", "decompositions", |case| {
        let op = text(&case["op"]);
        let slopes = |inputs: &Arrays| grad(inputs, |inputs| total(&decompose(op, inputs)?, NamedArray::sin));
        let everything = jit(|inputs: &Arrays| {
            let second = grad(inputs, |inputs| total(&slopes(inputs)?, NamedArray::square)? / 16.0)?;
            Ok([decompose(op, inputs)?, slopes(inputs)?, second])
        });
        let expected = ["results", "gradient", "second_gradient"].map(|name| list(&case[name]));
        assert_matches(&everything.call(&list(&case["inputs"]))?, &expected, Tolerance::default());
        Ok(())
    });
}

#[test]
fn products_in_a_wider_dtype_and_their_gradients_are_those_of_jax() {
    each("algebra", "products", |case| {
        let (inputs, [left, right, result]) = (list(&case["inputs"]), [0, 1, 2].map(|at| dtype(&case["dtypes"][at])));
        let multiply = |inputs: &Arrays| inputs[0].cast(left)?.dot_as(&inputs[1].cast(right)?, "j", result);
        assert_matches(&multiply(&inputs)?, &array(&case["result"]), Tolerance::EXACT);
        if let Some(expected) = case.get("gradient") {
            let slopes = grad(&inputs, |inputs| multiply(inputs)?.square()?.sum(..)? / 64.0)?;
            assert_matches(&slopes, &list(expected), Tolerance::EXACT);
        }
        Ok(())
    });
}

#[test]
fn arrays_and_host_numbers_round_to_8_bit_floats_as_in_jax() {
    each("algebra", "roundings", |case| {
        let (dtype, input, expected) = (dtype(&case["name"]), array(&case["input"]), array(&case["result"]));
        let rounded = input.cast(dtype)?;
        assert_close(&rounded.cast(DType::F32)?, &expected, Tolerance::EXACT);
        assert_close(&input.cast(DType::F64)?.cast(dtype)?, &rounded, Tolerance::EXACT);

        for (value, expected) in input.to_vec::<f32>()?.into_iter().zip(expected.to_vec::<f32>()?) {
            match NamedArray::full((), dtype, value) {
                Ok(scalar) => assert_eq!(scalar.to_string(), format!("{dtype}[] {expected:?}"), "{value}"),
                Err(error) => assert!(expected.is_nan() && !value.is_nan(), "{error}"),
            }
        }
        Ok(())
    });
}
