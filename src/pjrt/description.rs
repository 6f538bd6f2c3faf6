//! A plugin's description of a device. The device may belong to another host, or to a compile-only target.

use super::plugin::{Plugin, copied, string};
use super::sys::{self, Handle};
use crate::error::Result;

#[derive(Clone, Debug)]
pub(crate) struct DeviceDescription {
    /// The device's id in a device assignment. It is the same on all hosts.
    pub id: i64,
    pub kind: String,
    /// PJRT's index of the process that the device belongs to. On a TPU it may differ from the host's rank.
    pub process: usize,
    /// On a TPU, the device's core within its chip, followed by the chip's x, y and z.
    pub position: Option<[usize; 4]>,
}

impl DeviceDescription {
    /// # Safety
    /// `device` must be a live device of `plugin`.
    pub(super) unsafe fn of_device(plugin: Plugin, device: Handle) -> Result<Self> {
        let mut args = sys::PJRT_Device_GetDescription_Args { device, ..Default::default() };
        // SAFETY: the caller's promise, and the device owns its description.
        unsafe { plugin.call(&mut args).and_then(|()| Self::read(plugin, args.device_description)) }
    }

    /// # Safety
    /// `device_description` must be a live description of `plugin`.
    pub(super) unsafe fn read(plugin: Plugin, device_description: Handle) -> Result<Self> {
        let mut id = sys::PJRT_DeviceDescription_Id_Args { device_description, ..Default::default() };
        let mut kind = sys::PJRT_DeviceDescription_Kind_Args { device_description, ..Default::default() };
        let mut process = sys::PJRT_DeviceDescription_ProcessIndex_Args { device_description, ..Default::default() };
        let mut attribute_list =
            sys::PJRT_DeviceDescription_Attributes_Args { device_description, ..Default::default() };
        // SAFETY: the description is live, and owns the name and the attributes that it returns.
        unsafe {
            plugin.call(&mut id)?;
            plugin.call(&mut kind)?;
            plugin.call(&mut process)?;
            // If this call fails, the list stays empty. That is harmless: only a TPU's attributes matter, and its
            // plugin lists them.
            let _ = plugin.call(&mut attribute_list);
            let attribute = |name: &str| {
                let mut attributes =
                    (0..attribute_list.num_attributes).map(|index| &*attribute_list.attributes.add(index));
                integers(attributes.find(|attribute| string(attribute.name, attribute.name_size) == name)?)
            };
            let position = attribute("core_on_chip").zip(attribute("coords")).map(|(core, chip)| [core, chip].concat());
            Ok(Self {
                id: id.id.into(),
                kind: string(kind.device_kind, kind.device_kind_size),
                process: process.process_index.max(0) as usize,
                position: position.and_then(|position| position.try_into().ok()),
            })
        }
    }
}

/// The value of an attribute that is a non-negative integer or a list of them.
///
/// # Safety
/// `attribute` must be as a plugin returned it, and its owner must be live.
unsafe fn integers(attribute: &sys::PJRT_NamedValue) -> Option<Vec<usize>> {
    let values = match attribute.type_ {
        sys::PJRT_NamedValue_kInt64 => vec![attribute.int64_value],
        // SAFETY: for this type, the union holds a pointer to `value_size` integers.
        sys::PJRT_NamedValue_kInt64List => unsafe {
            copied(std::ptr::with_exposed_provenance(attribute.int64_value as usize), attribute.value_size)
        },
        _ => return None,
    };
    values.into_iter().map(|value| value.try_into().ok()).collect()
}
