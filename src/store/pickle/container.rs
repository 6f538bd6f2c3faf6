//! The two file formats of `torch.save`. Each holds a pickle, and the storages that the pickle refers to.

use std::collections::HashMap;
use std::io::{self, BufReader};

use rawzip::{CompressionMethod, RangeReader, ReaderAt, ZipLocator};

use super::machine::{ObjectId, Pickle, PickleObject, damaged};
use super::names::Global;
use crate::error::{Result, bail, ensure, err};
use crate::store::header::{MAX_TENSORS, StoredType};
use crate::store::span::Span;
use crate::store::text::quoted;

/// The pickled magic number that starts a file of PyTorch 1.5 or earlier.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_PATH_BYTES: usize = 512;

/// The bytes of each storage, by its key.
pub(super) type Storages = HashMap<String, Span>;

/// The zip archive of current PyTorch versions, or the plain stream of PyTorch 1.5 and earlier.
#[derive(Clone, Copy)]
pub(super) enum ContainerFormat {
    Zip,
    Legacy,
}

impl ContainerFormat {
    /// The format of a file that starts with these bytes, if it is one of PyTorch's.
    pub fn of(opening: &[u8]) -> Option<Self> {
        match opening {
            // A safetensors header length can start with the same four bytes, but then continues with zeros.
            [b'P', b'K', 3, 4, rest @ ..] if !rest.starts_with(&[0; 4]) => Some(Self::Zip),
            [0x80, _, rest @ ..] | [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..]
                if rest.starts_with(LEGACY_MAGIC) =>
            {
                Some(Self::Legacy)
            }
            _ => None,
        }
    }

    pub fn read(self, file: &Span) -> Result<(Pickle, Storages)> {
        match self {
            Self::Zip => read_zip(file),
            Self::Legacy => read_legacy(file),
        }
    }
}

/// Reads the key and the dtype from the tuple that identifies a storage (its "persistent id").
pub(super) fn storage_name(pickle: &Pickle, tuple: ObjectId) -> Result<(&str, StoredType)> {
    let name = || {
        let &[_, class, key, _device, _count, ref view @ ..] = pickle.list(tuple)? else { return None };
        let &PickleObject::Global(Global::Type(dtype)) = pickle.get(class) else { return None };
        let is_whole = view.iter().take(1).all(|&view| matches!(pickle.get(view), PickleObject::None));
        Some((pickle.text(key).filter(|key| is_whole && key.len() <= MAX_PATH_BYTES)?, dtype))
    };
    name().ok_or_else(|| damaged("a reference to a storage lacks a valid dtype or key"))
}

/// Lets `rawzip` read from a span.
struct SpanReader<'a>(&'a Span);

impl ReaderAt for SpanReader<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.0.len().saturating_sub(offset).min(out.len() as u64) as usize;
        if len > 0 {
            self.0.read_at(offset, &mut out[..len]).map_err(io::Error::other)?;
        }
        Ok(len)
    }
}

fn stream(span: &Span) -> impl io::Read {
    BufReader::new(RangeReader::new(SpanReader(span), 0..span.len()))
}

fn check_little_endian(is_little: bool) -> Result<()> {
    ensure!(
        is_little,
        Checkpoint,
        "the tensors are big-endian, and only little-endian files can be read; load the file in Python on this \
         machine, and save it again"
    );
    Ok(())
}

