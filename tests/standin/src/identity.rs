//! The platform name and the number of devices that the plugin reports.
//!
//! | variable | effect |
//! |---|---|
//! | `STANDIN_PLATFORM` | the platform's name. With any name other than `cpu`, axtree uses its accelerator code paths. |
//! | `STANDIN_DEVICES` | the number of devices. The caller's client options, which may be meant for a GPU, are then ignored. |

use crate::layers::Layers;
use crate::{sys, variable};

pub fn install(layers: &mut Layers) {
    if let Some(platform) = variable::<String>("STANDIN_PLATFORM") {
        layers.hook(move |args: &mut sys::PJRT_Client_PlatformName_Args, _| {
            (args.platform_name, args.platform_name_size) = (platform.as_ptr(), platform.len());
            Ok(())
        });
    }
    if let Some(count) = variable("STANDIN_DEVICES") {
        layers.hook(move |args: &mut sys::PJRT_Client_Create_Args, below| {
            let name = "cpu_device_count";
            let option = sys::PJRT_NamedValue {
                name: name.as_ptr(),
                name_size: name.len(),
                type_: sys::PJRT_NamedValue_kInt64,
                int64_value: count,
                value_size: 1,
                ..Default::default()
            };
            let mut create =
                sys::PJRT_Client_Create_Args { create_options: &raw const option, num_options: 1, ..*args };
            // SAFETY: the option outlives the call, and the caller's other arguments are valid.
            unsafe { below.call(&mut create) }.map(|()| args.client = create.client)
        });
    }
}
