//! Named arrays: dtypes, edge cases and errors. The golden tests have the ordinary values.

use axtree::prelude::*;
use axtree::{Element, ErrorKind, HostArray, Tolerance, assert_close, bf16, f16};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::common::*;

const NUMBERS: [DType; 12] = {
    use DType::*;
    [I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

#[test]
fn every_element_type_goes_through_xla_bit_for_bit() {
    fn check<T: Element>(values: [T; 2]) {
        let x = array(&values, [("i", 2)]);
        assert_eq!(x.dtype(), T::DTYPE);
        let back = x.flip("i").unwrap().to_vec::<T>().unwrap();
        let bytes = |values: &[T]| HostArray::from_slice(values, [("i", 2)]).unwrap().as_bytes().to_vec();
        assert_eq!(bytes(&back), bytes(&[values[1], values[0]]));
        // A scalar is an argument of an eager call, and a constant in a compiled function.
        let pair = || NamedArray::stack("i", &values.map(NamedArray::scalar));
        assert_eq!(pair().unwrap().to_host().unwrap().as_bytes(), bytes(&values));
        assert_eq!(jit(pair).call().unwrap().to_host().unwrap().as_bytes(), bytes(&values));
    }
    check([true, false]);
    check([i8::MIN, i8::MAX]);
    check([i16::MIN, i16::MAX]);
    check([i32::MIN, i32::MAX]);
    check([i64::MIN, i64::MAX]);
    check([1, u8::MAX]);
    check([1, u16::MAX]);
    check([1, u32::MAX]);
    check([1, u64::MAX]);
    check([f16::NEG_ZERO, f16::INFINITY]);
    check([bf16::NEG_ZERO, bf16::MAX]);
    check([-0.0, f32::NAN]);
    check([f64::MIN_POSITIVE, f64::NEG_INFINITY]);
}

#[test]
fn arithmetic_and_reductions_work_in_every_number_type() -> Result<()> {
    let work = jit(|x: &NamedArray| {
        let results = [
            (x * 2)?.abs()?.max(..)?,
            x.min(..)?,
            x.sum(..)?,
            x.dot(x, ..)?,
            x.sort("i")?.cumsum("i")?.take("i", 1)?,
            x.argmax("i")?,
        ];
        NamedArray::stack("result", &tree_map(&results, |x| x.cast(DType::F32))?)
    });
    for dtype in NUMBERS {
        assert_eq!(
            floats(&work.call(&array(&[3, 5, 1], [("i", 3)]).cast(dtype)?)?),
            [10.0, 1.0, 9.0, 35.0, 4.0, 1.0],
            "{dtype}"
        );
    }
    Ok(())
}

#[test]
fn sixteen_bit_floats_are_summed_in_f32() -> Result<()> {
    for (dtype, big) in [(DType::BF16, 256.0), (DType::F16, 2048.0)] {
        let mut values = vec![1.0f32; 33];
        values[0] = big;
        let x = array(&values, [("i", 33)]).cast(dtype)?;
        let ones = NamedArray::ones(x.axes(), dtype)?;
        let scattered = NamedArray::zeros([("bin", 1)], dtype)?.scatter_add(
            "bin",
            &NamedArray::zeros(x.axes(), DType::I32)?,
            &x,
        )?;
        for sum in [x.sum("i")?, x.dot(&ones, "i")?, x.cumsum("i")?.take("i", 32)?, scattered] {
            assert_eq!(sum.dtype(), dtype);
            assert_eq!(sum.cast(DType::F32)?.item::<f32>()?, big + 32.0);
        }
    }
    Ok(())
}

#[test]
fn extremes_keep_nan() -> Result<()> {
    for place in [0, 17, 99] {
        let mut values = [1.0f32; 100];
        values[place] = f32::NAN;
        let x = array(&values, [("i", 100)]);
        assert!(x.max("i")?.item::<f32>()?.is_nan() && x.min("i")?.item::<f32>()?.is_nan());
        assert!(floats(&x.maximum(0.0)?)[place].is_nan() && floats(&x.clip(0.0, 2.0)?)[place].is_nan());
        assert_eq!(x.argmax("i")?.item::<i32>()?, place as i32);
    }
    Ok(())
}

#[test]
fn a_shape_whose_size_overflows_is_an_error() {
    let huge = 1usize << 40;
    assert_fails(NamedArray::zeros([("a", huge), ("b", huge)], DType::F32), ErrorKind::OutOfMemory, &["too large"]);
    assert_fails(NamedArray::zeros([("a", 0), ("b", usize::MAX)], DType::U8), ErrorKind::OutOfMemory, &["too large"]);
    let x = counting(&[("a", 2)]);
    assert_fails(x.pad("a", usize::MAX, 1, 0.0), ErrorKind::OutOfMemory, &["pad", "too large"]);
    assert_fails(x.unflatten_axis("a", [("b", huge), ("c", huge)]), ErrorKind::OutOfMemory, &["too large"]);
    let axes = [("a", huge), ("b", huge), ("c", huge)];
    assert_fails(random::normal(&Key::new(0), axes, DType::F32), ErrorKind::OutOfMemory, &["too large"]);
}

#[test]
fn wrong_axes_are_named_on_both_sides_at_the_operation() {
    let (x, y) = (counting(&[("batch", 2), ("embed", 3)]), counting(&[("embd", 3)]));
    assert_fails(&x + &y, ErrorKind::Axis, &["add:", "f32[batch=2, embed=3]", "f32[embd=3]", "rename"]);
    assert_fails(&x * counting(&[("embed", 4)]), ErrorKind::Axis, &["mul:", "embed=3", "embed=4"]);
    assert_fails(x.dot(&y, "vocab"), ErrorKind::Axis, &["dot:", "`vocab`", "embed=3", "embd=3"]);
    assert_fails(&y - x.mean("bach"), ErrorKind::Axis, &["mean: no axis `bach`"]);
    assert_fails(x.sum(["batch", "batch"]), ErrorKind::Axis, &["twice"]);
    assert_fails(NamedArray::from_slice(&[1, 2, 3], [("a", 2)]), ErrorKind::Axis, &["2 elements", "3 were given"]);
    assert_fails(NamedArray::zeros([("a", 2), ("a", 2)], DType::F32), ErrorKind::Axis, &["twice"]);
    assert_fails(NamedArray::zeros([("", 2)], DType::F32), ErrorKind::Axis, &["empty name"]);
    assert_fails(NamedArray::stack("batch", [&x]), ErrorKind::Axis, &["stack:", "twice"]);
    assert_fails(NamedArray::concatenate("a", []), ErrorKind::InvalidArgument, &["no arrays"]);
    assert_fails(x.item::<f32>(), ErrorKind::Axis, &["6 elements"]);
}

#[test]
fn a_number_takes_the_arrays_dtype_and_must_fit_it() -> Result<()> {
    let bytes = array(&[7u8], [("i", 1)]);
    assert_eq!((&bytes * 2.0)?.to_vec::<u8>()?, [14]);
    assert_eq!((20 / &bytes)?.to_vec::<u8>()?, [2]);
    assert_fails(&bytes * 0.5, ErrorKind::DType, &["0.5 is not a value of u8"]);
    assert_fails(&bytes + 256, ErrorKind::DType, &["256"]);
    assert_fails(&bytes + -1, ErrorKind::DType, &["-1"]);
    assert_fails(&bytes + f64::NAN, ErrorKind::DType, &["NaN"]);
    assert_fails(bytes.exp(), ErrorKind::DType, &["exp: expected floats", "cast"]);
    assert_fails(bytes.to_vec::<f32>(), ErrorKind::DType, &["u8[i=1]", "f32"]);
    assert_fails(NamedArray::arange(("i", 300), DType::U8), ErrorKind::DType, &["cannot represent every index"]);
    assert_eq!(bytes.gt(1)?.where_(1, 0.5)?.to_vec::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn integer_division_by_zero_does_not_kill_the_process() -> Result<()> {
    let x = array(&[i32::MIN, 5], [("i", 2)]);
    assert_eq!((&x / array(&[-1, 0], [("i", 2)]))?.to_vec::<i32>()?, [i32::MIN, -1]);
    Ok(())
}

#[test]
fn integer_powers_wrap_whatever_the_exponent() -> Result<()> {
    macro_rules! check {
        ($($int:ty),*) => {$(
            let bases = [0, 1, 2, 3, 7, <$int>::MAX, <$int>::MIN, !0];
            let exponents = [0, 1, 5, 63, 64, 65, 127, u32::MAX as $int & <$int>::MAX];
            let powers = array(&bases, [("base", 8)]).broadcast([("power", 8)])?.pow(array(&exponents, [("power", 8)]))?;
            let expected = exponents.map(|exponent| bases.map(|base| base.wrapping_pow(exponent as u32)));
            assert_eq!(powers.to_vec::<$int>()?, expected.as_flattened());
        )*};
    }
    check!(i8, u32, i64);
    let bases = array(&[1, -1, 2, 0], [("base", 4)]);
    assert_eq!([bases.pow(-3)?.to_vec::<i32>()?, bases.pow(-64)?.to_vec()?], [[1, -1, 0, 0], [1, 1, 0, 0]]);
    Ok(())
}

#[test]
fn the_largest_start_is_clamped_to_the_end() -> Result<()> {
    let window = counting(&[("i", 4)]).dynamic_slice([(("i", 2), NamedArray::scalar(u64::MAX))])?;
    assert_eq!(floats(&window), [2.0, 3.0]);
    Ok(())
}

#[test]
fn more_ties_than_f16_can_count_share_a_gradient() -> Result<()> {
    let ties = NamedArray::ones([("i", 1 << 17)], DType::F16)?;
    assert_eq!(grad(&ties, |x| x.max("i")? * 1024)?.min("i")?.item::<f16>()?, f16::from_f32(1.0 / 128.0));
    Ok(())
}

#[test]
fn no_cast_or_arithmetic_touches_a_key() {
    let key = Key::new(1);
    assert_fails(tree_map(&key, |x| x.cast(DType::U64)), ErrorKind::DType, &["key"]);
    assert_fails(tree_map(&key, |x| x + x), ErrorKind::DType, &["key"]);
    assert_fails(tree_map(&key, |x| x * 2), ErrorKind::DType, &["key"]);
    assert_fails(NamedArray::scalar(1u64).cast(DType::Key), ErrorKind::DType, &["Key::new"]);
    let forged = tree_map(&key, |_| Ok(NamedArray::scalar(1u64))).unwrap();
    assert_fails(random::bits(&forged, (), DType::U32), ErrorKind::DType, &["expected a key"]);
}

#[test]
fn empty_arrays_work() -> Result<()> {
    let empty = NamedArray::zeros([("i", 0), ("j", 2)], DType::F32)?;
    assert_eq!(floats(&empty.sum("i")?), [0.0, 0.0]);
    assert_eq!(floats(&empty.dot(&empty.rename("j", "k")?, "i")?), [0.0; 4]);
    assert_eq!(empty.logsumexp(..)?.item::<f32>()?, f32::NEG_INFINITY);
    for result in [
        empty.cumsum("i"),
        empty.sort("i"),
        empty.sort("j"),
        empty.roll("i", 3),
        empty.softmax("i"),
        empty.take("j", 1),
    ] {
        assert!(floats(&result?).is_empty());
    }
    assert!(floats(&empty.take("i", array(&[0], [("pick", 1)]))?).iter().all(|x| x.is_nan()));
    let (x, none) = (counting(&[("j", 2)]), array::<i32>(&[], [("i", 0)]));
    assert_eq!(floats(&x.scatter_add("j", &none, 1.0)?), [0.0, 1.0]);
    assert_eq!(floats(&x.update_slice([("j", 2)], &x.slice("j", ..0)?)?), [0.0, 1.0]);
    assert_eq!(floats(&fold("i", &x, &empty, |x, row| x + row)?), [0.0, 1.0]);
    assert_eq!(vmap("i", &empty, |row| row.sum(..))?.size(), 0);
    Ok(())
}

#[test]
fn take_out_of_range_gives_nan_or_zero_and_scatter_drops() -> Result<()> {
    let index = array(&[-1i64, 1, 2, 1 << 32], [("pick", 4)]);
    let expected = array(&[f32::NAN, 6.0, f32::NAN, f32::NAN], [("pick", 4)]);
    assert_close(&array(&[5.0f32, 6.0], [("i", 2)]).take("i", &index)?, &expected, Tolerance::EXACT);
    let integers = array(&[5, 6], [("i", 2)]);
    assert_eq!(integers.take("i", &index)?.to_vec::<i32>()?, [0, 6, 0, 0]);
    assert_eq!(integers.scatter_add("i", &index, 10)?.to_vec::<i32>()?, [5, 16]);
    assert_eq!(integers.scatter_add("i", &array(&[0u8, 0, 1], [("pick", 3)]), 10)?.to_vec::<i32>()?, [25, 16]);
    assert_fails(integers.take("i", 2), ErrorKind::InvalidArgument, &["take: index 2 is out of range for i=2"]);
    assert_fails(integers.take("i", &expected), ErrorKind::DType, &["integers"]);
    Ok(())
}

#[test]
fn an_update_that_lacks_a_named_axis_is_one_entry_of_it() -> Result<()> {
    let x = counting(&[("row", 3), ("col", 2)]).update_slice([("row", 1)], &array(&[8.0f32, 9.0], [("col", 2)]))?;
    assert_eq!(floats(&x), [0.0, 1.0, 8.0, 9.0, 4.0, 5.0]);
    Ok(())
}

#[test]
fn large_arrays_keep_their_values_while_their_pages_are_reused() -> Result<()> {
    let axis = Axis::new("i", 1 << 20);
    let values: Vec<i32> = (0..1 << 20).collect();
    let (x, mut kept) = (array(&values, [axis]), Vec::new());
    for round in 0..20 {
        let sum = ((&x + round)? + 1)?;
        kept.extend((round % 5 == 0).then_some((round, sum)));
    }
    for (round, sum) in kept {
        assert!(sum.to_vec::<i32>()?.iter().zip(&values).all(|(sum, x)| *sum == x + round + 1));
    }
    Ok(())
}

#[test]
fn renaming_copies_nothing() -> Result<()> {
    let x = counting(&[("a", 2)]);
    assert!(x.rename("a", "b")?.shares_memory(&x) && !(&x + 0.0)?.shares_memory(&x));
    Ok(())
}

#[test]
fn arrays_print_their_axes_and_edges() {
    assert_eq!(counting(&[("a", 2), ("b", 2)]).to_string(), "f32[a=2, b=2] [[0.0, 1.0], [2.0, 3.0]]");
    assert_eq!(array(&(0..20).collect::<Vec<i32>>(), [("i", 20)]).to_string(), "i32[i=20] [0, 1, 2, …, 17, 18, 19]");
    assert_eq!(NamedArray::scalar(0.1f32).to_string(), "f32[] 0.1");
}

/// The Kolmogorov-Smirnov distance between two samples.
fn distance(a: &NamedArray, b: &HostArray) -> Result<f64> {
    let (mut a, mut b) = (a.cast(DType::F64)?.to_vec::<f64>()?, b.to_vec::<f64>()?);
    a.sort_by(f64::total_cmp);
    b.sort_by(f64::total_cmp);
    let below = |sample: &[f64], x: f64| sample.partition_point(|&y| y <= x) as f64 / sample.len() as f64;
    Ok(a.iter().chain(&b).map(|&x| (below(&a, x) - below(&b, x)).abs()).fold(0.0, f64::max))
}

#[test]
fn device_samples_follow_the_distributions_of_rand_distr() -> Result<()> {
    use rand::distr::{Distribution, Uniform, weighted::WeightedIndex};
    let (key, rng, axes) = (Key::new(3), &mut StdRng::seed_from_u64(3), [("draw", 20_000)]);
    let normal = HostArray::sample::<f64>(rand_distr::StandardNormal, rng, axes)?;
    let inside =
        Distribution::<f64>::sample_iter(rand_distr::StandardNormal, &mut *rng).filter(|x| (-0.5..2.0).contains(x));
    let truncated = HostArray::from_slice(&inside.take(20_000).collect::<Vec<_>>(), axes)?;
    let uniform = HostArray::sample(Uniform::new(-1.0f64, 3.0).unwrap(), rng, axes)?;
    // Two samples of one distribution are this far apart less than once in a thousand times.
    let limit = 1.95 * (2.0f64 / 20_000.0).sqrt();
    for dtype in [DType::F16, DType::F32, DType::F64] {
        assert!(distance(&random::normal(&key, axes, dtype)?, &normal)? < limit, "{dtype}");
        assert!(distance(&random::truncated_normal(&key, axes, dtype, -0.5..2.0)?, &truncated)? < limit, "{dtype}");
        assert!(distance(&random::uniform(&key, axes, dtype, -1.0..3.0)?, &uniform)? < limit, "{dtype}");
    }
    assert!(distance(&random::normal(&key, axes, DType::F32)?, &truncated)? > limit);

    let weights = [1.0f32, 0.0, 3.0, 6.0];
    let classes = HostArray::sample(WeightedIndex::new(weights).unwrap().map(|class: usize| class as f64), rng, axes)?;
    let logits = array(&weights, [("class", 4)]).log()?.broadcast(axes)?;
    assert!(distance(&random::categorical(&key, &logits, "class")?, &classes)? < limit);
    Ok(())
}

#[test]
fn a_key_with_axes_samples_once_for_each_key() -> Result<()> {
    let key = Key::new(5);
    let together = random::normal(&key.split_along(("layer", 2))?, [("i", 3)], DType::F32)?;
    let apart = key.split::<2>()?.map(|key| random::normal(&key, [("i", 3)], DType::F32).unwrap());
    assert_close(&together, &NamedArray::stack("layer", &apart)?, Tolerance::EXACT);
    Ok(())
}

#[test]
fn senseless_distributions_are_refused() {
    let key = Key::new(0);
    assert_fails(random::bernoulli(&key, (), 1.5), ErrorKind::InvalidArgument, &["not a probability"]);
    assert_fails(random::randint(&key, (), 3..3), ErrorKind::InvalidArgument, &["empty"]);
    assert_fails(random::uniform(&key, (), DType::F32, 0.0..f64::NAN), ErrorKind::InvalidArgument, &["finite"]);
    assert_fails(random::uniform(&key, (), DType::F16, -6e4..6e4), ErrorKind::InvalidArgument, &["too wide for f16"]);
    assert_fails(random::normal(&key, (), DType::I32), ErrorKind::DType, &["float"]);
    assert_fails(key.fold_in(-1), ErrorKind::DType, &["-1"]);
}

#[test]
fn large_sums_count_every_element_once() -> Result<()> {
    let (rows, columns) = (1027i64, 1024);
    let x = array(&(0..rows * columns).collect::<Vec<i64>>(), [("row", rows as usize), ("column", columns as usize)]);
    let up_to = |end: i64| end * (end - 1) / 2;
    assert_eq!(x.sum(..)?.item::<i64>()?, up_to(rows * columns));
    assert!(x.sum("row")?.to_vec::<i64>()?.into_iter().eq((0..columns).map(|j| up_to(rows) * columns + rows * j)));
    assert!(
        x.sum("column")?.to_vec::<i64>()?.into_iter().eq((0..rows).map(|i| up_to(columns) + i * columns * columns))
    );
    Ok(())
}
