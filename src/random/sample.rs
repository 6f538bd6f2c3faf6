//! Sampling from distributions.

use std::f64::consts::SQRT_2;
use std::ops::Range;

use super::key::Key;
use super::threefry::{counters, join_words};
use crate::array::{Operand, Resolved, operation};
use crate::axis::{Axes, Axis};
use crate::dtype::{DType, Number};
use crate::error::{Result, bail, ensure};
use crate::ir::{Binary, Compare};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// Uniformly random bits, as values of `dtype`, which must be an unsigned integer type. See the example of [`Key`].
#[track_caller]
pub fn bits(key: &Key, axes: impl Axes, dtype: DType) -> Result<NamedArray> {
    operation("random::bits", || {
        let axes = axes.into_list();
        let words = key.encrypt(&counters(&axes)?, &axes)?;
        match dtype {
            DType::U64 => join_words(&words),
            DType::U8 | DType::U16 | DType::U32 => words[0].binary(Binary::Xor, &words[1])?.convert(dtype),
            _ => bail!(DType, "expected an unsigned integer type, found {dtype}"),
        }
    })
}

/// Uniform floats in `0..1`. Random bits become the fraction of a float in `1..2`, from which 1 is subtracted.
fn unit_interval(key: &Key, axes: &[Axis], dtype: DType) -> Result<NamedArray> {
    let (drawn_dtype, bits_dtype, fraction_bits) = match dtype {
        DType::BF16 => (DType::U8, DType::U16, 7),
        DType::F16 => (DType::U16, DType::U16, 10),
        DType::F32 => (DType::U32, DType::U32, 23),
        DType::F64 => (DType::U64, DType::U64, 52),
        _ if dtype.is_float8() => bail!(DType, "cannot draw {dtype} values; draw f32 values and cast them"),
        _ => bail!(DType, "expected a float type, found {dtype}"),
    };
    let fraction = bits(key, axes, drawn_dtype)?
        .convert(bits_dtype)?
        .with(Binary::ShiftRight, 8 * drawn_dtype.size() - fraction_bits)?;
    fraction.with(Binary::Or, Number::Integer(1).bits(dtype)?)?.bitcast(dtype)?.with(Binary::Sub, 1)
}

/// Rescales samples from `0..1` to `low..high`.
fn between(unit: &NamedArray, low: &NamedArray, high: &NamedArray) -> Result<NamedArray> {
    ((unit * (high - low))? + low)?.maximum(low)
}

fn scalar(value: f64, dtype: DType) -> Result<NamedArray> {
    Ok(NamedArray::from_bits(dtype, Number::Float(value).bits(dtype)?))
}

/// The next float of `dtype` above `value` if `up`, or else the next one below it, like `nextafter`.
fn neighbor(value: f64, up: bool, dtype: DType) -> Result<NamedArray> {
    let (bits, sign) = (Number::Float(value).bits(dtype)?, 1 << (8 * dtype.size() - 1));
    let (is_zero, is_positive) = (bits & !sign == 0, bits & sign == 0);
    let next = match is_zero {
        // The neighbours of zero are the smallest subnormal numbers.
        true if up => 1,
        true => sign | 1,
        false if is_positive == up => bits + 1,
        false => bits - 1,
    };
    Ok(NamedArray::from_bits(dtype, next))
}

