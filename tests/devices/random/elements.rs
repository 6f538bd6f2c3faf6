//! The dtypes, and the elements of arrays on the host.

use std::fmt;

use axtree::prelude::*;
use axtree::{bf16, f16};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}
use Number::{Float, Integer};

#[derive(Clone, Copy)]
pub enum Range {
    Integers {
        least: i128,
        greatest: i128,
    },
    /// `tiny` is the least magnitude above zero that no platform flushes to it.
    Floats {
        epsilon: f64,
        tiny: f64,
        greatest: f64,
    },
}

pub struct Format {
    dtype: DType,
    /// How often it is drawn.
    weight: u32,
    pub range: Range,
    upload: fn(&[Number], &[Axis]) -> Result<NamedArray>,
    download: fn(&NamedArray) -> Result<Vec<Number>>,
}

macro_rules! format_of {
    ($rust:ty, $weight:expr, $range:expr, $variant:ident, $narrow:expr, $widen:expr) => {
        Format {
            dtype: <$rust as axtree::Element>::DTYPE,
            weight: $weight,
            range: $range,
            upload: |numbers, axes| {
                let narrow =
                    |number: &Number| if let $variant(value) = *number { $narrow(value) } else { unreachable!() };
                NamedArray::from_slice(&numbers.iter().map(narrow).collect::<Vec<$rust>>(), axes)
            },
            download: |x| Ok(x.to_vec::<$rust>()?.into_iter().map(|value| $variant($widen(value))).collect()),
        }
    };
}

macro_rules! integers {
    ($rust:ty, $weight:expr) => {{
        let range = Range::Integers { least: <$rust>::MIN as i128, greatest: <$rust>::MAX as i128 };
        format_of!($rust, $weight, range, Integer, |value| value as $rust, i128::from)
    }};
}

/// Rust has no 8-bit floats, so they are cast from f32 and to it.
macro_rules! float8 {
    ($dtype:expr, $range:expr) => {
        Format {
            dtype: $dtype,
            weight: 1,
            range: $range,
            upload: |numbers, axes| (format(DType::F32).upload)(numbers, axes)?.cast($dtype),
            download: |x| (format(DType::F32).download)(&x.cast(DType::F32)?),
        }
    };
}

const fn floats(epsilon: f64, tiny: f64, greatest: f64) -> Range {
    Range::Floats { epsilon, tiny, greatest }
}

const FORMATS: &[Format] = &[
    format_of!(bool, 2, Range::Integers { least: 0, greatest: 1 }, Integer, |value| value & 1 == 1, i128::from),
    integers!(i8, 1),
    integers!(i16, 1),
    integers!(i32, 3),
    integers!(i64, 1),
    integers!(u8, 1),
    integers!(u16, 1),
    integers!(u32, 1),
    integers!(u64, 1),
    float8!(DType::F8E4M3FN, floats(1.0 / 8.0, 1.0 / 512.0, 448.0)),
    float8!(DType::F8E5M2, floats(1.0 / 4.0, 1.6e-5, 57344.0)),
    format_of!(f16, 2, floats(1.0 / 1024.0, 6e-8, 65504.0), Float, f16::from_f64, f64::from),
    format_of!(bf16, 4, floats(1.0 / 128.0, 1.2e-38, 3.38e38), Float, bf16::from_f64, f64::from),
    format_of!(f32, 6, floats(f32::EPSILON as f64, 1.2e-38, 3.4e38), Float, |value| value as f32, f64::from),
    format_of!(f64, 2, floats(f64::EPSILON, f64::MIN_POSITIVE, f64::MAX), Float, |value| value, |value| value),
];

pub fn format(dtype: DType) -> &'static Format {
    FORMATS.iter().find(|format| format.dtype == dtype).unwrap_or_else(|| panic!("add {dtype} to random/elements.rs"))
}

pub fn any_dtype(rng: &mut Rng) -> DType {
    FORMATS.choose_weighted(rng, |format| format.weight).unwrap().dtype
}

pub fn any_integer_dtype(rng: &mut Rng) -> DType {
    std::iter::repeat_with(|| any_dtype(rng)).find(|dtype| dtype.is_integer()).unwrap()
}

/// What an input holds.
#[derive(Clone, Copy)]
pub enum Content {
    Any,
    /// Integers, most of them below this.
    Positions(usize),
    /// Floats near one, of either sign, which every float type holds exactly.
    Moderate,
}

/// Long arrays repeat after this many draws, a prime, because drawing is slow in a debug build.
pub const PERIOD: usize = 4099;

#[derive(Clone)]
pub struct Elements {
    pub axes: Vec<Axis>,
    pub dtype: DType,
    pub numbers: Vec<Number>,
}

