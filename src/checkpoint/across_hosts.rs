//! Saving and loading a tree that is sharded across several hosts.
//!
//! The files are the same as a single process would write. Host 0 creates them in a hidden folder, on a disk that all
//! hosts share. Each host writes its shards at their offsets and syncs them. Host 0 renames the output only after every
//! host has reported success.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

use super::draft::{CheckpointDraft, SaveOptions};
use super::leaf::LeafSpans;
use super::manifest::{Manifest, SavedLeaf};
use super::slabs::io_placement;
use crate::error::{Error, Result, err};
use crate::job::{Member, member};
use crate::runtime::{ByteSink, Constraint};
use crate::store::header::Encoded;
use crate::store::output::JoinedOutput;
use crate::store::text::Plain;
use crate::store::weights::Weights;
use crate::trace::NamedArray;
use crate::tree::{Tree, leaves};

/// Returns this process's job if the tree spans hosts, which must then save it together.
pub(super) fn job_for(manifest: &Manifest) -> Option<&'static Member> {
    member().filter(|_| manifest.leaves.iter().any(SavedLeaf::spans_hosts))
}

/// Checks that all hosts are about to load a checkpoint with the same file name into `template`, and fails the job
/// otherwise. Hosts that each look for the latest checkpoint may find different ones, and would then mix shards of
/// both.
///
/// Returns this process's job if the template spans hosts.
pub(super) fn agree_on_load(template: &dyn Tree, path: &Path) -> Result<Option<&'static Member>> {
    let Some(member) = member() else { return Ok(None) };
    let mut spans_hosts = false;
    leaves(template, |_, leaf| {
        spans_hosts |= leaf.placement().is_some_and(|placement| placement.grid.spans_hosts());
        Ok(())
    })?;
    if spans_hosts {
        member.exchange(&format!("a load from `{}`", file_name_of(path)), &[])?;
    }
    Ok(spans_hosts.then_some(member))
}

/// Checks that a sample of the checkpoint's values is the same on all hosts, and fails the job otherwise. The name is
/// not enough: the checkpoints of two steps may both be called `model.safetensors`, and a host may have an outdated
/// copy.
pub(super) fn agree_on_values(member: &Member, weights: &Weights, path: &Path) -> Result<()> {
    const SAMPLED_TENSORS: usize = 64;
    const BYTES_PER_SAMPLE: u64 = 64;
    let mut samples = Sha256::new();
    for tensor in weights.tensors().step_by(weights.tensors().count().div_ceil(SAMPLED_TENSORS).max(1)) {
        let len = tensor.data.len().min(BYTES_PER_SAMPLE);
        samples.update(tensor.data.part((tensor.data.len() - len) / 2, len).read()?);
    }
    let step = format!("a load from `{}`, whose values have the digest {}", file_name_of(path), short_hex(samples));
    member.exchange(&step, &[]).map(drop)
}

/// The first 64 bits of a digest, in hexadecimal.
fn short_hex(digest: Sha256) -> String {
    digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The last component of a path. The shared disk may have different mount points, so hosts compare only this part.
fn file_name_of(path: &Path) -> std::ffi::os_str::Display<'_> {
    path.file_name().unwrap_or_default().display()
}

/// This host's part of a save. All hosts must call it.
pub(super) fn save(member: &'static Member, manifest: Manifest, path: &Path, options: &SaveOptions) -> Result<()> {
    let (save, leaves) = MultiHostSave::begin(member, manifest, path, options)?;
    let mut written = Ok(());
    for (leaf_index, (leaf, spans)) in leaves.into_iter().enumerate() {
        // A host whose write has failed must still take part in the collectives that the other hosts need.
        let share = HostShare::of(member, leaf, leaf_index)?;
        written = written.and_then(|()| share.stream(&|offset, bytes| spans.write_at(offset, bytes)));
    }
    save.finish(written)
}

/// Copies this host's shards to host memory, and returns a function that finishes the save without using a device.
pub(super) fn begin_in_background(
    member: &'static Member,
    manifest: Manifest,
    path: &Path,
    options: &SaveOptions,
) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
    let (save, leaves) = MultiHostSave::begin(member, manifest, path, options)?;
    let mut copies = Vec::new();
    let mut copied: Result<()> = Ok(());
    for (leaf_index, (leaf, spans)) in leaves.into_iter().enumerate() {
        let runs = Mutex::new(Vec::new());
        // A host that runs out of memory must also continue. It reports the error to the others at the end.
        let share = HostShare::of(member, leaf, leaf_index)?;
        copied = copied.and_then(|()| {
            share.stream(&|offset, bytes| {
                let mut copy = crate::host::try_vec(bytes.len())?;
                copy.extend_from_slice(bytes);
                runs.lock().unwrap_or_else(PoisonError::into_inner).push((offset, copy));
                Ok(())
            })
        });
        copies.push((runs.into_inner().unwrap_or_else(PoisonError::into_inner), spans));
    }
    let write = |(runs, spans): (Vec<(usize, Vec<u8>)>, LeafSpans)| {
        runs.into_iter().try_for_each(|(offset, bytes)| spans.write_at(offset, &bytes))
    };
    Ok(move || save.finish(copied.and_then(|()| copies.into_iter().try_for_each(write))))
}

/// The part of a leaf that one host writes.
enum HostShare {
    Nothing,
    Whole(NamedArray),
    Shards(NamedArray, Vec<LocalShard>),
}

/// A shard of a leaf that is on one of this host's devices.
struct LocalShard {
    /// The number of its buffer on this host.
    buffer: usize,
    /// The index of its device in the mesh.
    mesh_index: usize,
}

