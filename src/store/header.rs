//! The header of a safetensors file.
//!
//! The `safetensors` crate reads and writes whole files in memory, and loses the order of keys. We use only its types
//! that describe a tensor.

use std::collections::HashSet;
use std::path::Path;

pub(crate) use safetensors::Dtype as StoredType;
use safetensors::tensor::TensorInfo;
use serde_json::{Map, Value};

use super::json::members;
use super::span::Span;
use super::text::{Plain, quoted, shown};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err};

/// The limit that the safetensors format sets, and that other readers enforce.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
pub(crate) const MAX_TENSORS: usize = 250_000;
pub(super) const MAX_RANK: usize = 32;
const METADATA: &str = "__metadata__";

/// The free-form part of a header. Its values are strings.
pub(crate) type HeaderMetadata = Map<String, Value>;

/// A tensor's name, dtype and shape.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorHeader {
    pub name: String,
    pub dtype: StoredType,
    pub shape: Vec<usize>,
}

impl TensorHeader {
    /// The size of the data in bytes, or `None` if it is absurdly large or not a whole number of bytes.
    pub fn bytes(&self) -> Option<u64> {
        // Empty dimensions count as 1 here, so that no later product of a subset of the dimensions can overflow.
        let mut sizes = self.shape.iter().map(|&size| size.max(1) as u64);
        let bits = sizes.try_fold(self.dtype.bitsize() as u64, u64::checked_mul).filter(|&bits| bits < 1 << 56)?;
        if self.shape.contains(&0) { Some(0) } else { bits.is_multiple_of(8).then_some(bits / 8) }
    }
}

/// A tensor in an open file.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub entry: TensorHeader,
    pub data: Span,
}

/// An open safetensors file whose header has been checked.
#[derive(Debug)]
pub(crate) struct Header {
    /// The whole file.
    pub file: Span,
    pub metadata: Option<HeaderMetadata>,
    /// The tensors in the header's order, which may differ from the order of their data.
    pub tensors: Vec<StoredTensor>,
    /// Whether the file was written by `torch.save` and is only presented as safetensors. Its tensors may then share
    /// bytes, or be computed.
    pub is_pickle: bool,
}

const TYPES: [(DType, StoredType); 15] = [
    (DType::Bool, StoredType::BOOL),
    (DType::I8, StoredType::I8),
    (DType::I16, StoredType::I16),
    (DType::I32, StoredType::I32),
    (DType::I64, StoredType::I64),
    (DType::U8, StoredType::U8),
    (DType::U16, StoredType::U16),
    (DType::U32, StoredType::U32),
    (DType::U64, StoredType::U64),
    (DType::F16, StoredType::F16),
    (DType::BF16, StoredType::BF16),
    (DType::F32, StoredType::F32),
    (DType::F64, StoredType::F64),
    (DType::F8E4M3FN, StoredType::F8_E4M3),
    (DType::F8E5M2, StoredType::F8_E5M2),
];

/// The array dtype for a stored dtype, if there is one.
pub(crate) fn leaf_type(stored: StoredType) -> Option<DType> {
    TYPES.iter().find(|&&(_, candidate)| candidate == stored).map(|&(dtype, _)| dtype)
}

/// Like [`leaf_type`], for doing arithmetic on a model's tensors. It excludes 8-bit floats, which are quantized and
/// mean nothing without their scales.
pub(crate) fn array_type(stored: StoredType) -> Option<DType> {
    leaf_type(stored).filter(|dtype| !dtype.is_float8())
}

/// The stored dtype for an array dtype. A random key is stored as its `u64` seed.
pub(crate) fn stored_type(dtype: DType) -> StoredType {
    TYPES.iter().find(|&&(candidate, _)| candidate == dtype).map_or(StoredType::U64, |&(_, stored)| stored)
}

impl Header {
    pub fn open(path: &Path) -> Result<Self> {
        Self::of(&Span::open(path)?)
    }

    pub(super) fn of(file: &Span) -> Result<Self> {
        let header = Self::read(file).map_err(|error| error.context(shown(file.path())));
        // A file that is still being written looks corrupt, so a change to the file is reported first.
        file.check_unchanged().and(header)
    }