/// Floats drawn uniformly from `range`.
///
/// ```
/// # use axtree::prelude::*;
/// let (key, draws) = (Key::new(0), [("draw", 100)]);
/// let floats = random::uniform(&key, draws, DType::F32, 2.0..3.0)?;
/// assert!(floats.to_vec::<f32>()?.iter().all(|x| (2.0..3.0).contains(x)));
///
/// let weights = random::truncated_normal(&key, draws, DType::F32, -1.0..1.0)?;
/// assert!(weights.to_vec::<f32>()?.iter().all(|x| x.abs() < 1.0));
///
/// let dice = random::randint(&key, draws, 1..7)?;
/// assert!(dice.to_vec::<i32>()?.iter().all(|x| (1..=6).contains(x)));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is reversed or not finite, or its width
///   overflows `dtype`.
/// - [`DType`](crate::ErrorKind::DType) unless `dtype` is a float type of at least 16 bits.
#[track_caller]
pub fn uniform(key: &Key, axes: impl Axes, dtype: DType, range: Range<f64>) -> Result<NamedArray> {
    operation("random::uniform", || {
        let finite = (range.end - range.start).is_finite();
        ensure!(
            finite && range.start <= range.end,
            InvalidArgument,
            "{range:?} is not a finite range; both ends must be finite, and the start must not exceed the end"
        );
        let unit = unit_interval(key, &axes.into_list(), dtype)?;
        let rounded = |value| Ok(Number::read(&Number::Float(value).bits(dtype)?.to_le_bytes()[..dtype.size()], dtype));
        let width: Number = rounded(rounded(range.end)?.to_f64() - rounded(range.start)?.to_f64())?;
        ensure!(
            width.to_f64().is_finite(),
            InvalidArgument,
            "{range:?} is too wide for {dtype}; use a narrower range or a wider dtype"
        );
        between(&unit, &scalar(range.start, dtype)?, &scalar(range.end, dtype)?)
    })
}

/// Floats drawn from the standard normal distribution. `dtype` must be a float type of at least 16 bits. See the
/// example of [the module](crate::random).
#[track_caller]
pub fn normal(key: &Key, axes: impl Axes, dtype: DType) -> Result<NamedArray> {
    operation("random::normal", || {
        let unit = unit_interval(key, &axes.into_list(), dtype)?;
        // The interval is open at -1, where `erf_inv` is infinite.
        let symmetric = between(&unit, &neighbor(-1.0, true, dtype)?, &unit.constant(1)?)?;
        symmetric.erf_inv()?.with(Binary::Mul, SQRT_2)
    })
}

/// Floats drawn from the standard normal distribution, truncated to the open interval `range`. See the example of
/// [`uniform`].
///
/// As in JAX, if the whole range is far out in a tail, beyond about five standard deviations in f32, every sample is at
/// an edge of the range.
///
/// # Errors
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is empty.
/// - [`DType`](crate::ErrorKind::DType) unless `dtype` is a float type of at least 16 bits.
#[track_caller]
pub fn truncated_normal(key: &Key, axes: impl Axes, dtype: DType, range: Range<f64>) -> Result<NamedArray> {
    operation("random::truncated_normal", || {
        ensure!(range.start < range.end, InvalidArgument, "{range:?} is empty; the start must be less than the end");
        let unit = unit_interval(key, &axes.into_list(), dtype)?;
        let erf_at = |bound| scalar(bound, dtype)?.with(Binary::Div, SQRT_2)?.erf();
        let sample =
            between(&unit, &erf_at(range.start)?, &erf_at(range.end)?)?.erf_inv()?.with(Binary::Mul, SQRT_2)?;
        sample.clip(neighbor(range.start, true, dtype)?, neighbor(range.end, false, dtype)?)
    })
}

/// Booleans that are true with probability `p`, which is a number or a float array that is broadcast to `axes`. See the
/// example of [the module](crate::random).
///
/// # Errors
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `p` is a number outside `0..=1`. The values of an array
///   are not checked.
/// - [`DType`](crate::ErrorKind::DType) if `p` is an array that does not hold floats of at least 16 bits.
/// - [`Axis`](crate::ErrorKind::Axis) if `p` has an axis that the result lacks.
#[track_caller]
pub fn bernoulli(key: &Key, axes: impl Axes, p: impl Operand) -> Result<NamedArray> {
    let _origin = Origin::enter_caller();
    let p = p.resolve()?;
    operation("random::bernoulli", || {
        if let Resolved::Number(p, _) = p {
            ensure!(
                (0.0..=1.0).contains(&p.to_f64()),
                InvalidArgument,
                "{p} is not a probability; expected a number from 0 to 1"
            );
        }
        let p = p.into_array(DType::F32)?;
        let unit = unit_interval(key, &axes.into_list(), p.dtype())?;
        unit.compare(Compare::Lt, &p.expanded(unit.axes())?)
    })
}

