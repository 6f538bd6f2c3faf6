//! Saving and loading a tree that is spread over hosts.
//!
//! The files are those that one process would write. Host 0 makes them, hidden, on a disk that all hosts share. Each
//! host writes its own shards into their places and syncs them, and only when all have said so does host 0 give the
//! files their name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

use super::draft::{CheckpointDraft, SaveOptions};
use super::leaf::LeafSpans;
use super::manifest::{Layered, Manifest};
use super::slabs::in_long_runs;
use crate::error::{Error, Result, err};
use crate::job::{Member, member};
use crate::runtime::{ByteSink, Constraint};
use crate::store::header::Encoded;
use crate::store::output::Guest;
use crate::store::text::Plain;
use crate::store::weights::Weights;
use crate::trace::NamedArray;
use crate::tree::{Tree, leaves};

/// This process's job, if its hosts must save the tree of `manifest` together.
pub(super) fn job_for(manifest: &Manifest) -> Option<&'static Member> {
    member().filter(|_| manifest.leaves.iter().any(Layered::spans_hosts))
}

/// Fails the job unless all hosts are about to load a checkpoint of one name into `template`. Hosts that each look for
/// the latest may find different ones, and would each fill their shards from their own.
///
/// It gives this process's job, if its hosts load together.
pub(super) fn agree_on_load(template: &dyn Tree, path: &Path) -> Result<Option<&'static Member>> {
    let Some(member) = member() else { return Ok(None) };
    let mut spans_hosts = false;
    leaves(template, |_, leaf| {
        spans_hosts |= leaf.placement().is_some_and(|placement| placement.grid.spans_hosts());
        Ok(())
    })?;
    if spans_hosts {
        member.exchange(&format!("a load from `{}`", last_name(path)), &[])?;
    }
    Ok(spans_hosts.then_some(member))
}

/// Fails the job unless a sample of the values is the same on all hosts. One name is not enough: the checkpoints of
/// two steps may both be a `model.safetensors`, and a host may have an old copy.
pub(super) fn agree_on_values(member: &Member, weights: &Weights, path: &Path) -> Result<()> {
    const TENSORS: usize = 64;
    const BYTES: u64 = 64;
    let mut samples = Sha256::new();
    for tensor in weights.tensors().step_by(weights.tensors().count().div_ceil(TENSORS).max(1)) {
        let len = tensor.data.len().min(BYTES);
        samples.update(tensor.data.part((tensor.data.len() - len) / 2, len).read()?);
    }
    let step = format!("a load from `{}`, whose values have the digest {}", last_name(path), short(samples));
    member.exchange(&step, &[]).map(drop)
}

/// The first 64 bits, in hexadecimal.
fn short(digest: Sha256) -> String {
    digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The disk may be mounted in different places, so only this much of a path must be the same on all hosts.
fn last_name(path: &Path) -> std::ffi::os_str::Display<'_> {
    path.file_name().unwrap_or_default().display()
}

pub(super) fn save(member: &'static Member, manifest: Manifest, path: &Path, options: &SaveOptions) -> Result<()> {
    let (joint, leaves) = Joint::begin(member, manifest, path, options)?;
    let mut written = Ok(());
    for (number, (leaf, parts)) in leaves.into_iter().enumerate() {
        // A host that cannot write still takes part in the programs that the others need.
        let share = HostShare::of(member, leaf, number)?;
        written = written.and_then(|()| share.stream(&|offset, bytes| parts.write_at(offset, bytes)));
    }
    joint.finish(written)
}

/// Copies this host's shards to its memory, and gives the rest of the save, which needs no device.
pub(super) fn begin_in_background(
    member: &'static Member,
    manifest: Manifest,
    path: &Path,
    options: &SaveOptions,
) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
    let (joint, leaves) = Joint::begin(member, manifest, path, options)?;
    let mut copies = Vec::new();
    let mut copied: Result<()> = Ok(());
    for (number, (leaf, parts)) in leaves.into_iter().enumerate() {
        let runs = Mutex::new(Vec::new());
        // A host that has no memory for its copies goes on too, and tells the others at the end.
        let share = HostShare::of(member, leaf, number)?;
        copied = copied.and_then(|()| {
            share.stream(&|offset, bytes| {
                let mut copy = crate::host::try_vec(bytes.len())?;
                copy.extend_from_slice(bytes);
                runs.lock().unwrap_or_else(PoisonError::into_inner).push((offset, copy));
                Ok(())
            })
        });
        copies.push((runs.into_inner().unwrap_or_else(PoisonError::into_inner), parts));
    }
    let write = |(runs, parts): (Vec<(usize, Vec<u8>)>, LeafSpans)| {
        runs.into_iter().try_for_each(|(offset, bytes)| parts.write_at(offset, &bytes))
    };
    Ok(move || joint.finish(copied.and_then(|()| copies.into_iter().try_for_each(write))))
}

