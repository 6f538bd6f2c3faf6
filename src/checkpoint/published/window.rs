//! Copying elements between a stored tensor and a leaf on the host, one slab (a cache-sized chunk) at a time.
//!
//! Doing the transposes and casts in XLA would need a second copy of the leaf, and an executable for each shape.

use half::{bf16, f16};

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::are_values;
use crate::store::span::Span;

/// The most stored elements that are buffered at once. It is small enough to stay in the CPU's cache.
const SLAB: usize = 1 << 17;

/// A gap of this many elements is cheaper to skip with another system call than to read.
const LONG_GAP: usize = 1 << 11;

/// One dimension of a window: its size, and its strides in the stored tensor and in the leaf.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowDimension {
    pub size: usize,
    pub stored: usize,
    pub leaf: usize,
}

/// The elements that a stored tensor and a leaf have in common, as a strided view of each. All units are elements.
#[derive(Clone, Debug, Default)]
pub(super) struct Window {
    /// The offset of the first element in the stored tensor.
    pub stored: usize,
    /// The offset of the first element in the leaf.
    pub leaf: usize,
    pub dimensions: Vec<WindowDimension>,
}

impl Window {
    pub fn len(&self) -> usize {
        self.dimensions.iter().map(|dimension| dimension.size).product()
    }

    /// The number of stored elements from the first to the last, including any gaps.
    fn extent(&self) -> usize {
        1 + self.dimensions.iter().map(|dimension| (dimension.size - 1) * dimension.stored).sum::<usize>()
    }

    /// Whether the elements are contiguous and in the same order in both the tensor and the leaf.
    fn is_one_run(&self) -> bool {
        self.extent() == self.len()
            && self.dimensions.iter().all(|dimension| dimension.size == 1 || dimension.stored == dimension.leaf)
    }

    /// The length of the blocks of the leaf that are transposed relative to the tensor, or 0 if nothing is transposed.
    /// Reading part of such a block costs as much as reading all of it.
    pub fn grain(&self) -> usize {
        let mut nontrivial: Vec<&WindowDimension> =
            self.dimensions.iter().filter(|dimension| dimension.size > 1).collect();
        nontrivial.sort_by_key(|dimension| dimension.leaf);
        let is_transposed =
            |&index: &usize| nontrivial[..index].iter().any(|faster| faster.stored > nontrivial[index].stored);
        (0..nontrivial.len()).rfind(is_transposed).map_or(0, |index| nontrivial[index].leaf * nontrivial[index].size)
    }

