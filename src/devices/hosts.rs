//! Functions for programs whose mesh spans several hosts.

use crate::error::{Result, ensure};
use crate::job::member;
use crate::origin::Origin;
use crate::runtime::{HostPart, Placement, Sharding};
use crate::trace::{NamedArray, is_tracing};
use crate::tree::{Tree, tree_map};

/// This process's rank in its [`Job`](super::Job), or 0 if it has joined none.
pub fn host_rank() -> usize {
    member().map_or(0, |member| member.rank())
}

/// The number of processes in this process's [`Job`](super::Job), or 1 if it has joined none.
pub fn host_count() -> usize {
    member().map_or(1, |member| member.hosts())
}

/// Waits until all hosts have called this with the same `name`. With one host, it returns immediately.
///
/// ```
/// use axtree::devices::{barrier, host_rank};
///
/// # let folder = tempfile::tempdir()?;
/// # let shared_file = folder.path().join("run.txt");
/// if host_rank() == 0 {
///     std::fs::write(&shared_file, "run 7")?;
/// }
/// barrier("the run's name is written")?;
/// assert_eq!(std::fs::read_to_string(&shared_file)?, "run 7");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// The job fails if another host reaches a different barrier or a launch instead, exits, dies, or is later than the
/// [step timeout](super::Job::step_timeout).
#[track_caller]
pub fn barrier(name: &str) -> Result<()> {
    let _origin = Origin::enter_caller();
    member().map_or(Ok(()), |member| member.exchange(&format!("the barrier `{name}`"), &[]).map(drop))
}

/// Builds one sharded tree from a different part on each host, such as each host's rows of a batch. It is the
/// counterpart of `jax.make_array_from_process_local_data`.
///
/// An axis that is sharded across hosts is as many times longer in the result as there are parts.
/// [`Sharding::host_part`] gives the number of parts, and the part that this host must supply. No data is sent between
/// hosts. With one host, the result is that of [`shard`](super::shard).
///
/// ```
/// use axtree::devices::{Device, Mesh, Sharding, gather, shard_parts};
/// use axtree::prelude::*;
///
/// let mesh = Mesh::new([("data", Device::of_all_hosts()?.len())])?;
/// let by_batch = Sharding::new(&mesh, [("batch", "data")])?;
/// let (part, parts) = by_batch.host_part("batch")?;
/// let rows: Vec<i32> = (0..64).skip(part * 64 / parts).take(64 / parts).collect();
/// let batch = shard_parts(&NamedArray::from_slice(&rows, [("batch", rows.len())])?, &by_batch)?;
/// assert_eq!(batch.sum("batch")?.item::<i32>()?, 63 * 64 / 2);
/// assert_eq!(gather(&batch)?.size(), 64);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - It is called inside a traced function, or a leaf is already sharded across hosts.
/// - The mesh does not divide an axis into equal parts for the hosts.
/// - An axis of this host's part is not divisible by the number of this host's shards along it.
#[track_caller]
pub fn shard_parts<T: Tree>(parts: &T, sharding: &Sharding) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(
        !is_tracing(),
        Device,
        "shard_parts: cannot be called inside a traced function, which sees global arrays; call it on the function's \
         arguments instead"
    );
    let assemble = |leaf: &NamedArray| {
        let part = HostPart::new(leaf.ty(), sharding)?;
        ensure!(
            !leaf.spans_hosts(),
            Device,
            "{} is already on a mesh of several hosts, but a host's local part was expected; to reshard it, use \
             `devices::shard`",
            leaf.ty()
        );
        match leaf.is_placeholder() {
            true => NamedArray::from_type(part.global.clone()).moved(Some(part.placement)),
            false => Ok(NamedArray::from_storage(part.global.clone(), part.upload(&leaf.read()?)?)),
        }
    };
    tree_map(parts, assemble).map_err(|error| error.context("shard_parts"))
}

/// A copy of `tree` with every leaf unsharded on this host's first device, where it can be read or used without the
/// other hosts. If the tree is sharded across hosts, all hosts must call this, and each gets a copy. See the example of
/// [`shard_parts`].
///
/// # Errors
/// - It is called inside a traced function.
/// - A leaf does not fit in one device's memory, or the job has failed.
#[track_caller]
pub fn gather<T: Tree>(tree: &T) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(
        !is_tracing(),
        Device,
        "gather: cannot be called inside a traced function, which runs on the devices of its arguments; gather the \
         function's results instead"
    );
    let gather = |leaf: &NamedArray| match leaf.placement() {
        Some(placement) if leaf.spans_hosts() && placement.shards() > 1 => {
            leaf.replaced(Placement::replicated(placement.grid), None)
        }
        _ => leaf.moved(None),
    };
    tree_map(tree, gather).map_err(|error| error.context("gather"))
}
