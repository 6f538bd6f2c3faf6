//! Checkpoints that several hosts write and read.

use std::collections::BTreeMap;
use std::path::Path;

use axtree::checkpoint::SaveOptions;
use axtree::devices::{Sharding, barrier, gather, host_count, host_rank, shard};
use axtree::prelude::*;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{assert_fails, counting, on_line};

/// The total size of the two large leaves. The other leaves are negligible in comparison.
const LARGE: u64 = 2 * (4 << 20);

#[derive(Clone, Tree)]
struct State {
    /// Each shard of this leaf is one contiguous range of the file. A shard of `by_columns` is a short range in each
    /// row.
    by_rows: NamedArray,
    by_columns: Stacked<NamedArray>,
    small: BTreeMap<String, NamedArray>,
    /// These leaves are not on any mesh.
    local: (NamedArray, NamedArray),
}

fn state(first: usize, sharding: Option<&Sharding>) -> Result<State> {
    let small = [
        ("split", counting(first, [("few", 3), ("row", 16)])?.cast(DType::BF16)?),
        ("whole", counting(first, [("few", 3)])?),
        ("empty", counting(first, [("row", 16), ("none", 0)])?),
    ];
    let spread = (
        counting(first, [("row", 1024), ("wide", 1024)])?,
        // The stacked axis is not the first, so the leaf's element order differs from the file's.
        Stacked::new(("layer", 2), counting(first, [("tall", 512), ("layer", 2), ("row", 1024)])?)?,
        BTreeMap::from(small.map(|(name, leaf)| (name.to_owned(), leaf))),
    );
    let (by_rows, by_columns, small) = sharding.map_or(Ok(spread.clone()), |sharding| shard(&spread, sharding))?;
    Ok(State { by_rows, by_columns, small, local: (NamedArray::scalar(first as i32), counting(first, [("few", 3)])?) })
}

fn in_shards() -> SaveOptions {
    SaveOptions::new().shard_bytes(3 << 20)
}

/// Returns the result of `work`, and the number of bytes that this process read or wrote meanwhile, according to
/// `counter` in `/proc/self/io`. Socket traffic through `send` and `recv` is not counted.
fn counted<T>(counter: &str, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let count = || {
        let text = std::fs::read_to_string("/proc/self/io").expect("the kernel's counters");
        text.lines().find_map(|line| line.strip_prefix(counter)?.trim().parse::<u64>().ok()).expect("the counter")
    };
    let before = count();
    work().map(|result| (result, count() - before))
}

pub fn check(folder: &Path) -> Result<()> {
    let sharding = on_line(&[("row", "data")])?;
    let (spread, here) = (state(0, Some(&sharding))?, state(0, None)?);
    let is_a_share = |bytes: u64| bytes.abs_diff(LARGE / host_count() as u64) < 256 << 10;

    checkpoint::save(&spread, folder.join("hosts.safetensors"))?;
    let ((), written) = counted("wchar:", || checkpoint::save_with(&spread, folder.join("hosts"), &in_shards()))?;
    assert!(is_a_share(written), "host {} wrote {written} bytes", host_rank());

    // The hosts launch other programs while this checkpoint is being written.
    let saving = checkpoint::save_in_background(&spread, folder.join("background"), &in_shards())?;
    spread.by_rows.max(..)?.item::<f32>()?;
    saving.wait()?;

    // A tree that is entirely on one host is saved by that host alone.
    if host_rank() == 1 {
        checkpoint::save(&here, folder.join("alone.safetensors"))?;
        checkpoint::save_with(&here, folder.join("alone"), &in_shards())?;
    }
    barrier("host 1 has saved")?;

    let template = state(5, Some(&sharding))?;
    checkpoint::load(&template, folder.join("alone.safetensors"))?;
    let (loaded, read) = counted("rchar:", || checkpoint::load(&template, folder.join("hosts")))?;
    assert!(is_a_share(read), "host {} read {read} bytes", host_rank());
    assert_eq!(loaded.by_columns.stacked().shard_axes()?, spread.by_columns.stacked().shard_axes()?);
    for (loaded, expected) in tree_leaves(&gather(&loaded)?)?.into_iter().zip(tree_leaves(&here)?) {
        assert!(loaded.to_host()?.as_bytes() == expected.to_host()?.as_bytes(), "{loaded:?}");
    }

    // Every host gets the error, and the job continues.
    assert_fails(checkpoint::save_with(&spread, folder, &in_shards()), &["which is not a shard or an index"]);
    let own = folder.join(format!("disk-{}", host_rank()));
    assert_fails(checkpoint::save(&spread, own.join("state.safetensors")), &["host 1", "a disk that all hosts share"]);
    assert!(!own.exists());
    checkpoint::save_with(&spread, folder.join("hosts"), &in_shards())
}

/// Saves a `version` of the state. The host whose rank is `fault` may write only the first 512 KiB of a file. When it
/// writes past that, the kernel kills it, or fails the write if SIGXFSZ is ignored.
pub fn save(path: &str, version: usize, fault: &str) -> Result<()> {
    let state = state(version, Some(&on_line(&[("row", "data")])?))?;
    if fault == host_rank().to_string() {
        setrlimit(Resource::Fsize, Rlimit { current: Some(512 << 10), maximum: Some(512 << 10) }).expect("a limit");
    }
    checkpoint::save_with(&state, path, &in_shards())
}
