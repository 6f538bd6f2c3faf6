//! The base model's tensors with an adapter merged in. They are computed lazily, one block at a time, as they are read.

use std::ops::Range;
use std::sync::OnceLock;

use super::parts::{AdaptedModule, Lora};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Precision;
use crate::store::blocks::{blocks, computed, float_type, read_array, rows_per_block};
use crate::store::header::{StoredTensor, StoredType, TensorHeader};
use crate::store::strided;
use crate::store::text::quoted;
use crate::trace::{NamedArray, fused, with_precision};

const ROW: &str = "row";
const COLUMN: &str = "column";
const RANK: &str = "rank";
/// The most elements in the right-hand LoRA matrix, which is held in memory all at once.
const MAX_FACTOR: usize = 1 << 24;

/// Applies the trained token rows and the LoRA of `module` to `weight`. With `is_transposed`, the weight is stored as
/// `[in, out]`.
pub(crate) fn weight(weight: &StoredTensor, module: &AdaptedModule, is_transposed: bool) -> Result<StoredTensor> {
    let mut weight = weight.clone();
    if let Some((rows, values)) = &module.tokens {
        weight = with_rows(weight, rows, values)?;
    }
    match &module.lora {
        Some(lora) => MergedWeight::of(weight, lora, is_transposed || lora.is_embedding)?.into_tensor(),
        None => Ok(weight),
    }
}

/// Computes `bias + scale * added`, where `added` is the bias of a LoRA.
pub(crate) fn bias(bias: &StoredTensor, added: &StoredTensor, scale: f64) -> Result<StoredTensor> {
    let (dtype, len) = (float_type(&bias.entry)?, added.entry.shape.iter().product::<usize>());
    ensure!(
        bias.entry.shape == [len],
        Checkpoint,
        "the base model's bias has shape {:?}, but the adapter's has {len} entries",
        bias.entry.shape
    );
    let parts = [bias.clone(), added.clone()];
    computed(&bias.data, bias.entry.clone(), [1, rows_per_block(1)], move |rows| {
        let [old, added] = parts.each_ref().map(|part| read_array(part, rows.start, [Axis::new(ROW, rows.len())]));
        let (old, added, wide) = (old?, added?, dtype.accumulator());
        fused(|| (old.cast(wide)? + (added.cast(wide)? * scale)?)?.cast(dtype))?.read()
    })
}

/// Gives a saved tensor the base model's `name` and `dtype`.
pub(crate) fn cast(saved: &StoredTensor, name: &str, dtype: StoredType) -> Result<StoredTensor> {
    let entry = TensorHeader { name: name.into(), dtype, shape: saved.entry.shape.clone() };
    if dtype == saved.entry.dtype {
        return Ok(StoredTensor { entry, data: saved.data.clone() });
    }
    float_type(&saved.entry)?;
    let (dtype, source) = (float_type(&entry)?, saved.clone());
    computed(&saved.data, entry, [1, rows_per_block(1)], move |rows| {
        read_array(&source, rows.start, [Axis::new(ROW, rows.len())])?.cast(dtype)?.read()
    })
}

/// Replaces the given `rows` of `table` with `values`.
fn with_rows(table: StoredTensor, rows: &[usize], values: &StoredTensor) -> Result<StoredTensor> {
    let (shape, width) = (&table.entry.shape, values.entry.shape[1]);
    ensure!(
        matches!(shape[..], [height, same] if same == width && rows.iter().all(|&row| row < height)),
        Checkpoint,
        "this tensor has shape {shape:?}, which cannot hold the adapter's trained tokens: they are rows of width \
         {width}, with ids up to {}",
        rows.iter().max().unwrap_or(&0)
    );
    let (values, rows) = (cast(values, &table.entry.name, table.entry.dtype)?, rows.to_vec());
    let (row_bytes, source) = (width * table.entry.dtype.bitsize() / 8, table.data.clone());
    computed(&table.data, table.entry, [width, rows_per_block(width)], move |block| {
        let mut bytes = source.part((block.start * row_bytes) as u64, (block.len() * row_bytes) as u64).read()?;
        for (number, row) in rows.iter().enumerate().filter(|(_, row)| block.contains(row)) {
            let destination = &mut bytes[(row - block.start) * row_bytes..][..row_bytes];
            values.data.read_at((number * row_bytes) as u64, destination)?;
        }
        Ok(bytes)
    })
}

/// The merged weight `base + scale * left · right`, with all matrices oriented as the base weight is stored.
struct MergedWeight {
    base: StoredTensor,
    /// The LoRA matrix of shape `[row, rank]`.
    left: StoredTensor,
    /// The LoRA matrix of shape `[rank, column]`.
    right: StoredTensor,
    scale: f64,
    /// DoRA's magnitude vector.
    magnitude: Option<StoredTensor>,
    /// The output features are the columns, not the rows.
    is_transposed: bool,
    dtype: DType,
    height: usize,
    rank: Axis,
    column: Axis,
    /// For DoRA on a transposed weight, the norm of each column of the sum. It is computed on first use.
    column_norms: OnceLock<NamedArray>,
}

