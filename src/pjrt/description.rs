//! What a plugin tells of a device, which need not be this process's or exist at all.

use super::plugin::{Plugin, copied, string};
use super::sys::{self, Handle};
use crate::error::Result;

#[derive(Clone, Debug)]
pub(crate) struct DeviceDescription {
    /// What a device assignment calls it. It is the same on all hosts.
    pub id: i64,
    pub kind: String,
    /// The number of the process that drives it. On a TPU it need not be the rank.
    pub process: usize,
    /// On a TPU: which core of its chip it is, and then the chip's x, y and z.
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
        let mut listed = sys::PJRT_DeviceDescription_Attributes_Args { device_description, ..Default::default() };
        // SAFETY: the description is live, and owns the name and the attributes that it returns.
        unsafe {
            plugin.call(&mut id)?;
            plugin.call(&mut kind)?;
            plugin.call(&mut process)?;
            // A plugin that cannot list attributes leaves none, and is no TPU's.
            let _ = plugin.call(&mut listed);
            let attribute = |name: &str| {
                let mut attributes = (0..listed.num_attributes).map(|index| &*listed.attributes.add(index));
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

/// The value of an attribute that is a natural number, or a list of them.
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
