//! Reading a corpus in passages of bounded size.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use super::records::{self, TextFields};
use crate::error::{Error, Result, bail, ensure, err};
use crate::store::text::shown;

/// The most bytes that are tokenized at once. The `tokenizers` crate needs about 60 bytes of memory for each.
const PASSAGE_BYTES: usize = 64 << 10;
/// The most bytes at the end of a passage that are repeated in the next one, to catch tokens that span the boundary.
const OVERLAP_BYTES: usize = 256;
/// The longest line of JSON Lines, in bytes.
const MAX_RECORD_BYTES: u64 = 32 << 20;
/// The magic bytes of gzip, zstd, xz, zip, Parquet and Arrow files.
const BINARY_MAGIC: [&[u8]; 6] =
    [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04", b"PAR1\x15", b"ARROW1\0"];

/// A callback that receives the bytes read so far, and the total.
pub(crate) type CorpusProgress = dyn Fn(u64, u64) -> Result<()> + Send + Sync;

/// A text, or a part of a long one.
pub(super) struct Passage {
    /// The end of the previous passage, followed by this passage.
    pub with_overlap: String,
    /// The length of that repeated start, in bytes.
    overlap: usize,
    /// Whether the passage is from a plain text file, in which each line also counts as a separate text.
    pub has_lines: bool,
}

impl Passage {
    pub fn text(&self) -> &str {
        &self.with_overlap[self.overlap..]
    }

    /// Whether the passage begins in the middle of a word.
    pub fn cuts_word(&self) -> bool {
        self.overlap > 0 && !self.text().starts_with(' ') && !self.with_overlap[..self.overlap].ends_with('\n')
    }

    /// Builds the passage for `text`, which follows `overlap`, and updates `overlap` for the next passage.
    fn after(overlap: &mut String, text: &str, has_lines: bool) -> Self {
        let passage = Self { with_overlap: [overlap, text].concat(), overlap: overlap.len(), has_lines };
        let whole = &passage.with_overlap;
        let tail = &whole[whole.ceil_char_boundary(whole.len().saturating_sub(OVERLAP_BYTES))..];
        *overlap = tail[tail.trim_end().rfind([' ', '\n']).unwrap_or(0)..].into();
        passage
    }
}

/// Where the first passage of `bytes` ends: after a line if possible, or else before a space, or else between
/// characters.
fn passage_end(bytes: &[u8]) -> usize {
    if bytes.len() <= PASSAGE_BYTES {
        return bytes.len();
    }
    let last = |is_cut: fn(u8, u8) -> bool| (1..=PASSAGE_BYTES).rev().find(|&end| is_cut(bytes[end - 1], bytes[end]));
    last(|before, after| before == b'\n' || (before == b'\r' && after != b'\n'))
        .or_else(|| last(|before, after| after == b' ' && before != b' '))
        .or_else(|| last(|_, after| after & 0xc0 != 0x80))
        .unwrap_or(PASSAGE_BYTES)
}

/// The files of a corpus, read one after the other.
pub(super) struct Corpus<'a> {
    files: std::slice::Iter<'a, PathBuf>,
    open: Option<CorpusReader<'a>>,
    fields: TextFields<'a>,
    passages: VecDeque<Passage>,
    progress: Option<&'a CorpusProgress>,
    /// The bytes read so far, and the total size of all files.
    done: u64,
    total: u64,
    pub warnings: Vec<String>,
}

impl<'a> Corpus<'a> {
    pub fn new(files: &'a [PathBuf], fields: &'a [String], progress: Option<&'a CorpusProgress>) -> Result<Self> {
        let size = |path: &PathBuf| match path.metadata().map_err(|cause| Error::io("read", path, cause))? {
            folder if folder.is_dir() => bail!(Io, "{} is a folder; give the corpus as a list of files", shown(path)),
            file => Ok(file.len()),
        };
        Ok(Self {
            total: files.iter().map(size).sum::<Result<_>>()?,
            files: files.iter(),
            open: None,
            fields: TextFields::new(fields),
            passages: VecDeque::new(),
            progress,
            done: 0,
            warnings: Vec::new(),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.open.is_none() && self.files.len() == 0 && self.passages.is_empty()
    }

    /// The next batch of passages, which is large enough to be worth handing to a thread.
    pub fn next_batch(&mut self) -> Result<Option<Vec<Passage>>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < PASSAGE_BYTES / 2 && !self.has_ended() {
            match self.passages.pop_front() {
                Some(passage) => {
                    bytes += passage.text().len();
                    batch.push(passage);
                }
                None => self.read_more()?,
            }
        }
        self.progress.map_or(Ok(()), |report| report(self.done, self.total.max(self.done)))?;
        Ok((!batch.is_empty()).then_some(batch))
    }

    /// Reads more passages from the open file, or opens the next file.
    fn read_more(&mut self) -> Result<()> {
        let Some(reader) = &mut self.open else {
            let next = self.files.next().map(|path| CorpusReader::open(path, self.fields.names, &mut self.warnings));
            self.open = next.transpose()?;
            return Ok(());
        };
        let bytes = match reader.is_json_lines {
            true => reader.read_record(&mut self.fields, &mut self.passages)?,
            false => reader.read_lines(&mut self.passages)?,
        };
        self.done += bytes as u64;
        if bytes == 0 {
            self.open = None;
        }
        if self.has_ended() {
            self.warnings.extend(self.fields.finish()?);
        }
        Ok(())
    }
}

/// One file of the corpus.
struct CorpusReader<'a> {
    path: &'a Path,
    /// The file's contents as UTF-8. A file with a UTF-16 byte order mark is converted.
    input: Box<dyn BufRead + Send>,
    is_json_lines: bool,
    /// The number of the line that is read next.
    line: usize,
    /// For plain text, the bytes read beyond the last passage, and the overlap for the next passage.
    pending: Vec<u8>,
    overlap: String,
}

