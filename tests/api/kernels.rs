//! Work that the CPU gives to kernels of ours, at sizes that reach them.

use axtree::__private::fused_stablehlo;
use axtree::prelude::*;
use axtree::{LoopOptions, Ragged, Tolerance, WindowOptions, assert_close, cast_floats, scan_with};

type Shape<'a> = &'a [(&'a str, usize)];

/// Small whole numbers, whose sums are exact in any order.
fn numbers(axes: Shape) -> NamedArray {
    let count: usize = axes.iter().map(|axis| axis.1).product();
    let values: Vec<f32> = (0..count).map(|index| (index * 31 % 1009 % 5) as f32 - 2.0).collect();
    NamedArray::from_slice(&values, axes).unwrap()
}

/// Checks that `f` gives what it gives in f64, which XLA computes, and returns its calls of the kernel `name`.
fn calls(
    name: &str,
    inputs: Vec<NamedArray>,
    f: impl Fn(&Vec<NamedArray>) -> Result<Vec<NamedArray>> + Send + Sync,
) -> Result<Vec<String>> {
    let f = jit(f);
    let expected = cast_floats(&f.call(&cast_floats(&inputs, DType::F64)?)?, DType::F32)?;
    assert_close(&f.call(&inputs)?, &expected, Tolerance::EXACT);
    let text = fused_stablehlo(&f.lower(&inputs)?, "cpu")?;
    Ok(text.lines().filter(|line| line.contains(name)).map(String::from).collect())
}

/// The product kernel is not used on a processor without AVX2.
fn if_fast(count: usize) -> usize {
    if axtree_kernels::matmul::is_fast() { count } else { 0 }
}

#[test]
fn products_in_every_layout_and_dtype_give_the_exact_sums() -> Result<()> {
    let (m, n, k, j) = (("m", 67), ("n", 301), ("k", 41), ("j", 7));
    let cases: [[Shape; 2]; 7] = [
        [&[m, k, j], &[k, j, n]],
        [&[m, k, j], &[n, k, j]],
        [&[k, j, m], &[k, j, n]],
        [&[j, k, m], &[("o", 2), n, k, j]],
        [&[k, m, j], &[j, n, k]],
        [&[("m", 35), ("one", 1), k, j], &[k, j, n]],
        [&[("m", 2000), k, j], &[("n", 3), k, j]],
    ];
    let dtypes = [DType::F32, DType::BF16, DType::F16];
    let factors = cases.as_flattened().iter().enumerate().map(|(index, axes)| numbers(axes).cast(dtypes[index % 3]));
    let product = |pair: &[NamedArray]| {
        let dtype = if pair[0].dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        pair[0].cast(dtype)?.dot(&pair[1].cast(dtype)?, ["k", "j"])
    };
    let calls = calls("axtree_matmul", factors.collect::<Result<_>>()?, |x| x.chunks(2).map(product).collect())?;
    assert_eq!(calls.len(), if_fast(cases.len()));
    Ok(())
}

#[test]
fn a_loop_reads_its_weights_and_writes_their_gradients_in_place() -> Result<()> {
    for options in [LoopOptions::new(), LoopOptions::new().reverse().unroll(2)] {
        let stack = || numbers(&[("layer", 3), ("k", 512), ("n", 520)]);
        let inputs = vec![stack(), (-stack())?, numbers(&[("m", 40), ("k", 512)])];
        let step = |x: &Vec<NamedArray>| {
            let (loss, grads) = value_and_grad(&[x[0].clone(), x[1].clone()], |stacks| {
                let layer = |(): &(), [a, b]: &[NamedArray; 2]| Ok(((), (x[2].dot(a, "k")? - x[2].dot(b, "k")? * 2)?));
                (scan_with(("layer", 3), &options, &(), stacks, layer)?.1.mean("layer")?.sign()?.stop_gradient()?
                    * scan_with(("layer", 3), &options, &(), stacks, layer)?.1)?
                    .sum("n")?
                    .cast(DType::F64)?
                    .sum(..)
            })?;
            Ok(vec![loss.cast(x[0].dtype())?, grads[0].clone(), grads[1].clone()])
        };
        let calls = calls("axtree_", inputs, step)?;
        let count = |part: &str| calls.iter().filter(|call| call.contains(part)).count();
        assert_eq!(count("axtree_blank_stack"), 2);
        assert!(count("axtree_write_entry") >= 2);
        assert!(count(", tensor<3x512x520xf32>, tensor<i32>") >= if_fast(2), "{calls:?}");
    }
    Ok(())
}

#[test]
fn convolutions_and_both_gradients_give_the_exact_sums() -> Result<()> {
    let plain = WindowOptions::new;
    let (batch, y, x, c, o) = (("batch", 3), ("y", 23), ("x", 26), ("c", 37), ("o", 70));
    let cases: [(Shape, Shape, WindowOptions, usize); 10] = [
        (&[batch, y, x, c], &[("y", 3), ("x", 3), c, o], plain().padding(1, 1), 3),
        // These go by Winograd's algorithm.
        (&[batch, y, x, ("c", 48)], &[("y", 3), ("x", 3), ("c", 48), ("o", 32)], plain().padding(1, 1), 3),
        (&[batch, ("c", 32), y, x], &[("o", 64), ("c", 32), ("y", 3), ("x", 3)], plain().padding(0, 3), 3),
        // A strided convolution's input gradient has a call for each phase that is large and not pointwise.
        (&[batch, c, y, x], &[o, c, ("y", 2), ("x", 3)], plain().stride(2).padding(3, 0), 4),
        (&[batch, y, x, ("c", 3)], &[("y", 7), ("x", 7), ("c", 3), o], plain().stride(2).padding(3, 3), 5),
        (&[batch, ("x", 901), c], &[("x", 8), c, o], plain().stride(3).padding(4, 1), 5),
        (&[batch, ("x", 300), c], &[("x", 4), c, o], plain().dilation(3).stride(2).padding(9, 1), 3),
        (&[("z", 5), y, x, ("c", 9)], &[("z", 2), ("y", 3), ("x", 2), ("c", 9), o], plain().padding(1, 2), 3),
        // Pointwise kernels are plain products, but for a stride.
        (&[batch, y, x, c], &[("y", 1), ("x", 1), c, o], plain(), 0),
        (&[batch, y, x, c], &[("y", 1), ("x", 1), c, o], plain().stride(2).padding(2, 1), 1),
    ];
    for (images, kernel, options, count) in cases {
        let spatial: Vec<&str> = kernel.iter().map(|axis| axis.0).filter(|name| "zyx".contains(name)).collect();
        let calls = calls("axtree_convolve", vec![numbers(images), numbers(kernel)], |inputs| {
            let convolve = |x: &Vec<NamedArray>| x[0].conv(&x[1], &spatial[..], "c", &options);
            let result = convolve(inputs)?;
            let mut grads = grad(inputs, |x| (convolve(x)? * result.sign()?)?.sum(..))?;
            grads.push(result);
            Ok(grads)
        })?;
        assert_eq!(calls.len(), if_fast(count), "{images:?}");
    }
    Ok(())
}

#[test]
fn transposed_convolutions_and_both_gradients_give_the_exact_sums() -> Result<()> {
    let plain = WindowOptions::new;
    let images = numbers(&[("batch", 3), ("y", 23), ("x", 26), ("c", 37)]);
    for (taps, options) in
        [(4, plain().stride(2).padding(1, 1)), (5, plain().stride(3).padding(3, 0).output_padding(2))]
    {
        let kernel = numbers(&[("y", taps), ("x", taps), ("c", 37), ("o", 40)]);
        let calls = calls("axtree_convolve", vec![images.clone(), kernel], |inputs| {
            let convolve = |x: &Vec<NamedArray>| x[0].conv_transpose(&x[1], ["y", "x"], "c", &options);
            let result = convolve(inputs)?;
            let mut grads = grad(inputs, |x| (convolve(x)? * result.sign()?)?.sum(..))?;
            grads.push(result);
            Ok(grads)
        })?;
        assert!(calls.len() >= if_fast(6), "{taps} taps: {calls:?}");
    }
    Ok(())
}

#[test]
fn an_infinity_in_a_3_by_3_convolution_gives_no_nan() -> Result<()> {
    let axes = [("y", 16), ("x", 16), ("c", 32)];
    let mut values = vec![1.0; 16 * 16 * 32];
    values[(5 * 16 + 6) * 32] = f32::INFINITY;
    let kernel = NamedArray::ones([("y", 3), ("x", 3), ("c", 32), ("o", 32)], DType::F32)?;
    let result = NamedArray::from_slice(&values, axes)?.conv(&kernel, ["y", "x"], "c", &WindowOptions::new())?;
    let count = |wanted: f32| Ok::<_, axtree::Error>(result.to_vec::<f32>()?.iter().filter(|&&x| x == wanted).count());
    assert_eq!((count(f32::INFINITY)?, count(9.0 * 32.0)?), (9 * 32, (14 * 14 - 9) * 32));
    Ok(())
}

#[test]
fn sums_over_leading_axes_are_exact_with_and_without_a_product() -> Result<()> {
    for (rows, columns) in [(1500, 17), (33, 2100)] {
        let (x, bias) = (numbers(&[("batch", 3), ("row", rows), ("column", columns)]), numbers(&[("column", columns)]));
        let calls = calls("axtree_column_sums", vec![x, bias], |inputs| {
            let (x, shifted) = (&inputs[0], (&inputs[0] + &inputs[1])?);
            let reordered = shifted.rearrange(["column", "batch", "row"])?;
            let terms = [x.clone(), (x * &shifted)?, (x * &inputs[1])?, (x * reordered)?];
            terms.iter().map(|term| term.sum(["row", "batch"])).collect()
        })?;
        assert_eq!(calls.len(), 4);
    }
    Ok(())
}

#[test]
fn lists_of_any_length_are_summed_in_every_dtype_even_if_they_overlap() -> Result<()> {
    let values: Vec<i32> = (0..300_000).map(|index| index * 31 % 1009 % 5 - 2).collect();
    let sizes = (0..40).chain([255, 256, 257, 5000, 16_385, 270_000]);
    let mut bounds: Vec<(i32, i32)> =
        sizes.flat_map(|size| [0, 63, 64, 300_000 - size].map(|start| (start, start + size))).collect();
    bounds = bounds.repeat(3);
    let expected: Vec<i32> =
        bounds.iter().map(|&(start, stop)| values[start as usize..stop as usize].iter().sum()).collect();
    let (starts, stops): (Vec<i32>, Vec<i32>) = bounds.into_iter().unzip();
    let vector = |axis: &str, values: &[i32]| NamedArray::from_slice(values, [(axis, values.len())]);
    for dtype in [DType::F32, DType::F64, DType::I32, DType::I64, DType::U32] {
        let content = vector("element", &values)?.cast(dtype)?;
        let lists =
            Ragged::from_starts_stops(&vector("list", &starts)?, &vector("list", &stops)?, &content, "element")?;
        assert_eq!(lists.read::<i32>(&lists.sum()?.cast(DType::I32)?)?, expected, "{dtype}");
        let text = fused_stablehlo(&jit(Ragged::<NamedArray>::sum).lower(&lists)?, "cpu")?;
        assert_eq!(text.contains("axtree_sum_lists"), dtype != DType::U32);
    }
    Ok(())
}

#[test]
fn a_nan_or_an_infinity_stays_in_its_own_list() -> Result<()> {
    let lists = Ragged::from_vecs(&[vec![1.0], vec![], vec![f32::NAN], vec![2.0, 3.0], vec![f32::INFINITY]])?;
    assert_eq!(format!("{:?}", lists.read::<f32>(&lists.sum()?)?), "[1.0, 0.0, NaN, 5.0, inf]");
    Ok(())
}

#[test]
fn none_some_or_all_of_many_lists_are_selected() -> Result<()> {
    let model: Vec<Vec<i32>> = (0..40_960).map(|index| vec![index; index as usize % 3]).collect();
    let lists = Ragged::from_vecs(&model)?;
    let rules: [fn(usize) -> bool; 4] =
        [|_| false, |_| true, |index| index * 31 % 1009 % 2 == 0, |index| index > 33_000];
    for is_kept in rules {
        let flags: Vec<bool> = (0..model.len()).map(is_kept).collect();
        let kept = lists.select(&NamedArray::from_slice(&flags, [("list", flags.len())])?)?;
        let expected: Vec<Vec<i32>> =
            (0..model.len()).filter(|&index| is_kept(index)).map(|index| model[index].clone()).collect();
        assert_eq!(kept.to_vecs::<i32>()?, expected);
        assert_eq!(kept.present()?.sum(..)?.item::<i32>()? as usize, expected.len());
    }
    Ok(())
}
