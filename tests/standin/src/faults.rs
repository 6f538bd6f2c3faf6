//! Injected errors in transfers of part of a buffer.
//!
//! | `STANDIN_FAULT` | effect |
//! |---|---|
//! | `offsets` | a download ignores its offset |
//! | `large-offsets` | a download ignores its offset if that is greater than 1 MiB |
//! | `piece` | the first upload to an offset of 1 MiB or more fails. As in XLA, only the buffer's event reports the error, and uploading another piece to that buffer aborts the process. |

use std::sync::atomic::{AtomicBool, Ordering};

use crate::events::Promise;
use crate::layers::Layers;
use crate::sys::{self, Call, Handle};
use crate::variable;

structs! {
    PJRT_AsyncHostToDeviceTransferManager_SetBufferError_Args = 108 {
        transfer_manager: Handle, buffer_index: i32, error_code: i32, error_message: *const u8, error_message_size: usize,
    }
}

const LARGE: i64 = 1 << 20;
const INTERNAL: i32 = 13;

pub fn install(layers: &mut Layers) {
    match variable::<String>("STANDIN_FAULT").as_deref() {
        None => {}
        Some("offsets") => ignore_offsets(layers, 0),
        Some("large-offsets") => ignore_offsets(layers, LARGE),
        Some("piece") => fail_one_piece(layers),
        Some(other) => panic!("STANDIN_FAULT cannot be {other:?}"),
    }
}

fn ignore_offsets(layers: &mut Layers, past: i64) {
    layers.hook(move |args: &mut sys::PJRT_Buffer_CopyRawToHost_Args, below| {
        args.offset = if args.offset > past { 0 } else { args.offset };
        // SAFETY: the caller passes valid arguments.
        unsafe { below.call(args) }
    });
}

fn fail_one_piece(layers: &mut Layers) {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the caller passes valid arguments.
    layers.hook(|args: &mut sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args, below| unsafe {
        if args.offset < LARGE || HAS_FAILED.swap(true, Ordering::SeqCst) {
            return below.call(args);
        }
        let (message, done) = ("the link to the device is down", Promise::default());
        done.fulfil(Ok(()));
        args.done_with_h2d_transfer = done.event();
        below.call(&mut PJRT_AsyncHostToDeviceTransferManager_SetBufferError_Args {
            transfer_manager: args.transfer_manager,
            error_code: INTERNAL,
            error_message: message.as_ptr(),
            error_message_size: message.len(),
            ..Default::default()
        })
    });
}
