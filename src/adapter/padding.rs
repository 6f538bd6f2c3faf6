//! Pads or truncates a tensor along one dimension. The result is computed lazily, as it is read.

use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use crate::axis::Axis;
use crate::dtype::{DType, bits_of};
use crate::error::{Result, ensure};
use crate::random::{self, Key};
use crate::resize::RunningMoments;
use crate::store::blocks::{blocks, computed, float_type, read_array, rows_per_block};
use crate::store::header::{StoredTensor, TensorHeader};
use crate::store::span::Span;
use crate::store::strided;
use crate::trace::{NamedArray, fused};

const ROW: &str = "row";

/// How new entries are initialized. Noise depends on `seed` and on the tensor's name.
#[derive(Clone, Copy)]
pub(crate) enum Padding {
    Zeros,
    Mean,
    Uniform { bound: f64, seed: u64 },
    StandardNormal { seed: u64 },
}

/// Computes the new rows of a tensor that is viewed as `[outer, row, inner]`.
struct Padder {
    source: StoredTensor,
    dtype: DType,
    padding: Padding,
    old: usize,
    inner: usize,
    /// The mean of the old rows. It is cached here if there is only one outer slice.
    moments: OnceLock<RunningMoments>,
}

/// Resizes `source` to `size` entries along `dimension`, keeping its first entries.
pub(crate) fn resized(source: &StoredTensor, dimension: usize, size: usize, padding: Padding) -> Result<StoredTensor> {
    let (shape, mut entry) = (&source.entry.shape, source.entry.clone());
    entry.shape[dimension] = size;
    let old = shape[dimension];
    if size <= old {
        let strides: Vec<usize> = (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        return Ok(StoredTensor { data: strided::view(&source.data, &entry, 0, &strides)?, entry });
    }
    ensure!(entry.bytes().is_some(), InvalidArgument, "the new shape, {:?}, is too large for any disk", entry.shape);
    let [outer, inner] = [&shape[..dimension], &shape[dimension + 1..]].map(|sizes| sizes.iter().product::<usize>());
    let dtype = float_type(&source.entry)?;
    let padder = Padder { source: source.clone(), dtype, padding, old, inner, moments: OnceLock::new() };
    if outer == 1 {
        let added = TensorHeader { shape: vec![size - old, inner], ..entry.clone() };
        let new_rows = move |rows: std::ops::Range<usize>| padder.new_rows(0, 1, rows.start, rows.len());
        let added = computed(&source.data, added, [inner, rows_per_block(inner)], new_rows)?;
        return Ok(StoredTensor { data: Span::joined(&entry.name, source.data.clone(), added.data), entry });
    }
    computed(&source.data, entry, [size * inner, rows_per_block(size * inner)], move |slices| {
        let [old_bytes, added_bytes] = [old, size - old].map(|rows| rows * inner * dtype.size());
        let kept =
            padder.source.data.part((slices.start * old_bytes) as u64, (slices.len() * old_bytes) as u64).read()?;
        let added = padder.new_rows(slices.start, slices.len(), 0, size - old)?;
        let both =
            |slice: usize| [&kept[slice * old_bytes..][..old_bytes], &added[slice * added_bytes..][..added_bytes]];
        Ok((0..slices.len()).flat_map(both).collect::<Vec<_>>().concat())
    })
}

impl Padder {
    fn axes(&self, slices: usize, rows: usize) -> [Axis; 3] {
        [("outer", slices), (ROW, rows), ("inner", self.inner)].map(Axis::from)
    }

    /// The bytes of `rows` new rows in each of `slices` outer slices.
    fn new_rows(&self, first_slice: usize, slices: usize, first_row: usize, rows: usize) -> Result<Vec<u8>> {
        let (axes, dtype) = (self.axes(slices, rows), self.dtype);
        let key = |seed: u64| {
            let stream = format!("{seed}/{}/{}/{first_slice}/{first_row}", self.source.entry.name, self.old);
            Key::new(bits_of(&Sha256::digest(stream)[..8]))
        };
        let stored = |values: Result<NamedArray>| values?.cast(dtype)?.rearrange(axes.map(|axis| axis.name()));
        let values = match self.padding {
            Padding::Zeros => return Ok(vec![0; slices * rows * self.inner * dtype.size()]),
            Padding::Uniform { bound, seed } => {
                let key = key(seed);
                fused(|| stored(random::uniform(&key, axes, DType::F32, -bound..bound)))
            }
            Padding::StandardNormal { seed } => {
                let key = key(seed);
                fused(|| stored(random::normal(&key, axes, DType::F32)))
            }
            Padding::Mean if self.source.entry.shape.iter().product::<usize>() > self.old * self.inner => {
                let mut moments = RunningMoments::new(ROW, false);
                let first = first_slice * self.old * self.inner;
                moments.add(&read_array(&self.source, first, self.axes(slices, self.old))?)?;
                fused(|| stored(moments.sample(&axes, None)))
            }
            Padding::Mean => {
                let moments = self.moments()?;
                fused(|| stored(moments.sample(&axes, None)))
            }
        };
        values?.read()
    }

    fn moments(&self) -> Result<&RunningMoments> {
        if let Some(known) = self.moments.get() {
            return Ok(known);
        }
        let mut moments = RunningMoments::new(ROW, false);
        for rows in blocks(self.old, rows_per_block(self.inner)) {
            moments.add(&read_array(&self.source, rows.start * self.inner, self.axes(1, rows.len()))?)?;
        }
        Ok(self.moments.get_or_init(|| moments))
    }
}
