//! Fused attention, by the CPU's kernel and in its portable form, against the formula with an explicit mask.

use axtree::__private::fused_stablehlo;
use axtree::nn::{Attention, causal_mask};
use axtree::prelude::*;
use axtree::{Chain, ErrorKind, RematPolicy, Tolerance, assert_close, cast_floats, jvp, remat_with};

use crate::common::{array, assert_fails, floats};

type Qkv = [NamedArray; 3];

/// Two sequences with four heads on two, whose values are wider than their keys.
fn operands(queries: usize, keys: usize) -> Result<Qkv> {
    let axes = [
        [("batch", 2), ("position", queries), ("head", 4), ("d", 12)],
        [("batch", 2), ("key", keys), ("kv_head", 2), ("d", 12)],
        [("kv_head", 2), ("key", keys), ("batch", 2), ("e", 20)],
    ];
    let make = || Ok([0, 1, 2].map(|seed| random::normal(&Key::new(seed), axes[seed as usize], DType::F64).unwrap()));
    jit(make).call()
}

/// A setting, and where it lets query `i` of sequence `b` see key `j`.
struct Case(fn(Attention, &Qkv) -> Result<Attention>, fn(i32, i32, i32) -> bool);

fn per_sequence(values: [i32; 2]) -> NamedArray {
    array(&values, [("batch", 2)])
}

fn explicit_mask([query, key, _]: &Qkv, sees: fn(i32, i32, i32) -> bool) -> Result<NamedArray> {
    let axes = [query.axis("batch")?, query.axis("position")?, key.axis("key")?];
    let [_, queries, keys] = axes.map(|axis| axis.size() as i32);
    let flags: Vec<bool> =
        (0..2 * queries * keys).map(|n| sees(n / keys / queries, n / keys % queries, n % keys)).collect();
    NamedArray::from_slice(&flags, axes)
}

const PATTERN: fn(i32, i32, i32) -> bool = |b, i, j| (i + 2 * j + b) % 7 < 5 && i % 50 != 3 && !(100..200).contains(&j);

const CASES: [Case; 5] = [
    Case(|attention, _| Ok(attention), |_, _, _| true),
    Case(|attention, _| Ok(attention.causal("position").window(70)), |_, i, j| j <= i && i - j < 70),
    Case(
        |attention, _| {
            Ok(attention
                .causal("position")
                .query_offset(&per_sequence([-5, 90]))
                .window(130)
                .key_lengths(&per_sequence([9999, 300])))
        },
        |b, i, j| (0..130).contains(&(i + [-5, 90][b as usize] - j)) && (b == 0 || j < 300),
    ),
    Case(
        |attention, x| Ok(attention.mask(&explicit_mask(x, PATTERN)?).key_lengths(&per_sequence([250, 0]))),
        |b, i, j| PATTERN(b, i, j) && b == 0 && j < 250,
    ),
    Case(
        |attention, [query, key, _]| {
            let positions = NamedArray::arange(query.axis("position")?, DType::I32).add(17)?;
            Ok(attention.mask(&causal_mask(&positions, key.axis("key")?)?))
        },
        |_, i, j| j <= i + 17,
    ),
];

fn fused(case: &Case, x: &Qkv) -> Result<NamedArray> {
    case.0(Attention::new("key", "d").grouped("head", "kv_head"), x)?.apply(&x[0], &x[1], &x[2])
}

fn by_formula(mask: &NamedArray, [query, key, value]: &Qkv) -> Result<NamedArray> {
    let query = query.unflatten_axis("head", [("kv_head", 2), ("group", 2)])?;
    let weights = query.dot(key, "d").div(12f64.sqrt()).exp().mul(mask.cast(query.dtype()))?;
    let total = weights.sum("key")?;
    weights.div(total.eq(0)?.where_(1, &total)).dot(value, "key").flatten_axes(["kv_head", "group"], "head")
}

/// The result, and the gradient of a function of it.
fn with_gradient(x: &Qkv, f: impl Fn(&Qkv) -> Result<NamedArray>) -> Result<(NamedArray, Qkv)> {
    let ((_, out), gradient) =
        axtree::value_and_grad_with_aux(x, |x| f(x).and_then(|out| Ok((out.sin().sum(..)?, out))))?;
    Ok((out, gradient))
}

#[test]
#[ignore = "slow"]
fn every_kind_of_mask_gives_the_formulas_values_and_gradients() -> Result<()> {
    // More than one tile each way, and sizes that no tile divides.
    let x = operands(531, 1031)?;
    let reference = jit(|x: &Qkv, mask: &NamedArray| with_gradient(x, |x| by_formula(mask, x)));
    for case in &CASES {
        let expected = reference.call(&x, &explicit_mask(&x, case.1)?)?;
        // f64 has no kernel, so it takes the portable form.
        for (dtype, tolerance, has_kernel) in [(DType::F32, 1e-4, true), (DType::F64, 1e-10, false)] {
            let run =
                jit(|x: &Qkv| cast_floats(&with_gradient(&cast_floats(x, dtype)?, |x| fused(case, x))?, DType::F64));
            assert_eq!(fused_stablehlo(&run.lower(&x)?, "cpu")?.contains("axtree_attention_backward"), has_kernel);
            assert_close(&run.call(&x)?, &expected, Tolerance::new(tolerance, tolerance));
        }
    }
    Ok(())
}