    /// Splits the window into parts that span at most one slab, and calls `visit` on each in the tensor's order.
    fn slabs(&self, visit: &mut dyn FnMut(&Self) -> Result<()>) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        let nontrivial = self.dimensions.iter().enumerate().filter(|(_, dimension)| dimension.size > 1);
        let Some((index, outer)) = nontrivial.max_by_key(|(_, dimension)| dimension.stored) else { return visit(self) };
        // A transpose is slow unless it handles many rows at a time, so gaps are skipped only when there is none.
        let skips_gaps = self.extent() + LONG_GAP <= outer.size * outer.stored && self.grain() == 0;
        if self.extent() <= SLAB && !skips_gaps {
            return visit(self);
        }
        let rows = if skips_gaps { 1 } else { (SLAB / outer.stored).clamp(1, outer.size - 1) };
        (0..outer.size).step_by(rows).try_for_each(|first| {
            let mut part = self.clone();
            part.dimensions[index].size = rows.min(outer.size - first);
            (part.stored, part.leaf) = (self.stored + first * outer.stored, self.leaf + first * outer.leaf);
            part.slabs(visit)
        })
    }

    /// Calls `visit` on each row along the leaf's fastest dimension, with the row's offsets in the slab and in the
    /// leaf.
    fn rows(&self, mut visit: impl FnMut(usize, usize, WindowDimension)) {
        let mut outer: Vec<WindowDimension> =
            self.dimensions.iter().copied().filter(|dimension| dimension.size > 1).collect();
        outer.sort_by_key(|dimension| dimension.leaf);
        let row = if outer.is_empty() { WindowDimension { size: 1, stored: 1, leaf: 1 } } else { outer.remove(0) };
        for mut count in 0..self.len() / row.size {
            let (mut stored, mut leaf) = (0, self.leaf);
            for dimension in &outer {
                let index = count % dimension.size;
                (stored, leaf) = (stored + index * dimension.stored, leaf + index * dimension.leaf);
                count /= dimension.size;
            }
            visit(stored, leaf, row);
        }
    }

    /// Copies the window from `tensor`, whose dtype is `stored`, into the bytes of a `leaf` of `dtype`.
    pub fn read(&self, tensor: &Span, stored: DType, leaf: &mut [u8], dtype: DType) -> Result<()> {
        let (mut slab, copy, [source_size, target_size]) =
            (Vec::new(), copier(stored, dtype), [stored.size(), dtype.size()]);
        self.slabs(&mut |part| {
            let fill = |bytes: &mut [u8]| {
                tensor.read_at((part.stored * source_size) as u64, bytes)?;
                ensure!(
                    are_values(bytes, stored),
                    Checkpoint,
                    "the tensor holds a bool that is neither 0 nor 1, so the file is damaged"
                );
                Ok(())
            };
            if stored == dtype && part.is_one_run() {
                return fill(&mut leaf[part.leaf * target_size..][..part.len() * target_size]);
            }
            slab.resize(part.extent() * source_size, 0);
            fill(&mut slab)?;
            part.rows(|source, target, row| {
                copy(&slab[source * source_size..], row.stored, &mut leaf[target * target_size..], row.leaf, row.size);
            });
            Ok(())
        })
    }

    /// The inverse of [`read`](Self::read). Elements of the tensor that are outside the window keep their values.
    pub fn write(&self, tensor: &Span, stored: DType, leaf: &[u8], dtype: DType) -> Result<()> {
        let (mut slab, copy, [source_size, target_size]) =
            (Vec::new(), copier(dtype, stored), [dtype.size(), stored.size()]);
        self.slabs(&mut |part| {
            slab.resize(part.extent() * target_size, 0);
            if part.extent() > part.len() {
                tensor.read_at((part.stored * target_size) as u64, &mut slab)?;
            }
            part.rows(|target, source, row| {
                copy(&leaf[source * source_size..], row.leaf, &mut slab[target * target_size..], row.stored, row.size);
            });
            tensor.write_at((part.stored * target_size) as u64, &slab)
        })
    }
}

/// A strided copy. Its arguments are the source, the source stride, the target, the target stride and the element
/// count.
type Copier = fn(&[u8], usize, &mut [u8], usize, usize);

/// Chooses the copy function for two dtypes, which must be equal, or both floats of at least 16 bits.
fn copier(from: DType, to: DType) -> Copier {
    fn each<const A: usize, const B: usize>(
        (from, from_step): (&[u8], usize),
        (to, to_step): (&mut [u8], usize),
        count: usize,
        convert: impl Fn([u8; A]) -> [u8; B],
    ) {
        let pairs = from.as_chunks().0.iter().step_by(from_step).zip(to.as_chunks_mut().0.iter_mut().step_by(to_step));
        pairs.take(count).for_each(|(from, to)| *to = convert(*from));
    }
    fn same<const N: usize>(from: &[u8], from_step: usize, to: &mut [u8], to_step: usize, count: usize) {
        match (from_step, to_step) {
            (1, 1) => to[..count * N].copy_from_slice(&from[..count * N]),
            _ => each::<N, N>((from, from_step), (to, to_step), count, |element| element),
        }
    }
    macro_rules! converter {
        ($from:ty, $wide:ty, $narrow:expr) => {
            |from, from_step, to, to_step, count| {
                let convert = |bytes| $narrow(<$wide>::from(<$from>::from_le_bytes(bytes))).to_le_bytes();
                each((from, from_step), (to, to_step), count, convert)
            }
        };
    }
    macro_rules! from {
        ($from:ty, $wide:ty, $constructor:ident) => {
            match to {
                DType::F16 => converter!($from, $wide, f16::$constructor),
                DType::BF16 => converter!($from, $wide, bf16::$constructor),
                DType::F32 => converter!($from, $wide, |x| x as f32),
                _ => converter!($from, $wide, f64::from),
            }
        };
    }
    match (from == to, from.size()) {
        (true, 1) => same::<1>,
        (true, 2) => same::<2>,
        (true, 4) => same::<4>,
        (true, _) => same::<8>,
        (false, 2) if from == DType::F16 => from!(f16, f32, from_f32),
        (false, 2) => from!(bf16, f32, from_f32),
        (false, 4) => from!(f32, f32, from_f32),
        (false, _) => from!(f64, f64, from_f64),
    }
}
