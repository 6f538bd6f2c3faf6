//! Ragged lists of millions of elements, and Adam on many small leaves, packed and not.

use axtree::Ragged;
use axtree::arena::{Arena, Kind, Layout, pack};
use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use divan::Bencher;

use crate::record;

/// In millions of elements.
const SIZES: [usize; 3] = [1, 10, 40];

/// Pseudo-random numbers in 0..1. The peer's `noise` uses the same hash, and gets the same numbers.
fn noise(count: usize, stream: u32) -> impl Iterator<Item = f32> {
    (0..count as u32).map(move |index| {
        let mut x = index.wrapping_add(stream << 28);
        for factor in [0x7feb_352d, 0x846c_a68b] {
            x = (x ^ (x >> 16)).wrapping_mul(factor);
        }
        (x >> 8) as f32 / (1 << 24) as f32
    })
}

/// Lists of 0 to 10 numbers, half of which are positive, and a mask that keeps half of the lists.
fn lists(millions: usize) -> Result<(Ragged<NamedArray>, NamedArray)> {
    let (count, mut offsets) = (millions * 200_000, vec![0]);
    noise(count, 0).for_each(|x| offsets.push(offsets[offsets.len() - 1] + (x * 11.0) as u32));
    let values: Vec<f32> = noise(offsets[count] as usize, 1).map(|x| x - 0.5).collect();
    let content = NamedArray::from_slice(&values, [("element", values.len())])?;
    let lists = Ragged::from_offsets(&NamedArray::from_slice(&offsets, [("list", count + 1)])?, &content, "element")?;
    let slots = lists.list_axis()?;
    Ok((lists, NamedArray::from_slice(&noise(slots.size(), 2).map(|x| x < 0.5).collect::<Vec<_>>(), [slots])?))
}

type Operation = fn(&Ragged<NamedArray>, &NamedArray) -> Result<Ragged<NamedArray>>;

/// Times `operation`, and records the sizes and the elements of its result.
fn time_lists(bencher: Bencher, name: &str, millions: usize, operation: Operation) {
    let (lists, mask) = lists(millions).unwrap();
    let result = operation(&lists, &mask).unwrap().to_vecs::<f32>().unwrap();
    let flat: Vec<f32> = result.iter().map(|list| list.len() as f32).chain(result.concat()).collect();
    record(&format!("{name}-{millions}"), &NamedArray::from_slice(&flat, [("all", flat.len())]).unwrap());
    bencher.bench_local(|| block_until_ready(&operation(&lists, &mask).unwrap()).unwrap());
}

#[divan::bench(args = SIZES, sample_count = 15)]
fn filter(bencher: Bencher, millions: usize) {
    time_lists(bencher, "filter", millions, |lists, _| lists.filter(|x| x.gt(0.0)));
}

#[divan::bench(args = SIZES, sample_count = 15)]
fn select(bencher: Bencher, millions: usize) {
    time_lists(bencher, "select", millions, Ragged::select);
}

#[divan::bench(args = SIZES, sample_count = 15)]
fn select_packed(bencher: Bencher, millions: usize) {
    time_lists(bencher, "select_packed", millions, |lists, mask| lists.select(mask)?.packed());
}

#[divan::bench(args = SIZES, sample_count = 15)]
fn sum(bencher: Bencher, millions: usize) {
    let (lists, _) = lists(millions).unwrap();
    record(&format!("sum-{millions}"), &lists.sum().unwrap().slice("list", ..lists.len().unwrap()).unwrap());
    bencher.bench_local(|| block_until_ready(&lists.sum().unwrap()).unwrap());
}

/// 256 leaves of 8 by 8.
fn leaves(stream: u32) -> Vec<NamedArray> {
    let values: Vec<f32> = noise(256 * 64, stream).map(|x| x - 0.5).collect();
    values.chunks(64).map(|leaf| NamedArray::from_slice(leaf, [("in", 8), ("out", 8)]).unwrap()).collect()
}

/// Times jitted steps, and records the parameters after the first three.
fn time_adam<T: Tree + Clone>(bencher: Bencher, name: &str, mut params: T, grads: T) {
    let mut optimizer = Adam::new(1e-2).init(&params).unwrap();
    let step = jit(Optimizer::update::<T>);
    (0..3).for_each(|_| step.call(&mut optimizer, &mut params, &grads).unwrap());
    record(name, &params);
    bencher.bench_local(|| {
        step.call(&mut optimizer, &mut params, &grads).and_then(|()| block_until_ready(&params)).unwrap();
    });
}

#[divan::bench(min_time = 0.5)]
fn adam_unpacked(bencher: Bencher) {
    time_adam(bencher, "adam_unpacked", leaves(3), leaves(4));
}

#[divan::bench(min_time = 0.5)]
fn adam_packed(bencher: Bencher) {
    time_adam(bencher, "adam_packed", pack(&leaves(3)).unwrap(), pack(&leaves(4)).unwrap());
}

/// A step that reads and writes small entries in an arena that also has a large unused entry. If the arena is updated
/// in place, the size of that entry does not affect the time.
#[divan::bench(args = [1, 256], min_time = 0.3)]
fn arena_step(bencher: Bencher, megabytes: usize) {
    let shape = |axes: &[(&str, usize)]| NamedArray::placeholder(axes, DType::F32).unwrap();
    let layout = Layout::new()
        .add("idle", Kind::fixed(), &shape(&[("idle", megabytes << 18)]))
        .and_then(|layout| layout.add("weight", Kind::fixed(), &shape(&[("hidden", 64), ("next", 64)])))
        .and_then(|layout| layout.add("state", Kind::time(1), &shape(&[("hidden", 64)])));
    let mut arena = Arena::new(&layout.unwrap(), 4, 4).unwrap();
    let step = jit(|arena: &mut Arena| {
        arena.apply_context(&arena.take_context()?)?;
        let (before, weight) = (arena.read_with_context("state")?.slice("time", ..4)?, arena.read("weight")?);
        arena.write("state", &before.dot(&weight, "hidden")?.rename("next", "hidden")?.tanh()?)?;
        (arena.read("state")? - before)?.dot(&weight, "hidden")
    });
    crate::time(bencher, &format!("arena_step-{megabytes}"), || step.call(&mut arena));
}