impl MergedWeight {
    fn of(base: StoredTensor, lora: &Lora, is_transposed: bool) -> Result<Self> {
        let (a, b) = (&lora.a.entry.shape, &lora.b.entry.shape);
        let expected = if is_transposed { [&a[1..], &b[..1]] } else { [&b[..1], &a[1..]] }.concat();
        ensure!(
            base.entry.shape == expected && (!is_transposed || expected.len() == 2),
            Checkpoint,
            "this tensor has shape {:?}, but the adapter's LoRA has shape {expected:?}; is this the model that the \
             adapter was trained on?",
            base.entry.shape
        );
        let (height, width) = (expected[0], expected[1..].iter().product::<usize>());
        ensure!(
            lora.rank * width <= MAX_FACTOR,
            Checkpoint,
            "this LoRA is too large to merge: its rank, {}, times the weight's {width} columns is more than the \
             limit, {MAX_FACTOR}",
            lora.rank
        );
        let transposed = |matrix: &StoredTensor| {
            let (rows, columns) = (matrix.entry.shape[0], matrix.entry.shape[1]);
            let entry = TensorHeader { shape: vec![columns, rows], ..matrix.entry.clone() };
            strided::view(&matrix.data, &entry, 0, &[1, columns]).map(|data| StoredTensor { entry, data })
        };
        let (left, right) = match is_transposed {
            true => (transposed(&lora.a)?, transposed(&lora.b)?),
            false => (lora.b.clone(), lora.a.clone()),
        };
        Ok(Self {
            dtype: float_type(&base.entry)?,
            base,
            left,
            right,
            scale: lora.scale,
            magnitude: lora.magnitude.clone(),
            is_transposed,
            height,
            rank: Axis::new(RANK, lora.rank),
            column: Axis::new(COLUMN, width),
            column_norms: OnceLock::new(),
        })
    }

    fn block_rows(&self) -> usize {
        rows_per_block(self.column.size.max(self.rank.size))
    }

    fn into_tensor(self) -> Result<StoredTensor> {
        let (StoredTensor { entry, data }, rows) = (self.base.clone(), [self.column.size, self.block_rows()]);
        computed(&data, entry, rows, move |rows| self.block(rows))
    }

    /// Computes these rows of the sum in at least f32, and applies `finish` to them in the same XLA program.
    fn with_rows(
        &self,
        rows: Range<usize>,
        finish: impl FnOnce(NamedArray) -> Result<Vec<NamedArray>>,
    ) -> Result<Vec<NamedArray>> {
        let (row, wide) = (Axis::new(ROW, rows.len()), self.dtype.accumulator());
        let base = read_array(&self.base, rows.start * self.column.size, [row, self.column])?;
        let left = read_array(&self.left, rows.start * self.rank.size, [row, self.rank])?;
        let right = read_array(&self.right, 0, [self.rank, self.column])?;
        // The scale is an argument and not a constant, so that all modules of one shape share an executable.
        let scale = NamedArray::from_slice(&vec![self.scale; rows.len()], [row])?;
        fused(|| {
            let product = with_precision(Precision::Full, || left.cast(wide)?.dot(&right.cast(wide)?, RANK))?;
            finish((base.cast(wide)? + (product * scale.cast(wide)?)?)?)
        })
    }

    fn column_norms(&self) -> Result<&NamedArray> {
        if let Some(known) = self.column_norms.get() {
            return Ok(known);
        }
        let mut squares = NamedArray::zeros([self.column], self.dtype.accumulator())?;
        for rows in blocks(self.height, self.block_rows()) {
            squares = self.with_rows(rows, |sum| Ok(vec![(sum.square()?.sum(ROW)? + &squares)?]))?.remove(0);
            squares.wait()?;
        }
        let norms = squares.sqrt()?;
        Ok(self.column_norms.get_or_init(|| norms))
    }

    /// The bytes of these rows of the merged weight.
    fn block(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let (magnitude, norms) = match &self.magnitude {
            Some(magnitudes) if self.is_transposed => {
                (Some(read_array(magnitudes, 0, [self.column])?), Some(self.column_norms()?))
            }
            Some(magnitudes) => (Some(read_array(magnitudes, rows.start, [Axis::new(ROW, rows.len())])?), None),
            None => (None, None),
        };
        let results = self.with_rows(rows, |mut sum| {
            if let Some(magnitude) = magnitude {
                let norms = norms.cloned().map_or_else(|| sum.square()?.sum(COLUMN)?.sqrt(), Ok)?;
                sum = (&sum * (magnitude.cast(sum.dtype())? / norms)?)?;
            }
            let merged = sum.cast(self.dtype)?.rearrange([ROW, COLUMN])?;
            Ok(vec![merged.is_finite()?.all([ROW, COLUMN])?, merged])
        })?;
        ensure!(
            results[0].read()? != [0],
            Checkpoint,
            "merging gives {} values that are NaN or too large for {}; check the adapter and the base model for \
             damaged weights",
            quoted(&self.base.entry.name),
            self.dtype
        );
        results[1].read()
    }
}