impl<'a> CorpusReader<'a> {
    fn open(path: &'a Path, fields: &[String], warnings: &mut Vec<String>) -> Result<Self> {
        let (name, failed) = (shown(path), |cause| Error::io("read", path, cause));
        let mut decoding = DecodeReaderBytesBuilder::new();
        let decoded = decoding.utf8_passthru(true).strip_bom(true).build(File::open(path).map_err(failed)?);
        let (mut remainder, mut start) = (BufReader::new(decoded), Vec::new());
        remainder.by_ref().take(PASSAGE_BYTES as u64).read_to_end(&mut start).map_err(failed)?;
        ensure!(
            !BINARY_MAGIC.iter().any(|magic| start.starts_with(magic)),
            InvalidArgument,
            "{name} is compressed or binary, but the corpus must be plain text or JSON Lines; unpack it, or pipe its \
             text in"
        );
        ensure!(
            !start.iter().take(OVERLAP_BYTES).any(|&byte| byte == 0),
            InvalidArgument,
            "{name} contains NUL bytes, so it is not plain text; save it as UTF-8 text"
        );
        let has_extension = |known: &[&str]| {
            path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
        };
        let first_line = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
        let first_record = serde_json::from_slice::<Map<String, Value>>(first_line).ok();
        if fields.is_empty() {
            let keys = first_record.as_ref().map(|record| format!(" (its first record has {})", records::keys(record)));
            let advice = format!("name the field that holds the text{}", keys.unwrap_or_default());
            ensure!(!has_extension(&["jsonl", "ndjson", "json"]), InvalidArgument, "{name} is JSON; {advice}");
            let warning = format!("{name} was read as plain text, but it looks like JSON Lines; if it is, {advice}");
            warnings.extend(first_record.as_ref().map(|_| warning));
        }
        let is_json_lines = !fields.is_empty() && (first_line.starts_with(b"{") || !has_extension(&["txt", "md"]));
        let input = Box::new(std::io::Cursor::new(start).chain(remainder));
        Ok(Self { path, input, is_json_lines, line: 1, pending: Vec::new(), overlap: String::new() })
    }

    /// Reads one passage of plain text, and returns the number of bytes consumed.
    fn read_lines(&mut self, passages: &mut VecDeque<Passage>) -> Result<usize> {
        let wanted = (PASSAGE_BYTES + 1 - self.pending.len()) as u64;
        let read = self.input.by_ref().take(wanted).read_to_end(&mut self.pending);
        read.map_err(|cause| Error::io("read", self.path, cause))?;
        let end = passage_end(&self.pending);
        let text = self.decode_utf8(&self.pending[..end])?.replace("\r\n", "\n").replace('\r', "\n");
        self.line += memchr::memchr_iter(b'\n', text.as_bytes()).count();
        passages.extend((end > 0).then(|| Passage::after(&mut self.overlap, &text, true)));
        self.pending.drain(..end);
        Ok(end)
    }

    /// Reads one line of JSON Lines, and returns the number of bytes consumed.
    fn read_record(&mut self, fields: &mut TextFields, passages: &mut VecDeque<Passage>) -> Result<usize> {
        let mut bytes = Vec::new();
        let read = self.input.by_ref().take(MAX_RECORD_BYTES + 1).read_until(b'\n', &mut bytes);
        read.map_err(|cause| Error::io("read", self.path, cause))?;
        let location = || format!("line {} of {}", self.line, shown(self.path));
        ensure!(
            bytes.len() as u64 <= MAX_RECORD_BYTES,
            InvalidArgument,
            "{} is longer than the limit for a record, {MAX_RECORD_BYTES} bytes",
            location()
        );
        // Concatenated files have a byte order mark at the start of later lines too.
        let line = self.decode_utf8(&bytes)?.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let record = records::parse(line).map_err(|error| error.context(location()))?;
            for mut text in fields.texts(&record, location)? {
                let mut overlap = String::new();
                while !text.is_empty() {
                    let (first, rest) = text.split_at(passage_end(text.as_bytes()));
                    passages.push_back(Passage::after(&mut overlap, first, false));
                    text = rest;
                }
            }
        }
        self.line += 1;
        Ok(bytes.len())
    }

    fn decode_utf8<'b>(&self, bytes: &'b [u8]) -> Result<&'b str> {
        std::str::from_utf8(bytes).map_err(|cause| {
            let line = self.line + memchr::memchr_iter(b'\n', &bytes[..cause.valid_up_to()]).count();
            err!(InvalidArgument, "line {line} of {} is not valid UTF-8; save it with UTF-8 encoding", shown(self.path))
        })
    }
}
