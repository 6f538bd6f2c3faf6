//! Linear algebra at its edges. The golden tests hold its values and gradients to JAX's.

use axtree::linalg::Triangle::{Lower, Upper};
use axtree::linalg::{cholesky, eigh, qr, solve_triangular};
use axtree::prelude::*;
use axtree::{ErrorKind, Precision, Tolerance, assert_close, cast_floats, with_precision};

use crate::common::{array, assert_fails, floats};

fn identity(rows: &str, columns: &str, size: usize, dtype: DType) -> Result<NamedArray> {
    NamedArray::arange((rows, size), DType::I32)?.one_hot((columns, size), dtype)
}

/// `x xᵀ`, along `i` and `j`.
fn gram(x: &NamedArray, summed: &str) -> Result<NamedArray> {
    x.dot(&x.rename("i", "j")?, summed)
}

/// The results of all four functions for a square matrix along `i` and `j`.
fn everything(a: &NamedArray) -> Result<Vec<NamedArray>> {
    let ((q, r), (values, vectors)) = (qr(a, "i", "j", "k")?, eigh(a, "i", "j")?);
    Ok(vec![cholesky(a, "i", "j")?, solve_triangular(a, "i", "j", Lower, &a.sum("j")?)?, q, r, values, vectors])
}

#[test]
#[ignore = "slow"]
fn factors_multiply_back_to_a_matrix_larger_than_the_blocks_of_xla() -> Result<()> {
    const SIZE: usize = 131;
    for (dtype, tolerance) in [(DType::F64, 1e-11), (DType::F32, 2e-4)] {
        let pairs = jit(|key: &Key| {
            let tall = (random::normal(key, [("i", SIZE), ("sample", 300)], dtype)? / 300f64.sqrt())?;
            let (a, b) = (gram(&tall, "sample")?, tall.slice("sample", ..2)?);
            let l = cholesky(&a, "i", "j")?.rename("j", "k")?;
            let ((q, r), (values, vectors)) = (qr(&tall, "sample", "i", "j")?, eigh(&a, "i", "j")?);
            let vectors = vectors.rename("j", "k")?;
            let scaled = (&vectors * values.rename("j", "k"))?;
            let actual = vec![
                gram(&l, "k")?,
                solve_triangular(&l, "i", "k", Lower, &b)?.dot(&l, "k")?,
                q.dot(&r, "j")?,
                gram(&q.rename("j", "i")?, "sample")?,
                scaled.dot(&vectors.rename("i", "j")?, "k")?,
                gram(&vectors, "k")?,
            ];
            let unit = identity("i", "j", SIZE, dtype)?;
            Ok((actual, vec![a.clone(), b, tall, unit.clone(), a, unit]))
        });
        let (actual, expected) = pairs.call(&Key::new(0))?;
        assert_close(&actual, &expected, Tolerance::new(tolerance, 0.0));
    }
    Ok(())
}

#[test]
fn the_qr_of_many_rows_makes_no_square_of_them() -> Result<()> {
    // A square of these rows would take 160 GB.
    let (q, r) = qr(&NamedArray::ones([("i", 200_000), ("j", 1)], DType::F64)?, "i", "j", "k")?;
    assert!((r.item::<f64>()?.abs() - 200_000f64.sqrt()).abs() < 1e-9);
    assert!((q.norm()?.item::<f64>()? - 1.0).abs() < 1e-9);
    Ok(())
}

#[test]
fn a_solve_reads_one_triangle_and_matches_other_axes_by_name() -> Result<()> {
    // The matrices [[2, ·], [1, 1]] and [[1, ·], [0, 4]], with their axes in an odd order.
    let a = array(&[2.0f32, 1.0, 1.0, 0.0, f32::NAN, 1.0, f32::NAN, 4.0], [("j", 2), ("n", 2), ("i", 2)]);
    let b = array(&[2.0f32, 4.0, 6.0, 8.0], [("side", 2), ("i", 2)]);
    let x = solve_triangular(&a, "i", "j", Lower, &b)?;
    assert_eq!(x.to_string(), "f32[n=2, side=2, j=2] [[[1.0, 3.0], [3.0, 5.0]], [[2.0, 1.0], [6.0, 2.0]]]");
    let matched = solve_triangular(&a, "i", "j", Lower, &b.rename("side", "n")?)?;
    assert_eq!(matched.to_string(), "f32[n=2, j=2] [[1.0, 3.0], [6.0, 2.0]]");

    let slopes = grad(&a, |a| solve_triangular(a, "j", "i", Upper, &b.rename("i", "j")?)?.sum(..))?;
    assert_eq!([floats(&slopes)[4], floats(&slopes)[6]], [0.0, 0.0]);
    Ok(())
}

