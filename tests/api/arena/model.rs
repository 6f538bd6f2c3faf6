//! Random sequences of operations, against one vector for each entry.

use axtree::arena::{Arena, Kind, Layout};
use axtree::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

struct Entry {
    path: String,
    /// 0 for a fixed entry, 1 with a batch axis, and 2 with time too.
    rank: usize,
    backward: bool,
    width: usize,
    context_rows: usize,
    context: Vec<i32>,
    values: Vec<i32>,
}

struct Model {
    entries: Vec<Entry>,
    time: usize,
    batch: usize,
    capacity: usize,
}

impl Entry {
    fn axes(&self, time: usize, batch: usize) -> Vec<(&str, usize)> {
        [("time", time), ("batch", batch), ("feature", self.width)][2 - self.rank..].to_vec()
    }
}

impl Model {
    fn resize(&mut self, time: usize, batch: usize) {
        if (time, batch) == (self.time, self.batch) {
            return;
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.rank > 0 || entry.backward) {
            entry.values = vec![0; entry.axes(time, batch).iter().map(|axis| axis.1).product()];
            entry.context = vec![0; entry.context_rows * batch * entry.width];
        }
        let total = self.entries.iter().map(|entry| entry.values.len() + entry.context.len()).sum();
        (self.time, self.batch, self.capacity) = (time, batch, self.capacity.max(total));
    }
}

fn build(rng: &mut StdRng) -> Result<(Arena, Model)> {
    let (mut layout, mut entries) = (Layout::new(), Vec::new());
    for index in 0..5 {
        let (rank, backward, width) = (rng.random_range(0..4).min(2), rng.random_bool(0.4), rng.random_range(1..3));
        let context_rows = if rank == 2 { rng.random_range(0..4) } else { 0 };
        let kind = [Kind::fixed(), Kind::batch(), Kind::time(context_rows)][rank];
        let path = format!("{}.{index}", ["a", "b"][index % 2]);
        let shape = NamedArray::placeholder([("feature", width)], DType::I32)?;
        layout = layout.add(&path, if backward { kind.backward() } else { kind }, &shape)?;
        entries.push(Entry { path, rank, backward, width, context_rows, context: Vec::new(), values: vec![0; width] });
    }
    let mut model = Model { entries, time: 0, batch: 0, capacity: 0 };
    model.resize(2, 2);
    Ok((Arena::new(&layout, 2, 2)?, model))
}

fn step(rng: &mut StdRng, arena: &mut Arena, model: &mut Model) -> Result<()> {
    let (time, batch) = (model.time, model.batch);
    match rng.random_range(0..9) {
        0 | 1 => {
            let entry = &mut model.entries[rng.random_range(0..5)];
            entry.values.fill_with(|| rng.random());
            arena.write(&entry.path, &NamedArray::from_slice(&entry.values, entry.axes(time, batch))?)
        }
        2 | 3 => {
            let (subtree, mut flat) = (["a", "b"][rng.random_range(0..2)], Vec::new());
            for entry in model.entries.iter_mut().filter(|entry| entry.path.starts_with(subtree)) {
                entry.values.fill_with(|| rng.random());
                flat.extend_from_slice(&entry.values);
            }
            arena.write_flat(subtree, &NamedArray::from_slice(&flat, [("flat", flat.len())])?)?;
            assert_eq!(arena.read_flat(subtree)?.to_vec::<i32>()?, flat);
            Ok(())
        }
        4 => {
            let (time, batch) = (rng.random_range(0..4), rng.random_range(0..3));
            model.resize(time, batch);
            arena.resize(time, batch)
        }
        5 | 6 => {
            let last = |entry: &Entry| [&entry.context[..], &entry.values].concat().split_off(entry.values.len());
            let (carried, context) = (model.entries.iter().map(last).collect::<Vec<_>>(), arena.take_context()?);
            let time = rng.random_range(1..4);
            model.resize(time, batch);
            model.entries.iter_mut().zip(carried).for_each(|(entry, rows)| entry.context = rows);
            arena.resize(time, batch)?;
            arena.apply_context(&context)
        }
        7 => {
            model.entries.iter_mut().for_each(|entry| entry.context.fill(0));
            arena.clear_context()
        }
        _ => {
            let backward = model.entries.iter_mut().filter(|entry| entry.backward);
            backward.flat_map(|entry| entry.values.iter_mut().chain(&mut entry.context)).for_each(|x| *x = 0);
            arena.clear_backward()
        }
    }
}

#[test]
#[ignore = "slow"]
fn sequences_of_operations_agree_with_vectors() -> Result<()> {
    let read_all = jit(|arena: &Arena| {
        let read = |path| arena.read_with_context(path).or_else(|_| arena.read(path));
        ["a.0", "b.1", "a.2", "b.3", "a.4"].map(read).into_iter().collect::<Result<Vec<_>>>()
    });
    for seed in 0..4 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (mut arena, mut model) = build(&mut rng)?;
        for index in 0..30 {
            step(&mut rng, &mut arena, &mut model)?;
            let sizes = (arena.time(), arena.batch(), arena.capacity(DType::I32));
            assert_eq!(sizes, (model.time, model.batch, model.capacity), "seed {seed}, step {index}");
            for (array, entry) in read_all.call(&arena)?.iter().zip(&model.entries) {
                let expected = [&entry.context[..], &entry.values].concat();
                assert_eq!(array.to_vec::<i32>()?, expected, "`{}` for seed {seed}, step {index}", entry.path);
            }
        }
    }
    Ok(())
}