/// i32 values drawn uniformly from `range`, which must not be empty. See the example of [`uniform`].
#[track_caller]
pub fn randint(key: &Key, axes: impl Axes, range: Range<i32>) -> Result<NamedArray> {
    operation("random::randint", || {
        ensure!(!range.is_empty(), InvalidArgument, "{range:?} is empty; the start must be less than the end");
        // Two 32-bit draws act as the halves of one 64-bit draw, whose remainder is less biased. As in JAX, the high
        // half is weighted by 2³² modulo the span, computed in wrapping u32 arithmetic.
        let span = range.end.abs_diff(range.start);
        let root_weight = (1u32 << 16) % span;
        let high_weight = root_weight.wrapping_mul(root_weight) % span;
        let (axes, [high_key, low_key]) = (axes.into_list(), key.split()?);
        let draw = |key| bits(key, &axes[..], DType::U32)? % span;
        let offset = (((draw(&high_key)? * high_weight)? + draw(&low_key))? % span)?;
        offset.bitcast(DType::I32)? + range.start
    })
}

/// Draws an i32 index along `axis` with the probabilities `softmax(logits)`, once for each entry of the other axes.
///
/// ```
/// # use axtree::prelude::*;
/// let never = f32::NEG_INFINITY;
/// let logits = NamedArray::from_slice(&[never, never, 0.0, 0.0, never, never], [("batch", 2), ("vocab", 3)])?;
/// assert_eq!(random::categorical(&Key::new(0), &logits, "vocab")?.to_vec::<i32>()?, [2, 0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - [`Axis`](crate::ErrorKind::Axis) if `axis` is missing or empty, or `logits` and the key disagree about the size of
///   an axis.
/// - [`DType`](crate::ErrorKind::DType) if `logits` does not hold floats.
#[track_caller]
pub fn categorical(key: &Key, logits: &NamedArray, axis: &str) -> Result<NamedArray> {
    operation("random::categorical", || {
        // 16-bit noise has too few distinct values to sample among thousands of classes.
        let logits = logits.convert(logits.dtype().accumulator())?;
        let axes: Vec<Axis> = logits.axes().iter().copied().filter(|axis| !key.axes().contains(axis)).collect();
        let unit = unit_interval(key, &axes, logits.dtype())?;
        // The lower bound avoids `log(0)`. It is below every nonzero draw in f64 too, and f64's own minimum cannot be
        // used, because on a TPU f64 has only the range of f32.
        let tiny = f32::MIN_POSITIVE;
        let gumbel = (-(-unit.with(Binary::Max, tiny)?.log()?)?.log()?)?;
        (gumbel + logits)?.argmax(axis)
    })
}

/// The i32 indices of `axis` in a random order. Pass them to [`take`](NamedArray::take) to shuffle an array.
///
/// ```
/// # use axtree::prelude::*;
/// let examples = NamedArray::from_slice(&[10, 20, 30, 40], [("example", 4)])?;
/// let order = random::permutation(&Key::new(0), examples.axis("example")?)?;
/// let mut shuffled = examples.take("example", &order)?.to_vec::<i32>()?;
/// shuffled.sort();
/// assert_eq!(shuffled, [10, 20, 30, 40]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn permutation(key: &Key, axis: impl Into<Axis>) -> Result<NamedArray> {
    let _origin = Origin::enter_caller();
    let axis = axis.into();
    operation("random::permutation", || {
        // Sorting by 32 random bits leaves tied entries in their old order. Like JAX, this repeats the sort until the
        // random bits of an entry have about size³ possible values.
        let rounds = (3.0 * (axis.size.max(1) as f64).ln() / f64::from(u32::MAX).ln()).ceil() as usize;
        let mut key = key.clone();
        let mut shuffle = || {
            let [next_key, round_key] = key.split()?;
            key = next_key;
            bits(&round_key, [axis], DType::U32)?.sorting_order(axis.name)
        };
        let first = shuffle()?;
        (1..rounds).try_fold(first, |order, _| order.gather(axis.name, &shuffle()?)?.expanded(order.axes()))
    })
}
