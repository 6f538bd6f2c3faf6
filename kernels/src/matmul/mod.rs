//! Large matrix products (GEMM), accumulated in f32.
//!
//! The result is divided into blocks, which the threads take from a queue. The inner (contracted) axis is divided into
//! stretches. For each stretch, a thread packs its parts of both factors into panels, in the order in which it reads
//! them, and prefetches the next parts while it multiplies. So a factor can be row-major or column-major, and f32 or
//! bf16, and no transposed or converted copy of the whole factor is made.
//!
//! The order of each sum depends only on the length of the inner axis.

mod block;
mod factor;
mod pack;
mod patches;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use block::Worker;
pub use factor::{Elements, Factor};
pub use patches::{Patches, Slide};

use crate::crew::{share, thread_count};
use crate::simd::InstructionSet;

/// The largest block, and the length of a stretch. At these sizes, a thread's panels fit in its L2 cache.
const MOST_ROWS: usize = 192;
const MOST_COLUMNS: usize = 256;
const STRETCH: usize = 256;
/// The rows of a tile, which is the part of a block that is held in registers.
const TILE_ROWS: usize = 6;
/// The columns of the widest tile.
const WIDEST_TILE: usize = 64;

/// Whether this processor has the vector instructions that make the kernel faster than XLA.
pub fn is_fast() -> bool {
    InstructionSet::best() != InstructionSet::Baseline
}

/// Fills `out`, which is row-major, with the product of `left` and `right`. No size may be zero.
pub fn multiply(left: &Factor, right: &Factor, out: &mut [f32]) {
    multiply_with(left, right, out, |worker| InstructionSet::best().run(worker));
}

fn multiply_with(left: &Factor, right: &Factor, out: &mut [f32], run: impl Fn(Worker) + Sync) {
    let blocks = Blocks::new(left, right, out, thread_count());
    share(0..thread_count().min(blocks.count()), |_| run(Worker { left, right, blocks: &blocks }));
}

/// Computes several products of one shape at once. If `accumulates`, each is added to what its output holds.
pub(crate) fn multiply_each<'a>(
    lefts: &[Factor],
    rights: &[Factor],
    outs: impl Iterator<Item = &'a mut [f32]>,
    accumulates: bool,
) {
    let (count, threads) = (lefts.len(), thread_count());
    let blocks_of = |(index, out)| Blocks {
        accumulates,
        ..Blocks::new(&lefts[index], &rights[index], out, threads.div_ceil(count))
    };
    let blocks: Vec<Blocks> = outs.enumerate().map(blocks_of).collect();
    share(0..threads, |thread| {
        // Each thread starts at a different product, and goes on to help with the others.
        for index in (0..count).map(|offset| (thread * count / threads + offset) % count) {
            InstructionSet::best().run(Worker { left: &lefts[index], right: &rights[index], blocks: &blocks[index] });
        }
    });
}

/// The blocks of a result, each of which is taken by exactly one thread.
struct Blocks<'a> {
    out: *mut f32,
    rows: usize,
    columns: usize,
    height: usize,
    width: usize,
    /// Whether the product is added to `out`.
    accumulates: bool,
    taken: AtomicUsize,
    borrow: std::marker::PhantomData<&'a mut [f32]>,
}

// SAFETY: a thread writes only within the blocks that it took, and blocks do not overlap.
unsafe impl Sync for Blocks<'_> {}

#[derive(Clone)]
struct Block {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<'a> Blocks<'a> {
    /// Chooses blocks of equal size. If there are only a few, their number is one that `threads` can share evenly.
    fn new(left: &Factor, right: &Factor, out: &'a mut [f32], threads: usize) -> Self {
        let (rows, columns) = (left.outer(), right.outer());
        assert!(left.inner() == right.inner() && out.len() == rows * columns, "the sizes do not agree");
        let size = |whole: usize, parts: usize, step: usize| whole.div_ceil(parts).next_multiple_of(step);
        let (mut down, mut across) = (rows.div_ceil(MOST_ROWS), columns.div_ceil(MOST_COLUMNS));
        loop {
            let (height, width) = (size(rows, down, TILE_ROWS), size(columns, across, WIDEST_TILE));
            let count = rows.div_ceil(height) * columns.div_ceil(width);
            let is_even = count.next_multiple_of(threads) - count <= count / 16;
            if is_even || (height <= 8 * TILE_ROWS && width == WIDEST_TILE) {
                let (out, taken) = (out.as_mut_ptr(), AtomicUsize::new(0));
                return Self {
                    out,
                    rows,
                    columns,
                    height,
                    width,
                    accumulates: false,
                    taken,
                    borrow: std::marker::PhantomData,
                };
            }
            if width > height.max(WIDEST_TILE) || height <= 8 * TILE_ROWS { across += 1 } else { down += 1 }
        }
    }

    fn count(&self) -> usize {
        self.rows.div_ceil(self.height) * self.columns.div_ceil(self.width)
    }

    /// Takes the next block. Consecutive blocks use the same part of the larger factor, which then stays in the cache.
    fn take(&self) -> Option<Block> {
        let index = self.taken.fetch_add(1, Ordering::Relaxed);
        let (down, across) = (self.rows.div_ceil(self.height), self.columns.div_ceil(self.width));
        let (row, column) =
            if self.rows > self.columns { (index / across, index % across) } else { (index % down, index / down) };
        (index < self.count()).then(|| Block {
            rows: row * self.height..self.rows.min((row + 1) * self.height),
            columns: column * self.width..self.columns.min((column + 1) * self.width),
        })
    }
}
