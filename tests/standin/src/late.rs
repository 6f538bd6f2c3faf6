//! Delayed transfers, with no zero-copy. Host memory is read or written only at the very end of a transfer, so code
//! that frees or reuses the memory before the transfer's event gets wrong values.
//!
//! | variable | effect |
//! |---|---|
//! | `STANDIN_LATE` | how many milliseconds each transfer takes |
//! | `STANDIN_BUSY` | a file. While it exists the device is busy, and no transfer finishes. |
//!
//! Each upload logs `in flight N`. Exiting during an upload aborts the process, as it may with a real device.

use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::errors::Result;
use crate::events::{Promise, finish};
use crate::layers::{Below, Layers};
use crate::log::log;
use crate::sys::{self, Handle};
use crate::variable;

type Piece = sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args;

static UPLOADS: AtomicUsize = AtomicUsize::new(0);

/// Lets another thread use a value whose pointers PJRT's rules keep valid until an event completes.
struct Sent<T>(T);

// SAFETY: PJRT's objects are not tied to a thread.
unsafe impl<T> Send for Sent<T> {}

/// Runs `work` on another thread, after the delay and once the device is not busy. Returns its completion event.
fn later(delay: Duration, work: impl FnOnce() -> Result + 'static) -> Handle {
    let (promise, work) = (Promise::default(), Sent(work));
    let event = promise.event();
    std::thread::spawn(move || {
        let work = work;
        std::thread::sleep(delay);
        while variable::<PathBuf>("STANDIN_BUSY").is_some_and(|file| file.exists()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        promise.fulfil((work.0)());
    });
    event
}

/// Uploads a piece after the delay, and then calls `after`.
///
/// # Safety
/// `piece` must stay valid until the returned event completes.
unsafe fn upload(delay: Duration, below: Below, mut piece: Piece, after: impl FnOnce() -> Result + 'static) -> Handle {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    extern "C" fn check() {
        assert_eq!(UPLOADS.load(Ordering::SeqCst), 0, "the process exits with uploads in flight");
    }
    static WATCHED: Once = Once::new();
    WATCHED.call_once(|| _ = atexit(check));
    log(format!("in flight {}", UPLOADS.fetch_add(1, Ordering::SeqCst) + 1));
    later(delay, move || {
        UPLOADS.fetch_sub(1, Ordering::SeqCst);
        // SAFETY: the caller meets this function's safety requirements.
        unsafe { below.call(&mut piece).and_then(|()| finish(below, piece.done_with_h2d_transfer)) }.and(after())
    })
}

/// Runs `download` into a temporary buffer now, and copies the result to `to` after the delay.
///
/// # Safety
/// The `len` bytes at `to` must stay writable until the returned event completes.
unsafe fn download(
    delay: Duration,
    to: *mut u8,
    len: usize,
    download: impl FnOnce(*mut u8) -> Result,
) -> Result<Handle> {
    let mut bytes = vec![0; len];
    download(bytes.as_mut_ptr())?;
    Ok(later(delay, move || {
        // SAFETY: the caller meets this function's safety requirements.
        unsafe { to.copy_from(bytes.as_ptr(), len) };
        Ok(())
    }))
}

pub fn install(layers: &mut Layers) {
    let Some(delay) = variable("STANDIN_LATE").map(Duration::from_millis) else { return };
    // SAFETY: the caller passes valid arguments, and keeps the data until the event.
    layers.hook(move |args: &mut sys::PJRT_Client_BufferFromHostBuffer_Args, below| unsafe {
        if args.host_buffer_semantics == sys::PJRT_HostBufferSemantics_kImmutableOnlyDuringCall {
            return below.call(args);
        }
        let mut memory = sys::PJRT_Device_DefaultMemory_Args { device: args.device, ..Default::default() };
        below.call(&mut memory)?;
        let shape = sys::PJRT_ShapeSpec {
            dims: args.dims,
            num_dims: args.num_dims,
            element_type: args.type_,
            ..Default::default()
        };
        let mut create = sys::PJRT_Client_CreateBuffersForAsyncHostToDevice_Args {
            client: args.client,
            shape_specs: &raw const shape,
            num_shape_specs: 1,
            memory: memory.memory,
            ..Default::default()
        };
        below.call(&mut create)?;
        let transfer_manager = create.transfer_manager;
        let mut retrieve =
            sys::PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args { transfer_manager, ..Default::default() };
        below.call(&mut retrieve)?;
        args.buffer = retrieve.buffer_out;
        let transfer_size = below.size_of(args.buffer)? as i64;
        let piece =
            Piece { transfer_manager, data: args.data, transfer_size, is_last_transfer: true, ..Default::default() };
        args.done_with_host_buffer = upload(delay, below, piece, move || {
            below.call(&mut sys::PJRT_AsyncHostToDeviceTransferManager_Destroy_Args {
                transfer_manager,
                ..Default::default()
            })
        });
        Ok(())
    });
    layers.hook(move |args: &mut Piece, below| {
        // SAFETY: as above.
        args.done_with_h2d_transfer = unsafe { upload(delay, below, Piece { ..*args }, || Ok(())) };
        Ok(())
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Buffer_ToHostBuffer_Args, below| unsafe {
        args.event = download(delay, args.dst, args.dst_size, |dst| {
            let mut now = sys::PJRT_Buffer_ToHostBuffer_Args { dst, ..*args };
            below.call(&mut now).and_then(|()| finish(below, now.event))
        })?;
        Ok(())
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Buffer_CopyRawToHost_Args, below| unsafe {
        args.event = download(delay, args.dst, args.transfer_size as usize, |dst| {
            let mut now = sys::PJRT_Buffer_CopyRawToHost_Args { dst, ..*args };
            below.call(&mut now).and_then(|()| finish(below, now.event))
        })?;
        Ok(())
    });
}
