//! Reading a library's ELF headers before it is loaded.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::dtype::bits_of;

/// The headers of a 64-bit, little-endian ELF file.
pub(crate) struct Elf {
    file: File,
    header: [u8; 64],
}

impl Elf {
    /// Returns `None` if the file cannot be read, or has another format.
    pub fn open(path: &Path) -> Option<Self> {
        let (file, mut header) = (File::open(path).ok()?, [0; 64]);
        file.read_exact_at(&mut header, 0).ok()?;
        header.starts_with(b"\x7fELF\x02\x01").then_some(Self { file, header })
    }

    fn field(&self, offset: usize, len: usize) -> u64 {
        bits_of(&self.header[offset..offset + len])
    }

    /// Whether the file is truncated: it ends before its section table does. The system's loader would map such a file,
    /// and crash on the missing pages.
    pub fn is_truncated(&self) -> bool {
        let (table, entry_size, count) = (self.field(0x28, 8), self.field(0x3a, 2), self.field(0x3c, 2));
        self.file.metadata().is_ok_and(|file| file.len() < table.saturating_add(entry_size * count))
    }

    /// The address space that the library's segments occupy once it is loaded.
    pub fn mapped_bytes(&self) -> u64 {
        const PT_LOAD: u64 = 1;
        let (table, entry_size, count) = (self.field(0x20, 8), self.field(0x36, 2), self.field(0x38, 2));
        let size_of_segment = |index: u64| {
            let mut entry = [0; 48];
            self.file.read_exact_at(&mut entry, table.checked_add(index * entry_size)?).ok()?;
            (bits_of(&entry[..4]) == PT_LOAD).then(|| bits_of(&entry[40..]))
        };
        (0..count).filter_map(size_of_segment).fold(0, u64::saturating_add)
    }
}
