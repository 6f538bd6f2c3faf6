//! Kernels for ragged lists. Each list is a range `start..stop` of one shared content array.

use std::sync::OnceLock;

use crate::crew::share;
use crate::simd::{InstructionSet, Simd, Vectorized};

/// The lists in one task.
const TASK_SIZE: usize = 1 << 14;
/// A list of at most this many elements is summed without a branch on its length, which would be mispredicted.
const SHORT: usize = 16;
/// A longer list is summed from blocks of this many elements, and those from blocks of blocks.
const BLOCK: usize = 64;

/// Moves the bounds whose flags are set to the front of `kept`, in their order, and fills the rest with `fill`.
/// Returns the number of bounds that were kept.
pub fn select(flags: &[u8], bounds: [&[i32]; 2], kept: [&mut [i32]; 2], fill: i32) -> usize {
    let mut counts = vec![0; flags.len().div_ceil(TASK_SIZE)];
    share(counts.iter_mut().zip(flags.chunks(TASK_SIZE)), |(count, flags)| {
        *count = flags.iter().map(|&flag| u16::from(flag != 0)).sum::<u16>().into();
    });
    // Each task writes its own bounds at the front, and as many fills as it dropped bounds at the back.
    let (mut tasks, mut rest) = (Vec::new(), kept);
    for (index, (flags, &count)) in flags.chunks(TASK_SIZE).zip(&counts).enumerate() {
        let front = rest.each_mut().map(|rest| rest.split_off_mut(..count).expect("room for every list"));
        let back = rest.each_mut().map(|rest| {
            let first = rest.len() - (flags.len() - count);
            rest.split_off_mut(first..).expect("room for every list")
        });
        tasks.push((flags, bounds.map(|bounds| &bounds[index * TASK_SIZE..]), front, back));
    }
    share(tasks.into_iter(), |(flags, [starts, stops], [kept_starts, kept_stops], back)| {
        let (mut place, kept_stops) = (0, &mut kept_stops[..kept_starts.len()]);
        // A dropped list is written too, and then overwritten.
        for ((&flag, &start), &stop) in flags.iter().zip(starts).zip(stops) {
            if place >= kept_starts.len() {
                break;
            }
            (kept_starts[place], kept_stops[place]) = (start, stop);
            place += usize::from(flag != 0);
        }
        back.into_iter().for_each(|back| back.fill(fill));
    });
    counts.iter().sum()
}

/// A number that lists are summed in. Integers wrap.
pub trait Term: Copy + Default + Send + Sync {
    fn plus(self, other: Self) -> Self;

    /// Returns `self` if `mask` is -1, and zero if it is 0.
    fn masked(self, mask: i32) -> Self;
}

macro_rules! terms {
    ($($float:ty, $integer:ty;)*) => {$(
        impl Term for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn masked(self, mask: i32) -> Self {
                self & Self::from(mask)
            }
        }

        impl Term for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn masked(self, mask: i32) -> Self {
                Self::from_bits(self.to_bits().cast_signed().masked(mask).cast_unsigned())
            }
        }
    )*};
}

terms! { f32, i32; f64, i64; }

/// The sum of each list. Lists may overlap, and bounds are clamped to the content.
pub fn sum<T: Term>(content: &[T], starts: &[i32], stops: &[i32], sums: &mut [T]) {
    let level = Level { terms: content, above: OnceLock::new() };
    let tasks = sums.chunks_mut(TASK_SIZE).zip(starts.chunks(TASK_SIZE).zip(stops.chunks(TASK_SIZE)));
    // Compiled for AVX-512, the sums of short lists take three times as long as with AVX2.
    let instructions = InstructionSet::best_narrow();
    share(tasks, |(sums, (starts, stops))| instructions.run(Sums { level: &level, starts, stops, sums }));
}

struct Sums<'a, T> {
    level: &'a Level<'a, T>,
    starts: &'a [i32],
    stops: &'a [i32],
    sums: &'a mut [T],
}

impl<T: Term> Vectorized for Sums<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let terms = self.level.terms;
        for ((sum, &start), &stop) in self.sums.iter_mut().zip(self.starts).zip(self.stops) {
            let stop = (stop.max(0) as usize).min(terms.len());
            let start = (start.max(0) as usize).min(stop);
            *sum = match terms[start..].first_chunk() {
                Some(window) if stop - start <= SHORT => sum_of_first(window, stop - start),
                _ => self.level.sum(start, stop),
            };
        }
    }
}

#[inline(always)]
fn sum_of_first<T: Term>(window: &[T; SHORT], count: usize) -> T {
    static MASKS: [[i32; SHORT]; 2] = [[-1; SHORT], [0; SHORT]];
    let masks = &MASKS.as_flattened()[SHORT - count..][..SHORT];
    let mut terms = [T::default(); SHORT];
    for lane in 0..SHORT {
        terms[lane] = window[lane].masked(masks[lane]);
    }
    pairwise(terms)
}

#[inline(always)]
fn pairwise<T: Term>(mut terms: [T; SHORT]) -> T {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            terms[lane] = terms[lane].plus(terms[lane + half]);
        }
    }
    // As in XLA's sums, which start from zero, a list of negative zeros gives a positive one.
    terms[0].plus(T::default())
}

/// The content, with the sums of its blocks once a long list needs them.
struct Level<'a, T> {
    terms: &'a [T],
    above: OnceLock<Vec<Vec<T>>>,
}

impl<T: Term> Level<'_, T> {
    /// Its time grows with the logarithm of the length, and so does its rounding error.
    #[inline(never)]
    fn sum(&self, mut start: usize, mut stop: usize) -> T {
        let (mut terms, mut sum) = (self.terms, T::default());
        for height in 0.. {
            if stop - start <= 4 * BLOCK {
                break;
            }
            let (first, end) = (start.div_ceil(BLOCK), stop / BLOCK);
            sum = sum.plus(sum_of(&terms[start..first * BLOCK])).plus(sum_of(&terms[end * BLOCK..stop]));
            (terms, start, stop) = (&self.above.get_or_init(|| block_sums(self.terms))[height], first, end);
        }
        sum.plus(sum_of(&terms[start..stop]))
    }
}

fn block_sums<T: Term>(content: &[T]) -> Vec<Vec<T>> {
    let of_blocks = |terms: &[T]| terms.chunks_exact(BLOCK).map(sum_of).collect::<Vec<_>>();
    std::iter::successors(Some(of_blocks(content)), |level| (level.len() >= BLOCK).then(|| of_blocks(level))).collect()
}

#[inline(always)]
fn sum_of<T: Term>(terms: &[T]) -> T {
    let (mut sums, (rows, rest)) = ([T::default(); SHORT], terms.as_chunks::<SHORT>());
    for row in rows {
        sums = std::array::from_fn(|lane| sums[lane].plus(row[lane]));
    }
    sums.iter_mut().zip(rest).for_each(|(sum, &term)| *sum = sum.plus(term));
    pairwise(sums)
}
