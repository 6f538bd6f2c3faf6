//! Deciding whether transfers go through the DMA-mapped staging buffers.

use std::sync::OnceLock;

use super::settings;
use super::startup::runtime;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::pjrt::{Assembly, Client, Staging};

/// The staging buffers, or the reason why they are not used. They are mapped and tested on the first call.
pub(crate) fn staging_or_reason() -> Result<Result<&'static Staging, &'static str>> {
    static STAGING: OnceLock<Result<&'static Staging, String>> = OnceLock::new();
    let client = runtime()?.client;
    let outcome = STAGING.get_or_init(|| {
        map_and_test(client)
            .map_err(|error| error.to_string())
            .inspect_err(|reason| tracing::debug!(reason, "using no staging buffers"))
    });
    Ok(outcome.as_ref().copied().map_err(String::as_str))
}

pub(super) fn staging() -> Result<Option<&'static Staging>> {
    staging_or_reason().map(Result::ok)
}

fn map_and_test(client: &'static Client) -> Result<&'static Staging> {
    ensure!(!client.is_cpu(), Plugin, "the CPU uses host memory directly");
    ensure!(settings::flag("AXTREE_DMA").unwrap_or(true), Plugin, "AXTREE_DMA turns them off");
    ensure!(client.platform != "tpu", Plugin, "a TPU stores arrays in a tiled layout");
    let staging = Staging::map(client)?;
    self_test(client, staging).map(|()| staging)
}

/// Checks each PJRT call that staging relies on against a plain transfer. A plugin that lacks one of the calls, or
/// implements it differently, would otherwise fail in the middle of a load or corrupt the weights.
fn self_test(client: &Client, staging: &'static Staging) -> Result<()> {
    const ROW: usize = 1000;
    let (device, ty) =
        (&client.devices[0], Type::new([Axis::new("row", 3), Axis::new("column", ROW / 4)], DType::U32)?);
    let bytes: Vec<u8> = (0..ty.bytes()).map(|index| (index % 251) as u8).collect();
    let fill_from = |offset: usize| {
        let bytes = &bytes[offset..];
        move |out: &mut [u8]| {
            out.copy_from_slice(&bytes[..out.len()]);
            Ok(())
        }
    };
    let Some(assembly) = Assembly::begin(staging, device, &ty)? else {
        bail!(Plugin, "the device does not store arrays in row-major order");
    };
    [2, 0, 1].iter().try_for_each(|row| assembly.send(row * ROW, ROW, fill_from(row * ROW)))?;
    for buffer in [assembly.finish()?, staging.upload(device, &ty, fill_from(0))?] {
        let mut actual = vec![0; bytes.len()];
        buffer.read(&ty, &mut actual)?;
        ensure!(actual == bytes, Plugin, "a test upload through them was corrupted");
        staging.download(&buffer, ROW..2 * ROW, |actual| {
            ensure!(*actual == bytes[ROW..2 * ROW], Plugin, "a test download through them was corrupted");
            Ok(())
        })?;
    }
    Ok(())
}
