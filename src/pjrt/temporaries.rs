//! Huge pages for the CPU plugin's temporary buffers.
//!
//! XLA allocates a program's temporaries afresh for every run, and faulting them in 4 KiB at a time can take a fifth
//! of a training step. PJRT has no way to supply an allocator, and glibc's settings would change the whole process.
//! So the plugin's own calls of `posix_memalign` are redirected to a wrapper that requests huge pages. The memory
//! still comes from the C library, and is freed as before.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use plt_rs::DynamicLibrary;

const HUGE_PAGE: usize = 2 << 20;

type PosixMemalign = unsafe extern "C" fn(*mut *mut c_void, usize, usize) -> c_int;

/// The function that the dynamic linker would give the plugin, and so the one that matches the plugin's `free`. A direct
/// call could reach another allocator, if one is linked into the same shared library as this crate and is not exported.
static POSIX_MEMALIGN: LazyLock<PosixMemalign> = LazyLock::new(|| {
    // SAFETY: the name is a C string. The result is null, or a function with the signature that POSIX gives that name.
    let exported = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"posix_memalign".as_ptr());
        std::mem::transmute::<*mut c_void, Option<PosixMemalign>>(address)
    };
    exported.unwrap_or(libc::posix_memalign)
});

/// Redirects the allocations of the loaded library at `path`, and returns whether that was possible. If it was not,
/// the library works as before.
pub(crate) fn use_huge_pages_for_temporaries(path: &Path) -> bool {
    let Some(slot) = writable_import_slot(path, "posix_memalign") else { return false };
    LazyLock::force(&POSIX_MEMALIGN);
    // SAFETY: the slot is an aligned, writable word of a library that is never unloaded. The wrapper has the
    // signature of the function that it replaces.
    unsafe { AtomicPtr::from_ptr(slot) }.store(allocate as *mut c_void, Ordering::Relaxed);
    true
}

/// The entry of the library's global offset table through which it calls `function`.
fn writable_import_slot(path: &Path, function: &str) -> Option<*mut *mut c_void> {
    let loaded = plt_rs::collect_modules().into_iter().find(|library| Path::new(library.name()) == path)?;
    let library = DynamicLibrary::initialize(loaded).ok()?;
    let (symbols, names) = (library.symbols()?, library.string_table());
    let is_function = |index: usize| symbols.resolve_name(index, names).is_some_and(|name| name == function);
    let import = library.plt_rela()?.entries().iter().find(|entry| is_function(entry.symbol_index() as usize))?;
    let offset = import.r_offset as usize;
    let is_read_only = library.library().program_headers().any(|segment| {
        let start = segment.virtual_addr();
        segment.header_type() == libc::PT_GNU_RELRO && (start..start + segment.memory_size()).contains(&offset)
    });
    (!is_read_only).then(|| std::ptr::with_exposed_provenance_mut(library.base_addr() + offset))
}

/// `posix_memalign`, with huge pages requested for the part of the block that they can cover.
unsafe extern "C" fn allocate(block: *mut *mut c_void, alignment: usize, len: usize) -> c_int {
    // SAFETY: the caller keeps the contract of `posix_memalign`. The advised range is inside the new block, and the
    // advice changes no contents. A kernel that refuses it is merely slower.
    unsafe {
        let status = (*POSIX_MEMALIGN)(block, alignment, len);
        if status == 0 && len >= 2 * HUGE_PAGE {
            let skipped = (*block).addr().wrapping_neg() % HUGE_PAGE;
            libc::madvise((*block).byte_add(skipped), (len - skipped) / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE);
        }
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_plugin_allocates_through_the_wrapper() {
        let runtime = crate::runtime::runtime().unwrap();
        let is_redirected = writable_import_slot(&runtime.library, "posix_memalign").is_some_and(|slot| {
            // SAFETY: the slot is an aligned word of a library that is never unloaded.
            let function = unsafe { AtomicPtr::from_ptr(slot) }.load(Ordering::Relaxed);
            function == allocate as *mut c_void
        });
        assert_eq!(is_redirected, runtime.client.is_cpu());
    }
}