/// What one host writes of a leaf.
enum HostShare {
    Nothing,
    Whole(NamedArray),
    /// The numbers of some buffers, each with the index of its device in the mesh.
    Blocks(NamedArray, Vec<(usize, usize)>),
}

impl HostShare {
    /// A leaf that is on no mesh of hosts, such as a step count, is taken from host 0.
    fn of(member: &Member, leaf: Layered, number: usize) -> Result<Self> {
        if !leaf.spans_hosts() {
            return if member.rank() == 0 { leaf.in_stored_order().map(Self::Whole) } else { Ok(Self::Nothing) };
        }
        let leaf = leaf.in_stored_order()?;
        let Some(placement) = leaf.placement().filter(|_| leaf.size() > 0) else { return Ok(Self::Nothing) };
        let placement = in_long_runs(leaf.ty(), placement);
        let leaf = leaf.sharded(Constraint::of(leaf.ty(), placement))?;
        // The devices that hold one block take turns from leaf to leaf, so that hosts share the work on copies too.
        let mut holders = vec![Vec::new(); placement.shards()];
        (0..placement.grid.devices.len()).for_each(|index| holders[placement.block(index)].push(index));
        let writes = |&(_, index): &(usize, usize)| {
            let holders = &holders[placement.block(index)];
            let hosts = member.hosts().min(holders.len());
            holders[number % hosts * (holders.len() / hosts)] == index
        };
        let here = placement.grid.here()?.iter().map(|local| local.index).enumerate();
        Ok(Self::Blocks(leaf, here.filter(writes).collect()))
    }

    fn stream(&self, sink: ByteSink) -> Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::Whole(leaf) => leaf.stream(sink),
            Self::Blocks(leaf, blocks) => leaf.storage().iter().try_for_each(|storage| {
                blocks.iter().try_for_each(|&(buffer, index)| storage.stream_block(leaf.ty(), buffer, index, sink))
            }),
        }
    }
}

/// One host's hold on a checkpoint that is still hidden.
struct Joint {
    member: &'static Member,
    /// Host 0 writes through one too, since only a guest opens the files in the way that NFS needs.
    guest: Guest,
    /// Host 0's. It is dropped after the guest has closed the files.
    draft: Option<CheckpointDraft>,
}

/// Tells all hosts this one's `outcome` at a step, and fails on all of them if it has failed on any. It gives this
/// host's result, and host 0's `note` of its own.
fn agreed<T>(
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

impl Joint {
    fn begin(
        member: &'static Member,
        manifest: Manifest,
        path: &Path,
        options: &SaveOptions,
    ) -> Result<(Self, Vec<(Layered, LeafSpans)>)> {
        let files = options.files(&manifest)?;
        let headers = files.shards.iter().fold(Sha256::new(), |digest, (_, header)| digest.chain_update(&header.bytes));
        let digest = short(headers);
        let (count, name) = (manifest.entries.len(), last_name(path));
        let step = format!("the save {digest}, of {count} tensors to `{name}`");
        let exchange = |report: &[u8]| member.exchange(&step, report);

        // The page that holds the end of a header must be on the disk before another host writes to the rest of it.
        let create = || CheckpointDraft::create(&files, path, options).and_then(|(draft, _)| draft.synced());
        let made = (member.rank() == 0).then(create).transpose();
        let stage_name = |made: &Option<CheckpointDraft>| {
            made.as_ref().map_or(Vec::new(), |draft| draft.stage_name().as_bytes().to_vec())
        };
        let (draft, stage_name) = agreed(member, exchange, made, stage_name)?;
        let mut guest = Guest::new(path, OsStr::from_bytes(&stage_name));
        let open =
            |(name, header): &(String, Encoded)| guest.open(options.is_folder().then_some(name), header.file_len);
        let opened = files.shards.iter().map(open).collect::<Result<Vec<_>>>().map_err(not_shared);
        let (shards, _) = agreed(member, exchange, opened, |_| Vec::new())?;
        Ok((Self { member, guest, draft }, manifest.placed_in(&files, &shards)))
    }

    /// Every host has heard from all the others before it read its shards, so none of them is a partial result.
    fn finish(self, written: Result<()>) -> Result<()> {
        let Self { member, guest, draft } = self;
        let synced = written.and_then(|()| guest.sync());
        let exchange = |report: &[u8]| member.exchange_aside("the end of a save", report);
        agreed(member, exchange, synced, |()| Vec::new())?;
        agreed(member, exchange, draft.map_or(Ok(()), CheckpointDraft::commit), |()| Vec::new()).map(drop)
    }
}

fn not_shared(error: Error) -> Error {
    err!(Io, "{error}; host 0 has made the file, and the path must be on a disk that all hosts share")
}
