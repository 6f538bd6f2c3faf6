//! Host memory for large arrays.
//!
//! Faulting in fresh 4 KiB pages costs several times more than the arithmetic on them. So large arrays use huge pages,
//! and the most recently freed mappings are kept for the next array of the same size.

use std::sync::{Mutex, PoisonError};

use memmap2::MmapMut;

use crate::error::{Result, err};

const HUGE_PAGE: usize = 2 << 20;
const MAX_SPARE_BYTES: usize = 512 << 20;

/// The freed mappings that are kept for reuse, oldest first.
static SPARE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// An anonymous memory mapping. Its initial contents are arbitrary.
pub(crate) struct Pages {
    map: Option<MmapMut>,
    len: usize,
}

impl Pages {
    /// Arrays of at least this many bytes are worth a separate mapping.
    pub const WORTHWHILE: usize = HUGE_PAGE;

    pub fn new(len: usize) -> Result<Self> {
        // One extra huge page lets the data start on a huge-page boundary. The slack is never touched.
        let mapped = len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = spare.iter().rposition(|map| map.len() == mapped) {
            return Ok(Self { map: Some(spare.remove(index)), len });
        }
        // Unmap as much spare memory as is about to be mapped, so that spare pages never raise the peak usage.
        let mut freed = 0;
        while freed < mapped && !spare.is_empty() {
            freed += spare.remove(0).len();
        }
        drop(spare);
        let map = MmapMut::map_anon(mapped)
            .map_err(|cause| err!(OutOfMemory, "out of memory: cannot allocate {len} bytes on the host: {cause}"))?;
        // The advice covers only complete huge pages, since a small tail would otherwise take 2 MiB of real memory. If
        // the kernel refuses the advice, the memory is just slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start(&map), len - len % HUGE_PAGE);
        Ok(Self { map: Some(map), len })
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        match &mut self.map {
            Some(map) => {
                let start = start(map);
                &mut map[start..][..self.len]
            }
            None => &mut [],
        }
    }
}

/// The offset of the first huge-page boundary in `map`.
fn start(map: &MmapMut) -> usize {
    map.as_ptr().addr().next_multiple_of(HUGE_PAGE) - map.as_ptr().addr()
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        spare.extend(self.map.take().filter(|map| map.len() <= MAX_SPARE_BYTES));
        let mut total: usize = spare.iter().map(|map| map.len()).sum();
        while total > MAX_SPARE_BYTES {
            total -= spare.remove(0).len();
        }
    }
}
