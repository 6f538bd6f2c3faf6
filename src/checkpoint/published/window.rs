//! Moving elements between a stored tensor and a leaf, a slab at a time, on the host.
//!
//! Through XLA, a transpose or a cast would need a second copy of the leaf, and a program for each shape.

use half::{bf16, f16};

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::are_values;
use crate::store::span::Span;

/// How many stored elements are held at once: few enough to stay in the processor's cache.
const SLAB: usize = 1 << 17;

/// A gap of this many elements is cheaper to skip, at the cost of another system call, than to read.
const LONG_GAP: usize = 1 << 11;

/// A size, with the distance between its entries in the tensor and in the leaf.
#[derive(Clone, Copy, Debug)]
pub(super) struct OverlapDimension {
    pub size: usize,
    pub stored: usize,
    pub leaf: usize,
}

/// The elements that a tensor and a leaf share. All is counted in elements.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedElements {
    pub stored: usize,
    pub leaf: usize,
    pub dimensions: Vec<OverlapDimension>,
}

impl SharedElements {
    pub fn len(&self) -> usize {
        self.dimensions.iter().map(|dimension| dimension.size).product()
    }

    /// From the first stored element to the last, with any gaps.
    fn extent(&self) -> usize {
        1 + self.dimensions.iter().map(|dimension| (dimension.size - 1) * dimension.stored).sum::<usize>()
    }

    /// Whether the elements follow each other, in one order, in both the tensor and the leaf.
    fn is_one_run(&self) -> bool {
        self.extent() == self.len() && self.dimensions.iter().all(|own| own.size == 1 || own.stored == own.leaf)
    }

    /// The length of the stretches of the leaf within which the tensor has another order. To read a part of one would
    /// be to read all of it.
    pub fn grain(&self) -> usize {
        let mut long: Vec<&OverlapDimension> = self.dimensions.iter().filter(|dimension| dimension.size > 1).collect();
        long.sort_by_key(|dimension| dimension.leaf);
        let is_transposed = |&index: &usize| long[..index].iter().any(|faster| faster.stored > long[index].stored);
        (0..long.len()).rfind(is_transposed).map_or(0, |index| long[index].leaf * long[index].size)
    }

    /// Shows `visit` the parts of the window in the tensor's order, none longer than a slab.
    fn slabs(&self, visit: &mut dyn FnMut(&Self) -> Result<()>) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        let long = self.dimensions.iter().enumerate().filter(|(_, dimension)| dimension.size > 1);
        let Some((index, outer)) = long.max_by_key(|(_, dimension)| dimension.stored) else { return visit(self) };
        // A transpose is slow unless it takes many rows at a time.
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

    /// Shows `visit` each row along the leaf's fastest dimension: where it starts in the slab and in the leaf.
    fn rows(&self, mut visit: impl FnMut(usize, usize, OverlapDimension)) {
        let mut outer: Vec<OverlapDimension> = self.dimensions.iter().copied().filter(|own| own.size > 1).collect();
        outer.sort_by_key(|dimension| dimension.leaf);
        let row = if outer.is_empty() { OverlapDimension { size: 1, stored: 1, leaf: 1 } } else { outer.remove(0) };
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

    /// Copies the window from a `tensor` of the type `stored` to the bytes of a `leaf` of `dtype`.
    pub fn read(&self, tensor: &Span, stored: DType, leaf: &mut [u8], dtype: DType) -> Result<()> {
        let (mut slab, copy, [from, to]) = (Vec::new(), copier(stored, dtype), [stored.size(), dtype.size()]);
        self.slabs(&mut |part| {
            let fill = |bytes: &mut [u8]| {
                tensor.read_at((part.stored * from) as u64, bytes)?;
                ensure!(are_values(bytes, stored), Checkpoint, "a bool is neither 0 nor 1");
                Ok(())
            };
            if stored == dtype && part.is_one_run() {
                return fill(&mut leaf[part.leaf * to..][..part.len() * to]);
            }
            slab.resize(part.extent() * from, 0);
            fill(&mut slab)?;
            part.rows(|source, target, row| {
                copy(&slab[source * from..], row.stored, &mut leaf[target * to..], row.leaf, row.size);
            });
            Ok(())
        })
    }

    /// The opposite of [`read`](Self::read). The tensor's other elements stay as they are.
    pub fn write(&self, tensor: &Span, stored: DType, leaf: &[u8], dtype: DType) -> Result<()> {
        let (mut slab, copy, [from, to]) = (Vec::new(), copier(dtype, stored), [dtype.size(), stored.size()]);
        self.slabs(&mut |part| {
            slab.resize(part.extent() * to, 0);
            if part.extent() > part.len() {
                tensor.read_at((part.stored * to) as u64, &mut slab)?;
            }
            part.rows(|target, source, row| {
                copy(&leaf[source * from..], row.leaf, &mut slab[target * to..], row.stored, row.size);
            });
            tensor.write_at((part.stored * to) as u64, &slab)
        })
    }
}

/// Copies a number of elements, given the distance between them on each side.
type Copier = fn(&[u8], usize, &mut [u8], usize, usize);

/// The two types are the same, or both floats of at least 16 bits.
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
