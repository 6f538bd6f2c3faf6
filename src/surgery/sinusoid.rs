//! Computes new rows of sinusoidal position embeddings.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use crate::axis::Axis;
use crate::axis_map::Sinusoid;
use crate::dtype::DType;
use crate::error::Result;
use crate::trace::{NamedArray, fused};

/// The longest wavelength is about this many times the shortest.
const BASE: f64 = 10_000.0;

/// The frequency and phase of one column of a table that is `width` wide. A cosine is a sine with a phase of π/2.
fn wave(layout: Sinusoid, column: usize, width: usize) -> (f64, f64) {
    let (exponent, is_cosine) = match layout {
        Sinusoid::Alternating => ((column / 2 * 2) as f64 / width as f64, column % 2 == 1),
        Sinusoid::Halves => {
            let sines = width.div_ceil(2);
            ((column % sines * 2) as f64 / width as f64, column >= sines)
        }
        // An odd width ends in a column of zeros.
        Sinusoid::Inclusive if column >= width / 2 * 2 => return (0.0, 0.0),
        Sinusoid::Inclusive => {
            let sines = width / 2;
            ((column % sines) as f64 / (sines - 1).max(1) as f64, column >= sines)
        }
    };
    (BASE.powf(-exponent), if is_cosine { FRAC_PI_2 } else { 0.0 })
}

/// Computes the given `columns` of the rows that start at position `first`, repeated along `slices`.
pub(super) fn rows(
    layout: Sinusoid,
    first: usize,
    columns: Range<usize>,
    width: usize,
    [slices, rows, inner]: [Axis; 3],
    dtype: DType,
) -> Result<NamedArray> {
    let (frequencies, phases): (Vec<f64>, Vec<f64>) = columns.map(|column| wave(layout, column, width)).unzip();
    let (frequencies, phases) =
        (NamedArray::from_slice(&frequencies, [inner])?, NamedArray::from_slice(&phases, [inner])?);
    let first = NamedArray::from_slice(&vec![first as f64; slices.size], [slices])?;
    fused(|| {
        let positions = (first.broadcast([rows])? + NamedArray::arange(rows, DType::F64)?)?;
        let angles = ((positions.broadcast([inner])? * &frequencies)? + &phases)?;
        angles.sin()?.cast(dtype)?.rearrange([slices, rows, inner].map(|axis| axis.name()))
    })
}
