//! Tree functions on many small leaves: 32 blocks of 4 linear layers, and ten times as many.

use axtree::prelude::*;
use divan::Bencher;

use crate::time;

const BLOCKS: [usize; 2] = [32, 320];

#[derive(Clone, Tree)]
struct Linear {
    weight: NamedArray,
    bias: NamedArray,
}

/// Leaf `i` holds `i`, `i + 1`, and so on.
fn model(blocks: usize) -> Vec<[Linear; 4]> {
    let leaf = |index: usize, axes: &[(&str, usize)]| {
        let values: Vec<f32> = (index..).take(8usize.pow(axes.len() as u32)).map(|value| value as f32).collect();
        NamedArray::from_slice(&values, axes).unwrap()
    };
    let linear =
        |index| Linear { weight: leaf(2 * index, &[("in", 8), ("out", 8)]), bias: leaf(2 * index + 1, &[("out", 8)]) };
    (0..blocks).map(|block| std::array::from_fn(|layer| linear(4 * block + layer))).collect()
}

#[divan::bench(args = BLOCKS, min_time = 0.3)]
fn flatten(bencher: Bencher, blocks: usize) {
    let model = model(blocks);
    crate::record(&format!("flatten-{blocks}"), &tree_flatten(&model).unwrap().0);
    bencher.bench_local(|| drop(tree_flatten(&model).unwrap()));
}

#[divan::bench(args = BLOCKS, min_time = 0.3)]
fn identity_map(bencher: Bencher, blocks: usize) {
    let model = model(blocks);
    let map = || tree_map(&model, |x| Ok(x.clone())).unwrap();
    crate::record(&format!("identity_map-{blocks}"), &map());
    bencher.bench_local(|| drop(map()));
}

#[divan::bench(args = BLOCKS, min_time = 0.5)]
fn eager_map(bencher: Bencher, blocks: usize) {
    let model = model(blocks);
    time(bencher, &format!("eager_map-{blocks}"), || tree_map(&model, |x| x * 2.0));
}

#[divan::bench(args = BLOCKS, min_time = 0.5)]
fn jitted_map(bencher: Bencher, blocks: usize) {
    let model = model(blocks);
    let double = jit(|model: &Vec<[Linear; 4]>| tree_map(model, |x| x * 2.0));
    time(bencher, &format!("jitted_map-{blocks}"), || double.call(&model));
}

/// Prints the resident memory after each fifth of a million eager calls, and of ten thousand jitted steps.
pub fn soak() -> Result<()> {
    fn report(what: &str, calls: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<()> {
        print!("{what}:");
        for fifth in 0..5 {
            (fifth * calls / 5..(fifth + 1) * calls / 5).try_for_each(&mut call)?;
            let status = std::fs::read_to_string("/proc/self/status").map_err(axtree::Error::other)?;
            print!(" {}", status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("?").trim());
        }
        println!();
        Ok(())
    }
    let mut model = model(32);
    let mut x = model[0][0].weight.clone();
    report("eager calls", 1_000_000, |call| (&x + call as f64).map(|sum| x = sum))?;
    let step = jit(|model: &mut Vec<[Linear; 4]>| axtree::tree_map_in_place(model, |x| x * 0.5));
    report("jitted steps", 10_000, |_| step.call(&mut model))
}
