//! axtree's side of the benchmarks. `benches/compare.py` runs them and compares them with the peers.
//!
//! Every timing waits for its results.

#[cfg(feature = "hub")]
mod accelerator;
mod attention;
mod compiling;
mod layouts;
#[cfg(feature = "hub")]
mod models;
mod resize;
#[cfg(feature = "hub")]
mod resnet;
mod trees;

use axtree::prelude::*;

fn main() {
    // Some measurements cover a whole process, so they are separate command-line modes and not divan benchmarks.
    match std::env::args().nth(1).as_deref() {
        #[cfg(feature = "hub")]
        Some("--accelerator") => accelerator::run(&std::env::args().skip(2).collect::<Vec<_>>()).unwrap(),
        Some("--first-resize") => resize::first().unwrap(),
        #[cfg(feature = "hub")]
        Some("--model") => models::run(&std::env::args().nth(2).unwrap()).unwrap(),
        Some("--compile") => {
            let [work, count] = [2, 3].map(|place| std::env::args().nth(place).unwrap());
            compiling::run(&work, count.parse().unwrap()).unwrap();
        }
        Some("--soak") => trees::soak().unwrap(),
        _ => divan::main(),
    }
}

/// Writes the leaves of `tree`, in order and as f32, where `compare.py` checks them against a peer.
fn record(name: &str, tree: &dyn Tree) {
    let Some(folder) = std::env::var_os("AXTREE_BENCH_RESULTS") else { return };
    let mut bytes = Vec::new();
    for leaf in tree_leaves(tree).unwrap() {
        bytes.extend_from_slice(leaf.cast(DType::F32).unwrap().to_host().unwrap().as_bytes());
    }
    std::fs::write(std::path::Path::new(&folder).join(name), bytes).unwrap();
}

/// Times `work` until its result is ready. An untimed first run compiles it, and its result is recorded as `name`.
fn time<T: Tree>(bencher: divan::Bencher, name: &str, mut work: impl FnMut() -> Result<T>) {
    record(name, &work().unwrap());
    bencher.bench_local(|| block_until_ready(&work().unwrap()).unwrap());
}
