//! Products of a bf16 matrix with a few vectors, which the CPU gives to a kernel of ours.

use axtree::__private::fused_stablehlo;
use axtree::prelude::*;
use axtree::{LoopOptions, Tolerance, assert_close, bf16, scan_with};

/// Small whole numbers, whose sums are exact in any order.
fn numbers(axes: &[(&str, usize)]) -> NamedArray {
    let count: usize = axes.iter().map(|axis| axis.1).product();
    let values: Vec<bf16> = (0..count).map(|index| bf16::from_f32((index * 31 % 1009 % 7) as f32 - 3.0)).collect();
    NamedArray::from_slice(&values, axes).unwrap()
}

/// No product of f64 goes to the kernel.
fn in_f64(a: &NamedArray, b: &NamedArray, axes: &[&str]) -> Result<NamedArray> {
    a.cast(DType::F64)?.dot(&b.cast(DType::F64)?, axes)?.cast(DType::F32)
}

fn kernel_calls(text: &str) -> Vec<&str> {
    text.lines().filter(|line| line.contains("axtree_matvec")).collect()
}

#[test]
fn every_layout_gives_the_exact_sums() -> Result<()> {
    let (m, n, k, j) = (("m", 5), ("n", 301), ("k", 41), ("j", 6));
    let cases: [(&[_], &[_]); 7] = [
        (&[k, j], &[n, k, j]),
        (&[j, k], &[k, j, n]),
        (&[j, m, k], &[("o", 2), n, k, j]),
        (&[k, j, n, ("o", 2)], &[m, ("one", 1), j, k]),
        (&[n, k, j], &[k, ("b", 2), j, m]),
        // The kernel takes neither of these: the matrix lies in neither order, or has a batch axis.
        (&[k, j], &[k, n, j]),
        (&[m, k, j], &[m, n, k, j]),
    ];
    let pairs: Vec<[NamedArray; 2]> = cases.iter().map(|(a, b)| [numbers(a), numbers(b)]).collect();
    let each = |pairs: &Vec<[NamedArray; 2]>, product: &dyn Fn(&NamedArray, &NamedArray) -> Result<NamedArray>| {
        pairs.iter().map(|[a, b]| product(a, b)).collect::<Result<Vec<_>>>()
    };
    let products = jit(|pairs: &Vec<[NamedArray; 2]>| each(pairs, &|a, b| a.dot_as(b, ["k", "j"], DType::F32)));
    let expected = jit(|pairs: &Vec<[NamedArray; 2]>| each(pairs, &|a, b| in_f64(a, b, &["k", "j"])));
    assert_close(&products.call(&pairs)?, &expected.call(&pairs)?, Tolerance::EXACT);
    assert_eq!(kernel_calls(&fused_stablehlo(&products.lower(&pairs)?, "cpu")?).len(), 5);
    Ok(())
}

#[test]
fn a_layer_is_read_out_of_its_stack_in_place_even_if_it_is_cast_first() -> Result<()> {
    let (stack, x) = (numbers(&[("layer", 5), ("n", 200), ("k", 100)]), numbers(&[("k", 100)]));
    let expected = in_f64(&stack, &x, &["k"])?;
    for options in [LoopOptions::new(), LoopOptions::new().reverse().unroll(2)] {
        let products = jit(|stack: &NamedArray, x: &NamedArray| {
            let wide = x.cast(DType::F32)?;
            let step = |(): &(), layer: &NamedArray| {
                Ok(((), [layer.dot_as(x, "k", DType::F32)?, layer.cast(DType::F32)?.dot(&wide, "k")?]))
            };
            Ok(scan_with(("layer", 5), &options, &(), stack, step)?.1)
        });
        assert_close(&products.call(&stack, &x)?, &[expected.clone(), expected.clone()], Tolerance::EXACT);
        let text = fused_stablehlo(&products.lower(&stack, &x)?, "cpu")?;
        let calls = kernel_calls(&text);
        assert!(calls.len() >= 2 && calls.iter().all(|call| call.contains("(tensor<5x200x100xbf16>,")), "{text}");
    }
    Ok(())
}

#[test]
fn a_stack_along_a_later_axis_gives_the_same_sums() -> Result<()> {
    let (stack, x) = (numbers(&[("n", 200), ("layer", 3), ("k", 100)]), numbers(&[("k", 100)]));
    let ((), products) = scan("layer", &(), &stack, |(), layer| Ok(((), layer.dot_as(&x, "k", DType::F32)?)))?;
    assert_close(&products, &in_f64(&stack, &x, &["k"])?.rearrange(["layer", "n"])?, Tolerance::EXACT);
    Ok(())
}