#[test]
fn bf16_is_close_at_any_length() -> Result<()> {
    for (queries, keys) in [(1, 140), (150, 150)] {
        let compare = jit(|narrow: &Qkv| {
            let wide = cast_floats(narrow, DType::F32)?;
            let expected = with_gradient(&wide, |x| by_formula(&explicit_mask(x, CASES[2].1)?, x))?;
            Ok((cast_floats(&with_gradient(narrow, |x| fused(&CASES[2], x))?, DType::F32)?, expected))
        });
        let (found, expected) = compare.call(&cast_floats(&operands(queries, keys)?, DType::BF16)?)?;
        assert_close(&found, &expected, Tolerance::new(0.06, 0.03));
    }
    Ok(())
}

#[test]
fn vmap_remat_and_higher_derivatives_go_through_it() -> Result<()> {
    let (lengths, sees) = (per_sequence([100, 131]), |b, i, j| j <= i && j < [100, 131][b as usize]);
    let mapped = |x: &Qkv| {
        vmap("batch", &(x.clone(), lengths.clone()), |([query, key, value], length)| {
            let attention =
                Attention::new("key", "d").grouped("head", "kv_head").causal("position").key_lengths(length);
            remat_with(RematPolicy::KeepProducts, || attention.apply(query, key, value))
        })
    };
    let compare = jit(|x: &Qkv| {
        let (direction, mask) = (tree_map(x, NamedArray::cos)?, explicit_mask(x, sees)?);
        let derivatives = |f: &dyn Fn(&Qkv) -> Result<NamedArray>| jvp(x, &direction, |x| with_gradient(x, f));
        Ok((derivatives(&mapped)?, derivatives(&|x| by_formula(&mask, x))?))
    });
    let (found, expected) = compare.call(&cast_floats(&operands(140, 140)?, DType::F32)?)?;
    assert_close(&found, &expected, Tolerance::new(2e-4, 2e-4));
    Ok(())
}

#[test]
fn no_array_of_a_long_attention_is_quadratic() -> Result<()> {
    let x = NamedArray::placeholder([("position", 32768), ("head", 2), ("d", 64)], DType::F32)?;
    let released = |x: &NamedArray| {
        let keys = x.rename("position", "key")?;
        let mask = causal_mask(&NamedArray::arange(x.axis("position")?, DType::I32)?, keys.axis("key")?)?;
        axtree::remat(|| Attention::new("key", "d").mask(&mask).apply(x, &keys, &keys)).sum(..)
    };
    let lowered = jit(|x: &NamedArray| grad(x, released)).lower(&x)?;
    for text in [lowered.stablehlo()?, fused_stablehlo(&lowered, "cpu")?] {
        let elements = |ty: &str| ty.split('x').map_while(|size| size.parse::<usize>().ok()).product::<usize>();
        assert_eq!(text.split("tensor<").skip(1).map(elements).max(), Some(x.size()));
    }
    Ok(())
}

#[test]
fn short_sequences_take_the_same_settings() -> Result<()> {
    // With equal scores, a query gets the mean of the values that it sees.
    let (query, key) = (
        NamedArray::zeros([("position", 2), ("d", 1)], DType::F32)?,
        NamedArray::zeros([("key", 5), ("d", 1)], DType::F32)?,
    );
    let (value, causal) = (NamedArray::arange(("key", 5), DType::F32)?, Attention::new("key", "d").causal("position"));
    let attend = |attention: Attention| attention.apply(&query, &key, &value);
    let (two, one) = (NamedArray::scalar(2u8), NamedArray::scalar(1));
    assert_eq!(floats(&attend(causal.clone())?), [0.0, 0.5]);
    assert_eq!(floats(&attend(causal.clone().query_offset(&two).window(2))?), [1.5, 2.5]);
    assert_eq!(floats(&attend(causal.clone().query_offset(&two).window(2).key_lengths(&two))?), [1.0, 0.0]);

    assert_fails(attend(Attention::new("key", "d").window(2)), ErrorKind::InvalidArgument, &["need `causal`"]);
    assert_fails(attend(causal.clone().window(0)), ErrorKind::InvalidArgument, &["at least one key"]);
    assert_fails(attend(causal.clone().causal("key")), ErrorKind::Axis, &["`causal`", "not `key`"]);
    assert_fails(
        attend(causal.clone().query_offset(&one.cast(DType::F32)?)),
        ErrorKind::DType,
        &["offset", "integers"],
    );
    assert_fails(attend(causal.key_lengths(&per_sequence([1, 1]))), ErrorKind::Axis, &["key lengths", "batch=2"]);
    Ok(())
}
