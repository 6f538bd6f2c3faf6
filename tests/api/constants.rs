//! A value that `jit` writes into its program gives what the same value gives as an argument.

use axtree::prelude::*;
use axtree::{Element, bf16, f16};

type Operation = fn(&NamedArray, &NamedArray) -> Result<NamedArray>;

/// `operation` of each pair: on arrays, and in `jit` with either or both of a pair constant.
fn in_every_way<T: Element>(operation: Operation, pairs: &[(T, T)]) -> Result<Vec<NamedArray>> {
    let scalars: Vec<_> = pairs.iter().map(|&(a, b)| (NamedArray::scalar(a), NamedArray::scalar(b))).collect();
    let with_constants = jit(|arguments: &Vec<(NamedArray, NamedArray)>| {
        let way = |(left, right): (&Vec<(NamedArray, _)>, &Vec<(_, NamedArray)>)| {
            let results = left.iter().zip(right).map(|((a, _), (_, b))| operation(a, b));
            NamedArray::stack("pair", &results.collect::<Result<Vec<_>>>()?)
        };
        [(&scalars, &scalars), (&scalars, arguments), (arguments, &scalars)].into_iter().map(way).collect()
    });
    let mut results: Vec<NamedArray> = with_constants.call(&scalars)?;
    let (left, right): (Vec<T>, Vec<T>) = pairs.iter().copied().unzip();
    let axes = [("pair", pairs.len())];
    results.push(operation(&NamedArray::from_slice(&left, axes)?, &NamedArray::from_slice(&right, axes)?)?);
    Ok(results)
}

/// Each case is two operands and their result. Results are compared as text, so that NaN equals NaN.
#[track_caller]
fn assert_gives<T: Element, R: Element + std::fmt::Debug>(operation: Operation, cases: &[(T, T, R)]) {
    let (pairs, expected): (Vec<_>, Vec<R>) = cases.iter().map(|&(a, b, result)| ((a, b), result)).unzip();
    for (way, results) in in_every_way(operation, &pairs).unwrap().iter().enumerate() {
        assert_eq!(format!("{:?}", results.to_vec::<R>().unwrap()), format!("{expected:?}"), "in way {way}");
    }
}

#[test]
fn integers_are_compared_with_their_sign() {
    assert_gives(|a, b| a.lt(b), &[(-1, 0, true), (0, -1, false), (i32::MIN, i32::MAX, true)]);
    assert_gives(|a, b| a.ge(b), &[(-1i8, 0, false), (1, -128, true)]);
    assert_gives(|a, b| a.gt(b), &[(u64::MAX, 0, true), (1, 1 << 63, false)]);
    assert_gives(|a, b| a.le(b), &[(false, true, true), (true, false, false)]);
}

#[test]
fn negative_and_large_powers_of_integers_are_exact() {
    let wrapped = 3i32.wrapping_pow(100);
    assert_gives(|a, b| a.pow(b), &[(2, -1, 0), (1, -1, 1), (-1, -3, -1), (0, -1, 0), (0, 0, 1), (3, 100, wrapped)]);
}

#[test]
fn integer_division_is_defined_for_every_divisor() {
    let (divide, remainder): (Operation, Operation) = (|a, b| a / b, |a, b| a % b);
    assert_gives(divide, &[(7, 0, -1), (0, 0, -1), (i32::MIN, -1, i32::MIN), (7, -1, -7), (-7, 2, -3)]);
    assert_gives(remainder, &[(7, 0, 7), (-7, 0, -7), (i32::MIN, -1, 0), (-7, 2, -1)]);
    assert_gives(divide, &[(i64::MIN, -1, i64::MIN), (7, 0, -1)]);
    assert_gives(remainder, &[(i64::MIN, -1, 0i64), (7, 0, 7)]);
    assert_gives(divide, &[(7u8, 0, u8::MAX), (7, 255, 0), (255, 255, 1u8)]);
    assert_gives(remainder, &[(7u64, 0, 7), (7, u64::MAX, 7u64)]);
}

#[test]
fn maximum_minimum_and_clip_keep_a_nan() {
    fn check<T: Element + std::fmt::Debug>(nan: T, one: T) {
        let operations: [Operation; 5] = [
            |a, b| a.maximum(b),
            |a, b| a.minimum(b),
            |a, b| a.clip(b, 2.0),
            |a, b| a.clip(-2.0, b),
            |a, b| NamedArray::stack("both", [a, b])?.max("both"),
        ];
        for operation in operations {
            assert_gives(operation, &[(nan, one, nan), (one, nan, nan), (one, one, one)]);
        }
    }
    check(f32::NAN, 1.0);
    check(-f64::NAN, 1.0);
    check(bf16::NAN, bf16::ONE);
    check(f16::NAN, f16::ONE);
}

#[test]
fn zero_and_nan_have_no_sign() {
    let sign: Operation = |a, _| a.sign();
    assert_gives(sign, &[(f32::NAN, 0.0, f32::NAN), (-f32::NAN, 0.0, f32::NAN), (-0.0, 0.0, -0.0), (-3.0, 0.0, -1.0)]);
}

#[test]
fn any_and_all_read_every_element() {
    let cases = |results: [bool; 2]| [(false, true, results[0]), (true, false, results[1])];
    assert_gives(|a, b| NamedArray::stack("both", [a, b])?.any("both"), &cases([true, true]));
    assert_gives(|a, b| NamedArray::stack("both", [a, b])?.all("both"), &cases([false, false]));
}

#[test]
fn a_constant_table_keeps_its_order_through_transposes() -> Result<()> {
    let table = |values: Vec<NamedArray>, axes: &[(&str, usize)]| {
        NamedArray::stack("all", &values)?.unflatten_axis("all", axes)
    };
    let losses = || {
        let logits = table(
            (0..24).map(|i| NamedArray::scalar((i * i % 7) as f32)).collect(),
            &[("a", 4), ("b", 3), ("class", 2)],
        )?;
        let targets = table((0..12).map(|i| NamedArray::scalar(i % 5 % 3)).collect(), &[("b", 3), ("a", 4)])?;
        let losses = axtree::nn::cross_entropy(&logits, "class", &targets)?;
        losses.is_nan()?.where_(-1.0, &losses)
    };
    axtree::assert_close(&jit(losses).call()?, &losses()?, axtree::Tolerance::new(1e-5, 1e-5));
    Ok(())
}

#[test]
fn f16_is_divided_by_a_number_whose_reciprocal_it_cannot_hold() {
    let tiny = f16::from_f32(1.0 / 131072.0);
    assert_gives(|a, b| a / b, &[(f16::ZERO, tiny, f16::ZERO), (tiny, tiny, f16::ONE)]);
}

#[test]
fn powers_keep_their_special_values_beside_exp_and_log() {
    const INF: f32 = f32::INFINITY;
    assert_gives(|a, b| a.pow(b)?.log(), &[(-2.0f32, 0.5, f32::NAN), (-2.0, 3.0, f32::NAN), (0.0, 0.0, 0.0)]);
    assert_gives(|a, b| a.exp()?.pow(b), &[(-INF, 0.0, 1.0f32), (0.0, INF, 1.0)]);
}