fn ordinary(range: Range, content: Content, has_ties: bool, rng: &mut Rng) -> Number {
    match (range, content) {
        (Range::Floats { .. }, Content::Moderate) => {
            Float(f64::from(rng.random_range(8..96)) / if rng.random_bool(0.7) { 64.0 } else { -64.0 })
        }
        (Range::Floats { .. }, _) if has_ties => Float(f64::from(rng.random_range(-4..=6)) / 2.0),
        (Range::Floats { .. }, _) => Float(rng.random_range(-1.0..1.0) * [1.0, 1.0, 4.0].choose(rng).unwrap()),
        (Range::Integers { greatest, .. }, Content::Positions(end)) => {
            Integer(rng.random_range(0..end.max(1) as i128).min(greatest))
        }
        (Range::Integers { least, greatest }, _) => {
            let bound = if has_ties { 3 } else { 100 };
            Integer(rng.random_range(least.max(-bound)..=greatest.min(bound)))
        }
    }
}

fn special(range: Range, rng: &mut Rng) -> Number {
    const INF: f64 = f64::INFINITY;
    match range {
        Range::Floats { .. } => {
            let specials =
                [f64::NAN, f64::NAN, -f64::NAN, INF, -INF, 0.0, 0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 300.0, -3e9, 5e9];
            Float(*specials.choose(rng).unwrap())
        }
        Range::Integers { least, greatest } => {
            let any = rng.random_range(least..=greatest);
            let specials = [least, least, least + 1, greatest, greatest, greatest / 2 + 1, 0, 0, 1, -1, -1, 2, 64, any];
            Integer((*specials.choose(rng).unwrap()).clamp(least, greatest))
        }
    }
}

impl Elements {
    pub fn draw(axes: &[Axis], dtype: DType, content: Content, rng: &mut Rng) -> Self {
        let (range, len) = (format(dtype).range, axes.iter().map(Axis::size).product::<usize>());
        let allows_specials = !matches!(content, Content::Moderate);
        // One NaN in each row would hide most other faults, so many arrays have no special values, or a few.
        let special_share = if allows_specials { *[0.0, 0.0, 0.0, 0.3, 0.9].choose(rng).unwrap() } else { 0.0 };
        let (has_ties, period) = (rng.random_bool(0.4), if rng.random_bool(0.1) { 1 } else { PERIOD });
        let element = |_| match rng.random_bool(special_share) {
            true => special(range, rng),
            false => ordinary(range, content, has_ties, rng),
        };
        let mut numbers = (0..len.min(period)).map(element).collect::<Vec<_>>().repeat(len.div_ceil(period));
        numbers.truncate(len);
        while allows_specials && len > 0 && rng.random_bool(0.35) {
            numbers[rng.random_range(0..len)] = special(range, rng);
        }
        Self { axes: axes.into(), dtype, numbers }
    }

    /// The elements of `x`. Those of a key are its seeds.
    pub fn of(x: &NamedArray) -> Result<Self> {
        if x.dtype() == DType::Key {
            return Self::of(&tree_map(&Key::new(0), |_| Ok(x.clone()))?.seed()?);
        }
        Ok(Self { axes: x.axes().into(), dtype: x.dtype(), numbers: (format(x.dtype()).download)(x)? })
    }

    pub fn upload(&self) -> Result<NamedArray> {
        (format(self.dtype).upload)(&self.numbers, &self.axes)
    }

    /// The array built from scalars, which `jit` writes into its program. One that has many different
    /// elements is only captured.
    pub fn constant(&self) -> Result<NamedArray> {
        let scalar = |number: &Number| (format(self.dtype).upload)(&[*number], &[]);
        match &self.numbers[..] {
            [first, rest @ ..] if rest.iter().all(|number| number.is(*first)) => {
                scalar(first)?.broadcast(&self.axes[..])
            }
            numbers if (1..=64).contains(&numbers.len()) => {
                let scalars = numbers.iter().map(scalar).collect::<Result<Vec<_>>>()?;
                NamedArray::stack("element", &scalars)?.unflatten_axis("element", &self.axes[..])
            }
            _ => self.upload(),
        }
    }
}

impl Number {
    /// Equality, with every NaN equal to every other.
    pub fn is(self, other: Self) -> bool {
        self == other || matches!((self, other), (Float(a), Float(b)) if a.is_nan() && b.is_nan())
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Integer(value) => write!(f, "{value}"),
            Float(value) if f64::from(value as f32) == value => write!(f, "{:?}", value as f32),
            Float(value) => write!(f, "{value:?}"),
        }
    }
}

impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<String> = self.numbers.iter().take(SHOWN).map(Number::to_string).collect();
        write!(f, "[{}{}]", shown.join(", "), if self.numbers.len() > SHOWN { ", …" } else { "" })
    }
}