/// Reads a zip archive that has `NAME/data.pkl`, and `NAME/data/KEY` for each storage.
fn read_zip(file: &Span) -> Result<(Pickle, Storages)> {
    let broken = |cause: rawzip::Error| {
        err!(Checkpoint, "the zip archive is truncated or damaged: {cause}; download or copy the file again")
    };
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = ZipLocator::new()
        .locate_in_reader(SpanReader(file), &mut buffer, file.len())
        .map_err(|(_, cause)| broken(cause))?;
    let (mut entries, mut records, mut count) = (archive.entries(&mut buffer), HashMap::new(), 0);
    while let Some(entry) = entries.next_entry().map_err(broken)? {
        count += 1;
        ensure!(count <= MAX_TENSORS, Checkpoint, "the zip archive has more entries than the limit, {MAX_TENSORS}");
        let path = String::from_utf8_lossy(entry.file_path().as_bytes()).into_owned();
        ensure!(
            path.len() <= MAX_PATH_BYTES,
            Checkpoint,
            "a path in the zip archive is longer than the limit, {MAX_PATH_BYTES} bytes"
        );
        let Some((_, name)) = path.split_once('/').filter(|_| !entry.is_dir()) else { continue };
        ensure!(
            entry.compression_method() == CompressionMethod::STORE,
            Checkpoint,
            "{} is compressed in the zip archive, but `torch.save` writes no compressed entries; unzip the file, and \
             zip it again with `zip -0`",
            quoted(&path)
        );
        let (start, end) = archive.get_entry(entry.wayfinder()).map_err(broken)?.compressed_data_range();
        ensure!(
            end <= file.len(),
            Checkpoint,
            "the file is truncated: it ends inside {}; download or copy it again",
            quoted(&path)
        );
        let earlier = records.insert(name.to_owned(), file.part(start, end - start));
        ensure!(earlier.is_none(), Checkpoint, "the zip archive has {} twice", quoted(name));
    }
    if let Some(order) = records.get("byteorder") {
        check_little_endian(order.part(0, order.len().min(8)).read()? == b"little")?;
    }
    let Some(pickle) = records.get("data.pkl") else {
        bail!(Checkpoint, "this zip archive has no `data.pkl`, so it was not written by `torch.save`");
    };
    let pickle = Pickle::read(&mut stream(pickle))?;
    let storages = records.into_iter().filter_map(|(name, data)| Some((name.strip_prefix("data/")?.to_owned(), data)));
    Ok((pickle, storages.collect()))
}

/// Reads the legacy format: five pickles, followed by each storage, which is prefixed by its number of elements.
fn read_legacy(file: &Span) -> Result<(Pickle, Storages)> {
    let (mut input, mut position) = (stream(file), 0);
    let mut next_pickle = || Pickle::read(&mut input).inspect(|pickle| position += pickle.len);
    // Skip the magic number and the version.
    next_pickle()?;
    next_pickle()?;
    let system = next_pickle()?;
    let PickleObject::Dict(system_info) = system.get(system.root) else {
        return Err(damaged("the legacy header has no system information"));
    };
    let says_big_endian = |pair: &[ObjectId]| {
        system.text(pair[0]) == Some("little_endian") && matches!(system.get(pair[1]), PickleObject::Bool(false))
    };
    check_little_endian(!system_info.chunks_exact(2).any(says_big_endian))?;
    drop(system);
    let (pickle, order) = (next_pickle()?, next_pickle()?);

    let mut types = HashMap::new();
    for object in &pickle.objects {
        if let &PickleObject::Storage(tuple) = object {
            let (key, dtype) = storage_name(&pickle, tuple)?;
            types.entry(key).or_insert(dtype);
        }
    }
    let mut storages = Storages::new();
    for &key in order.list(order.root).ok_or_else(|| damaged("the list of storages is missing"))? {
        let Some((key, dtype)) = order.text(key).and_then(|key| types.remove_entry(key)) else {
            return Err(damaged("it lists a storage that no tensor uses"));
        };
        let truncated = || {
            err!(
                Checkpoint,
                "the file is truncated: it ends inside the storage {}; download or copy it again",
                quoted(key)
            )
        };
        let remaining = file.len().checked_sub(position + 8).ok_or_else(truncated)?;
        let mut count = [0; 8];
        file.read_at(position, &mut count)?;
        let len = u64::from_le_bytes(count).checked_mul(dtype.bitsize() as u64 / 8);
        let len = len.filter(|&len| len <= remaining).ok_or_else(truncated)?;
        storages.insert(key.into(), file.part(position + 8, len));
        position += 8 + len;
    }
    Ok((pickle, storages))
}