#[test]
fn a_bad_matrix_gives_nan_and_spares_the_others_in_its_batch() -> Result<()> {
    let entries = [[4.0f32, 0.0, 0.0, 9.0], [1.0, 2.0, 2.0, 1.0], [1.0, f32::NAN, f32::NAN, 1.0]];
    let results = jit(everything).call(&array(entries.as_flattened(), [("n", 3), ("i", 2), ("j", 2)]))?;
    let has_nan = |x: &NamedArray| -> Vec<bool> {
        floats(x).chunks(x.size() / 3).map(|entries| entries.iter().any(|entry| entry.is_nan())).collect()
    };
    assert_eq!((has_nan(&results[0]), &floats(&results[0])[..4]), (vec![false, true, true], &[2.0, 0.0, 0.0, 3.0][..]));
    for result in &results[1..] {
        assert_eq!(has_nan(result), [false, false, true]);
    }
    Ok(())
}

#[test]
fn huge_tiny_and_zero_matrices_are_decomposed() -> Result<()> {
    let (compiled, a) = (jit(everything), array(&[2.0f32, 1.0, 1.0, 2.0], [("i", 2), ("j", 2)]));
    let root = 5f32.sqrt();
    for scale in [1e30, 1e-30, 0.0] {
        let results = compiled.call(&(&a * scale)?)?;
        let r = array(&[root, 4.0 / root, 0.0, 3.0 / root], [("k", 2), ("j", 2)]);
        let expected = [(r * scale)?, (array(&[1.0f32, 3.0], [("j", 2)]) * scale)?];
        assert_close(&[results[3].abs()?, results[4].clone()], &expected, Tolerance::new(0.0, 1e-5));
    }
    Ok(())
}

#[test]
fn matrices_of_one_entry_and_of_none_are_decomposed() -> Result<()> {
    let results = jit(everything).call(&array(&[4.0f32], [("i", 1), ("j", 1)]))?;
    assert_eq!(results.iter().flat_map(floats).collect::<Vec<_>>(), [2.0, 1.0, 1.0, 4.0, 4.0, 1.0]);
    for axes in [[("n", 2), ("i", 0), ("j", 0)], [("n", 0), ("i", 2), ("j", 2)]] {
        let results = jit(everything).call(&NamedArray::zeros(axes, DType::F32)?)?;
        assert!(results.iter().all(|result| floats(result).is_empty()));
    }
    Ok(())
}

#[test]
fn narrow_floats_give_the_rounded_f32_result() -> Result<()> {
    let (compiled, a) = (jit(everything), array(&[3.0f32, 1.0, 1.0, 2.0], [("i", 2), ("j", 2)]));
    let expected = cast_floats(&compiled.call(&a)?, DType::BF16)?;
    assert_close(&compiled.call(&a.cast(DType::BF16)?)?, &expected, Tolerance::EXACT);
    Ok(())
}

#[test]
fn repeated_eigenvalues_have_a_finite_gradient() -> Result<()> {
    let unit = identity("i", "j", 3, DType::F64)?;
    // The sum of their squares is that of the entries.
    let slopes = grad(&unit, |a| eigh(a, "i", "j")?.0.square()?.sum(..))?;
    assert_close(&slopes, &(unit * 2)?, Tolerance::default());
    Ok(())
}

#[test]
fn a_fast_precision_does_not_reach_inside_a_decomposition() -> Result<()> {
    let loss = |a: &NamedArray| everything(a)?.iter().try_fold(a.sum(..)?, |sum, result| sum + result.sum(..));
    let a = NamedArray::placeholder([("i", 3), ("j", 3)], DType::F32)?;
    let text = with_precision(Precision::Fast, || jit(|a: &NamedArray| grad(a, loss)).lower(&a))?.stablehlo()?;
    assert!(text.contains("precision HIGHEST") && !text.contains("precision DEFAULT"), "{text}");
    Ok(())
}

#[test]
fn wrong_axes_and_dtypes_are_named() -> Result<()> {
    let shape = |axes: &[(&str, usize)]| NamedArray::placeholder(axes, DType::F32).unwrap();
    let (a, tall) = (shape(&[("n", 4), ("i", 2), ("j", 2)]), shape(&[("i", 3), ("j", 2)]));
    assert_fails(cholesky(&tall, "i", "j"), ErrorKind::Axis, &["linalg::cholesky", "square", "i=3 and j=2"]);
    assert_fails(eigh(&tall, "i", "j"), ErrorKind::Axis, &["linalg::eigh", "square"]);
    assert_fails(eigh(&a, "i", "i"), ErrorKind::Axis, &["both `i`"]);
    assert_fails(qr(&a, "i", "k", "inner"), ErrorKind::Axis, &["linalg::qr", "no axis `k`"]);
    assert_fails(qr(&a, "i", "j", "n"), ErrorKind::Axis, &["already has an axis `n`"]);
    assert_fails(cholesky(&a.cast(DType::I32)?, "i", "j"), ErrorKind::DType, &["expected floats"]);

    let solve = |b: &NamedArray| solve_triangular(&a, "i", "j", Upper, b);
    assert_fails(solve(&shape(&[("i", 3)])), ErrorKind::Axis, &["must have i=2"]);
    assert_fails(solve(&a), ErrorKind::Axis, &["has the column axis `j`", "`rename`"]);
    assert_fails(solve(&shape(&[("i", 2), ("n", 5)])), ErrorKind::Axis, &["size of `n`"]);
    assert_fails(solve(&shape(&[("i", 2)]).cast(DType::BF16)?), ErrorKind::DType, &["differ in dtype"]);
    Ok(())
}