    fn read(file: &Span) -> Result<Self> {
        let opening = file.part(0, file.len().min(64)).read()?;
        let Some((length, after_length)) = opening.split_first_chunk::<8>() else {
            bail!(
                Checkpoint,
                "the file has only {} bytes, too few for safetensors; it is empty or truncated, so download or copy \
                 it again",
                file.len()
            );
        };
        let length = u64::from_le_bytes(*length);
        // JSON may begin with white space.
        let first_byte = after_length.trim_ascii_start().first();
        if length > MAX_HEADER_BYTES || first_byte.is_some_and(|&byte| byte != b'{') {
            check_not_another_format(&opening)?;
            ensure!(
                first_byte == Some(&b'{'),
                Checkpoint,
                "this is not a safetensors file: it does not start with a length and a JSON header"
            );
            bail!(Checkpoint, "the safetensors header has {length} bytes, but the limit is {MAX_HEADER_BYTES}");
        }
        ensure!(
            8 + length <= file.len(),
            Checkpoint,
            "the file is truncated: it ends inside its header; download or copy it again"
        );
        let text = String::from_utf8(file.part(8, length).read()?)
            .map_err(|cause| err!(Checkpoint, "the safetensors header is not valid UTF-8: {cause}"))?;
        let data = file.part(8 + length, file.len() - 8 - length);
        let damaged = |cause: serde_json::Error| {
            err!(Checkpoint, "the safetensors header is damaged: {}", Plain(&cause.to_string()))
        };

        let mut header = Self { file: file.clone(), metadata: None, tensors: Vec::new(), is_pickle: false };
        let mut names = HashSet::new();
        for (name, raw) in members(&text, MAX_TENSORS + 1).map_err(damaged)? {
            ensure!(names.insert(name.clone()), Checkpoint, "the safetensors header lists {} twice", quoted(name));
            if name == METADATA {
                header.metadata = serde_json::from_str(raw).map_err(damaged)?;
                let all_text = header.metadata.iter().flat_map(Map::values).all(Value::is_string);
                ensure!(
                    all_text,
                    Checkpoint,
                    "`__metadata__` has a value that is not a string; safetensors allows only strings there"
                );
            } else {
                let info = serde_json::from_str(raw).map_err(|cause| damaged(cause).context(quoted(&name)))?;
                header.tensors.push(locate(name, info, &data)?);
            }
        }
        header.check_coverage(&data)?;
        Ok(header)
    }

    /// Checks that the tensors cover `data` exactly, with no gaps and no overlaps.
    fn check_coverage(&self, data: &Span) -> Result<()> {
        let mut end = data.start();
        for index in self.data_order() {
            let StoredTensor { entry, data } = &self.tensors[index];
            let problem = if data.start() < end { "overlaps another tensor" } else { "comes after a gap" };
            ensure!(data.start() == end, Checkpoint, "the data of {} {problem}", quoted(&entry.name));
            end += data.len();
        }
        let extra = data.start() + data.len() - end;
        ensure!(extra == 0, Checkpoint, "the file has {extra} unexpected bytes after its last tensor");
        Ok(())
    }

    /// The indices of the tensors, in the order of their data.
    pub fn data_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.tensors.len()).collect();
        order.sort_by_key(|&index| (self.tensors[index].data.start(), self.tensors[index].data.len()));
        order
    }
}

/// Checks a tensor's header entry, and finds its bytes in the file's `data` section.
fn locate(name: String, info: TensorInfo, data: &Span) -> Result<StoredTensor> {
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = info;
    let (entry, start, end) = (TensorHeader { name, dtype, shape }, start as u64, end as u64);
    let (name, rank) = (|| quoted(&entry.name), entry.shape.len());
    ensure!(rank <= MAX_RANK, Checkpoint, "{} has {rank} dimensions, but the limit is {MAX_RANK}", name());
    let Some(len) = entry.bytes().filter(|&bytes| end.checked_sub(start) == Some(bytes)) else {
        bail!(
            Checkpoint,
            "{} is {dtype}{:?}, which does not match its data offsets, {start} to {end}",
            name(),
            entry.shape
        );
    };
    let data_len = data.len();
    ensure!(
        end <= data_len,
        Checkpoint,
        "the file is truncated: it has {data_len} bytes of data, but {} ends at byte {end}; download or copy it again",
        name()
    );
    Ok(StoredTensor { data: data.part(start, len), entry })
}

