//! NumPy's `.npy` files. The `npyz` crate reads and writes the header, and the elements are moved in bulk.

use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, TypeChar, WriterBuilder};

use super::naming::named;
use super::operation;
use crate::axis::Type;
use crate::dtype::{Class, DType};
use crate::error::{Error, Result, ensure, err};
use crate::host::check_values;
use crate::runtime::{Storage, UploadSource};
use crate::store::output::StagedOutput;
use crate::store::span::Span;
use crate::store::text::{Plain, shown};
use crate::trace::NamedArray;

/// NumPy's own limit.
const MAX_HEADER_BYTES: u64 = 10_000;

const TYPES: [DType; 12] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64]
};

/// NumPy's letter for the kind of `dtype`, if it has that type.
fn kind(dtype: DType) -> Option<TypeChar> {
    match dtype.class() {
        Class::Bool => Some(TypeChar::Bool),
        Class::Signed => Some(TypeChar::Int),
        Class::Unsigned => Some(TypeChar::Uint),
        Class::Float => TYPES.contains(&dtype).then_some(TypeChar::Float),
        Class::Key => None,
    }
}

impl NamedArray {
    /// Reads a `.npy` file of bools, integers or floats, in either byte order and either layout, with one of `names` for
    /// each dimension.
    #[track_caller]
    pub fn load_npy(path: impl AsRef<Path>, names: &[&str]) -> Result<Self> {
        operation("load_npy", || {
            let file = Span::open(path.as_ref())?;
            let array = read(&file, names).map_err(|error| error.context(shown(path.as_ref())));
            file.check_unchanged().and(array)
        })
    }

    /// Writes the array as a `.npy` file, whole or not at all. The format has no names: the dimensions are the axes in
    /// their order. NumPy has no bf16 and no 8-bit floats, so cast those first.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        operation("save_npy", || {
            let (path, ty, dtype) = (path.as_ref(), self.ty(), self.dtype());
            let kind = kind(dtype).ok_or_else(|| err!(DType, "NumPy has no {dtype}; cast {ty} first"))?;
            let order = if dtype.size() == 1 { '|' } else { '<' };
            let stored = format!("{order}{}{}", kind.to_str(), dtype.size()).parse().map_err(Error::other)?;
            let shape: Vec<u64> = ty.axes().iter().map(|axis| axis.size as u64).collect();
            let header = npyz::WriteOptions::new_header_only().dtype(npyz::DType::Plain(stored)).shape(&shape);
            let header =
                header.writer(Vec::new()).write_header_only().map_err(|cause| Error::io("write", path, cause))?;

            let len = (header.len() + ty.bytes()) as u64;
            let mut output = StagedOutput::begin(path, len)?;
            let file = output.create(None, len)?;
            file.write_at(0, &header)?;
            self.stream(&|offset, bytes| file.write_at((header.len() + offset) as u64, bytes))?;
            output.commit(true)
        })
    }
}

/// All the text that the header says it has, if the `opening` of the file holds that much.
fn header_text(opening: &[u8]) -> Option<&[u8]> {
    // The length follows the version. It has two bytes in version 1, and four in later ones.
    let start = if *opening.get(6)? == 1 { 10 } else { 12 };
    let len = opening.get(8..start)?.iter().rev().fold(0usize, |len, &byte| (len << 8) | usize::from(byte));
    opening[start..].get(..len)
}

/// The header, and the rest of the file.
fn header(file: &Span) -> Result<(NpyHeader, Span)> {
    let opening = file.part(0, file.len().min(MAX_HEADER_BYTES)).read()?;
    ensure!(
        !opening.starts_with(b"PK"),
        Checkpoint,
        "this is an .npz archive; unzip it, and load one of the .npy files in it"
    );
    ensure!(
        opening.starts_with(b"\x93NUMPY"),
        Checkpoint,
        "this is not a .npy file: it does not start with NumPy's magic bytes"
    );
    // The crate would recurse without a bound into brackets, and overflow as it multiplies the sizes.
    let text = header_text(&opening)
        .ok_or_else(|| err!(Checkpoint, "its header is damaged, or too long: the limit is {MAX_HEADER_BYTES} bytes"))?;
    let text: String = text.iter().map(|&byte| char::from(byte)).collect();
    ensure!(text.trim_start().starts_with('{'), Checkpoint, "its header is damaged: it is not a dictionary");
    let is_plain = text.matches(['{', '[', '(']).count() <= 2;
    ensure!(is_plain, DType, "its elements are records; save each field as an array of its own");
    let sizes = text.split_once('(').and_then(|(_, rest)| rest.split_once(')')).map(|(sizes, _)| sizes.split(','));
    let multiply = |product: u64, size: &str| product.checked_mul(size.parse::<u64>().ok()?.max(1));
    let len = sizes.and_then(|sizes| sizes.map(str::trim).filter(|size| !size.is_empty()).try_fold(1, multiply));
    ensure!(len.is_some(), Checkpoint, "its header is damaged: it has no valid shape");

    let mut rest = &opening[..];
    let damaged = |cause: std::io::Error| err!(Checkpoint, "its header is damaged: {}", Plain(&cause.to_string()));
    let header = NpyHeader::from_reader(&mut rest).map_err(damaged)?;
    let start = (opening.len() - rest.len()) as u64;
    Ok((header, file.part(start, file.len() - start)))
}

fn read(file: &Span, names: &[&str]) -> Result<NamedArray> {
    let (header, data) = header(file)?;
    let found = match header.dtype() {
        npyz::DType::Plain(stored) => {
            let fits =
                |&dtype: &DType| kind(dtype) == Some(stored.type_char()) && dtype.size() as u64 == stored.size_field();
            TYPES.into_iter().find(fits).map(|dtype| (dtype, stored.endianness() == Endianness::Big))
        }
        _ => None,
    };
    let (dtype, is_big_endian) = found.ok_or_else(|| {
        err!(
            DType,
            "its elements are {}, but an array can hold only bools, integers and floats",
            Plain(&header.dtype().descr())
        )
    })?;
    let ty = named(&header.shape().iter().map(|&size| size as usize).collect::<Vec<_>>(), names, dtype)?;
    let (needed, found) = (ty.bytes() as u64, data.len());
    // NumPy too reads the first of several arrays that were written to one file.
    ensure!(
        needed <= found,
        Checkpoint,
        "the file is truncated: {ty} needs {needed} bytes, but only {found} follow the header"
    );

    let is_transposed = header.order() == Order::Fortran && ty.axes().len() > 1;
    let stored = if is_transposed { Type::new(ty.axes().iter().rev().copied(), dtype)? } else { ty };
    let source = UploadSource::new(&stored, None, |region, out| {
        let (len, offsets) = region.runs(&stored);
        out.chunks_mut(len).zip(offsets).try_for_each(|(run, offset)| data.read_at(offset as u64, run))?;
        if is_big_endian {
            out.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        check_values(out, dtype)
    });
    let array = NamedArray::from_storage(stored.clone(), Storage::uploaded(&[source])?.remove(0));
    if is_transposed { array.rearrange(names) } else { Ok(array) }
}