impl HostShare {
    /// A leaf that does not span hosts, such as a step count, is written by host 0.
    fn of(member: &Member, leaf: SavedLeaf, leaf_index: usize) -> Result<Self> {
        if !leaf.spans_hosts() {
            return if member.rank() == 0 { leaf.in_stored_order().map(Self::Whole) } else { Ok(Self::Nothing) };
        }
        let leaf = leaf.in_stored_order()?;
        let Some(placement) = leaf.placement().filter(|_| leaf.size() > 0) else { return Ok(Self::Nothing) };
        let placement = io_placement(leaf.ty(), placement);
        let leaf = leaf.sharded(Constraint::of(leaf.ty(), placement))?;
        // The replicas of a shard take turns from leaf to leaf, so that hosts also share the work on replicated leaves.
        let mut replicas = vec![Vec::new(); placement.shards()];
        (0..placement.grid.devices.len()).for_each(|index| replicas[placement.block(index)].push(index));
        let is_writer = |shard: &LocalShard| {
            let replicas = &replicas[placement.block(shard.mesh_index)];
            let hosts = member.hosts().min(replicas.len());
            replicas[leaf_index % hosts * (replicas.len() / hosts)] == shard.mesh_index
        };
        let mesh_indices = placement.grid.local_devices()?.iter().map(|local| local.index);
        let shards = mesh_indices.enumerate().map(|(buffer, mesh_index)| LocalShard { buffer, mesh_index });
        Ok(Self::Shards(leaf, shards.filter(is_writer).collect()))
    }

    fn stream(&self, sink: ByteSink) -> Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::Whole(leaf) => leaf.stream(sink),
            Self::Shards(leaf, shards) => leaf.storage().iter().try_for_each(|storage| {
                shards
                    .iter()
                    .try_for_each(|shard| storage.stream_block(leaf.ty(), shard.buffer, shard.mesh_index, sink))
            }),
        }
    }
}

/// One host's handle on a checkpoint that is still being written.
struct MultiHostSave {
    member: &'static Member,
    /// Host 0 also writes through this, because only a [`JoinedOutput`] opens the files in the way that NFS needs.
    output: JoinedOutput,
    /// Only host 0 has the draft. It is dropped after `output` has closed the files.
    draft: Option<CheckpointDraft>,
}

/// Sends this host's `outcome` to all hosts, and fails on every host if it failed on any. On success, it returns this
/// host's result and the bytes that `note` produced on host 0.
fn share_outcome<T>(
    member: &Member,
    exchange: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
    outcome: Result<T>,
    note: impl FnOnce(&T) -> Vec<u8>,
) -> Result<(T, Vec<u8>)> {
    const FAILED: u8 = 1;
    let report = match &outcome {
        Ok(result) => [vec![0], note(result)].concat(),
        Err(error) => [&[FAILED], error.to_string().as_bytes()].concat(),
    };
    let mut reports = exchange(&report)?;
    match reports.iter().position(|report| report.first() == Some(&FAILED)) {
        Some(rank) if rank != member.rank() => {
            Err(err!(Io, "host {rank}: {}", Plain(&String::from_utf8_lossy(&reports[rank][1..]))))
        }
        _ => match outcome {
            Ok(result) => Ok((result, reports.swap_remove(0).into_iter().skip(1).collect())),
            Err(error) => Err(error.context(format_args!("host {}", member.rank()))),
        },
    }
}

impl MultiHostSave {
    fn begin(
        member: &'static Member,
        manifest: Manifest,
        path: &Path,
        options: &SaveOptions,
    ) -> Result<(Self, Vec<(SavedLeaf, LeafSpans)>)> {
        let files = options.files(&manifest)?;
        let headers = files.shards.iter().fold(Sha256::new(), |digest, (_, header)| digest.chain_update(&header.bytes));
        let digest = short_hex(headers);
        let (count, name) = (manifest.entries.len(), file_name_of(path));
        let step = format!("the save {digest}, of {count} tensors to `{name}`");
        let exchange = |report: &[u8]| member.exchange(&step, report);

        // The page that holds the end of a header must be on the disk before another host writes to the rest of that
        // page.
        let create = || CheckpointDraft::create(&files, path, options).and_then(|(draft, _)| draft.synced());
        let created = (member.rank() == 0).then(create).transpose();
        let stage_name = |created: &Option<CheckpointDraft>| {
            created.as_ref().map_or(Vec::new(), |draft| draft.stage_name().as_bytes().to_vec())
        };
        let (draft, stage_name) = share_outcome(member, exchange, created, stage_name)?;
        let mut output = JoinedOutput::new(path, OsStr::from_bytes(&stage_name));
        let open =
            |(name, header): &(String, Encoded)| output.open(options.is_folder().then_some(name), header.file_len);
        let opened = files.shards.iter().map(open).collect::<Result<Vec<_>>>().map_err(not_shared);
        let (shards, _) = share_outcome(member, exchange, opened, |_| Vec::new())?;
        Ok((Self { member, output, draft }, manifest.placed_in(&files, &shards)))
    }

    /// Syncs this host's writes, and commits on host 0 once every host has synced. Each host heard from all the others
    /// before it read its shards, so no shard holds the partial result of a failed collective.
    fn finish(self, written: Result<()>) -> Result<()> {
        let Self { member, output, draft } = self;
        let synced = written.and_then(|()| output.sync());
        let exchange = |report: &[u8]| member.exchange_in_side_sequence("the end of a save", report);
        share_outcome(member, exchange, synced, |()| Vec::new())?;
        share_outcome(member, exchange, draft.map_or(Ok(()), CheckpointDraft::commit), |()| Vec::new()).map(drop)
    }
}

/// Adds advice to the error of a host that cannot open the files that host 0 created.
fn not_shared(error: Error) -> Error {
    err!(Io, "{error}; host 0 created the file, so check that the path is on a disk that all hosts share")
}
