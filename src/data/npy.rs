//! NumPy's `.npy` files. The `npyz` crate reads and writes the header, and this module transfers the elements in bulk.

use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, TypeChar, WriterBuilder};

use super::naming::named_type;
use super::with_error_label;
use crate::axis::Type;
use crate::dtype::{Class, DType};
use crate::error::{Error, Result, ensure, err};
use crate::host::check_values;
use crate::runtime::{Storage, UploadSource};
use crate::store::output::StagedOutput;
use crate::store::span::Span;
use crate::store::text::{Plain, shown};
use crate::trace::NamedArray;

/// The limit on the size of a header, which is the same as NumPy's.
const MAX_HEADER_BYTES: u64 = 10_000;

/// The dtypes that NumPy has too.
const NUMPY_DTYPES: [DType; 12] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64]
};

/// NumPy's type character for `dtype`, or `None` if NumPy has no such dtype.
fn type_char(dtype: DType) -> Option<TypeChar> {
    match dtype.class() {
        Class::Bool => Some(TypeChar::Bool),
        Class::Signed => Some(TypeChar::Int),
        Class::Unsigned => Some(TypeChar::Uint),
        Class::Float => NUMPY_DTYPES.contains(&dtype).then_some(TypeChar::Float),
        Class::Key => None,
    }
}

impl NamedArray {
    /// Reads a `.npy` file of booleans, integers or floats, in either byte order and in C or Fortran order. `names` has
    /// one axis name for each dimension.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("x.npy");
    /// NamedArray::from_slice(&[1, 2, 3, 4], [("i", 2), ("j", 2)])?.save_npy(&path)?;
    /// let x = NamedArray::load_npy(&path, &["row", "column"])?;
    /// assert_eq!(x.to_string(), "i32[row=2, column=2] [[1, 2], [3, 4]]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Io`](crate::ErrorKind::Io) if the file cannot be read.
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if it is not a `.npy` file, has a corrupt header, or is
    ///   truncated.
    /// - [`DType`](crate::ErrorKind::DType) if its elements are of another type, such as records, complex numbers or
    ///   pickled objects.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `names` has one distinct, non-empty name for each dimension.
    #[track_caller]
    pub fn load_npy(path: impl AsRef<Path>, names: &[&str]) -> Result<Self> {
        with_error_label("load_npy", || {
            let file = Span::open(path.as_ref())?;
            let array = read(&file, names).map_err(|error| error.context(shown(path.as_ref())));
            file.check_unchanged().and(array)
        })
    }

    /// Writes the array to a `.npy` file atomically, so a failure leaves no partial file. The format has no axis names:
    /// its dimensions are the axes in their current order. See the example of [`load_npy`](Self::load_npy).
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) for bf16, 8-bit floats and keys, which NumPy does not have. Cast such
    ///   floats first.
    /// - [`Io`](crate::ErrorKind::Io) if the file cannot be written.
    /// - The errors of [`to_host`](Self::to_host).
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        with_error_label("save_npy", || {
            let (path, ty, dtype) = (path.as_ref(), self.ty(), self.dtype());
            let type_char = type_char(dtype).ok_or_else(|| err!(DType, "NumPy has no {dtype}; cast {ty} first"))?;
            let order = if dtype.size() == 1 { '|' } else { '<' };
            let stored = format!("{order}{}{}", type_char.to_str(), dtype.size()).parse().map_err(Error::other)?;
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

/// The text of the header, or `None` if `opening`, the first bytes of the file, is shorter than the header claims to
/// be.
fn header_text(opening: &[u8]) -> Option<&[u8]> {
    // The length follows the version. It has two bytes in version 1, and four in later ones.
    let start = if *opening.get(6)? == 1 { 10 } else { 12 };
    let len = opening.get(8..start)?.iter().rev().fold(0usize, |len, &byte| (len << 8) | usize::from(byte));
    opening[start..].get(..len)
}

/// The product of the nonzero sizes in the shape of a header, or `None` if the shape is malformed or overflows.
fn element_count(header_text: &str) -> Option<u64> {
    let (_, after_bracket) = header_text.split_once('(')?;
    let (shape, _) = after_bracket.split_once(')')?;
    let mut sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty());
    sizes.try_fold(1u64, |product, size| product.checked_mul(size.parse::<u64>().ok()?.max(1)))
}

/// Parses the header, and returns it with the part of the file that follows it.
fn read_header(file: &Span) -> Result<(NpyHeader, Span)> {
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
    // The text is checked before `npyz` parses it, because that crate recurses into brackets without a limit, and
    // overflows when it multiplies huge sizes.
    let text = header_text(&opening)
        .ok_or_else(|| err!(Checkpoint, "its header is damaged, or too long: the limit is {MAX_HEADER_BYTES} bytes"))?;
    let text: String = text.iter().map(|&byte| char::from(byte)).collect();
    ensure!(text.trim_start().starts_with('{'), Checkpoint, "its header is damaged: it is not a dictionary");
    let has_no_fields = text.matches(['{', '[', '(']).count() <= 2;
    ensure!(has_no_fields, DType, "its elements are records; save each field as an array of its own");
    ensure!(element_count(&text).is_some(), Checkpoint, "its header is damaged: it has no valid shape");

    let mut unread = &opening[..];
    let damaged = |cause: std::io::Error| err!(Checkpoint, "its header is damaged: {}", Plain(&cause.to_string()));
    let header = NpyHeader::from_reader(&mut unread).map_err(damaged)?;
    let start = (opening.len() - unread.len()) as u64;
    Ok((header, file.part(start, file.len() - start)))
}

/// Reads the array in a `.npy` file onto the device.
fn read(file: &Span, names: &[&str]) -> Result<NamedArray> {
    let (header, data) = read_header(file)?;
    let element_type = match header.dtype() {
        npyz::DType::Plain(stored) => {
            let fits = |&dtype: &DType| {
                type_char(dtype) == Some(stored.type_char()) && dtype.size() as u64 == stored.size_field()
            };
            NUMPY_DTYPES.into_iter().find(fits).map(|dtype| (dtype, stored.endianness() == Endianness::Big))
        }
        _ => None,
    };
    let (dtype, is_big_endian) = element_type.ok_or_else(|| {
        err!(
            DType,
            "its elements are {}, but an array can hold only bools, integers and floats",
            Plain(&header.dtype().descr())
        )
    })?;
    let ty = named_type(&header.shape().iter().map(|&size| size as usize).collect::<Vec<_>>(), names, dtype)?;
    let (needed, available) = (ty.bytes() as u64, data.len());
    // Extra bytes are allowed: if several arrays were written to one file, NumPy also reads just the first.
    ensure!(
        needed <= available,
        Checkpoint,
        "the file is truncated: {ty} needs {needed} bytes, but only {available} follow the header"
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