/// Fails with specific advice if the first bytes of a file are those of another known format.
fn check_not_another_format(opening: &[u8]) -> Result<()> {
    ensure!(
        !opening.starts_with(b"version https://git-lfs"),
        Checkpoint,
        "this is a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
    );
    let formats: [(&[u8], _); 4] =
        [(b"GGUF", "gguf"), (b"PK\x03\x04", "bin"), (b"\x80\x02", "bin"), (b"\x89HDF", "h5")];
    match formats.iter().find(|(magic, _)| opening.starts_with(magic)) {
        Some((_, extension)) => bail!(Checkpoint, "this is not a safetensors file; {}", how_to_convert(extension)),
        None => Ok(()),
    }
}

/// A message that says how to get safetensors from weights with this file extension.
pub(crate) fn how_to_convert(extension: &str) -> String {
    match extension {
        "bin" | "pt" | "pth" | "ckpt" => format!(
            "only PyTorch files that `torch.save` wrote can be read: give a folder that has `pytorch_model.bin`, or \
             the path of the .{extension} file itself"
        ),
        "gguf" => "the weights are in GGUF format (.gguf): convert them in Python with transformers, by running \
                   `AutoModel.from_pretrained(FOLDER, gguf_file=FILE).save_pretrained(NEW)` with the model's class in \
                   place of `AutoModel`"
            .into(),
        _ => format!(
            "the weights are in the .{extension} format: export them as safetensors from the framework that wrote them"
        ),
    }
}

/// An encoded header, and the position of each tensor's data in the file that it starts.
pub(crate) struct Encoded {
    pub bytes: Vec<u8>,
    /// The file offset and the length of each tensor's data.
    pub places: Vec<(u64, u64)>,
    pub file_len: u64,
}

/// Encodes a header that lists `entries` in the given order. The data is laid out with the widest dtype first, which
/// keeps every tensor aligned. Tensors of the same width are ordered by `sort_key`.
pub(crate) fn encode<R: Ord>(
    metadata: Option<&HeaderMetadata>,
    entries: &[TensorHeader],
    sort_key: impl Fn(usize) -> R,
) -> Result<Encoded> {
    let count = entries.len();
    ensure!(count <= MAX_TENSORS, Checkpoint, "{count} tensors are too many for one file; the limit is {MAX_TENSORS}");
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_key(|&index| (std::cmp::Reverse(entries[index].dtype.bitsize()), sort_key(index)));
    let (mut places, mut end) = (vec![(0, 0); count], 0u64);
    for index in order {
        let TensorHeader { name, dtype, shape } = &entries[index];
        let len = entries[index].bytes().filter(|len| end + len < 1 << 62);
        let len = len.ok_or_else(|| {
            err!(Checkpoint, "{} would be {dtype}{shape:?}, which is too large for any disk", quoted(name))
        })?;
        places[index] = (end, len);
        end += len;
    }

    let mut members: Vec<String> =
        metadata.iter().map(|&metadata| format!("\"{METADATA}\":{}", Value::Object(metadata.clone()))).collect();
    let mut names = HashSet::from([METADATA]);
    for (TensorHeader { name, dtype, shape }, &(start, len)) in entries.iter().zip(&places) {
        ensure!(
            names.insert(name),
            Checkpoint,
            "two entries would be stored under the name {}; rename one of them",
            quoted(name)
        );
        let info = serde_json::json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, start + len] });
        members.push(format!("{}:{info}", Value::from(name.as_str())));
    }
    let text = format!("{{{}}}", members.join(","));
    let length = text.len().next_multiple_of(8) as u64;
    ensure!(
        length <= MAX_HEADER_BYTES,
        Checkpoint,
        "the safetensors header would have {length} bytes, but the limit is {MAX_HEADER_BYTES}"
    );
    let mut bytes = [&length.to_le_bytes(), text.as_bytes()].concat();
    bytes.resize(8 + length as usize, b' ');
    places.iter_mut().for_each(|(offset, _)| *offset += 8 + length);
    Ok(Encoded { bytes, places, file_len: 8 + length + end })
}
