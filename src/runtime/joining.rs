//! Starting XLA as one host of a job.

use super::config::Config;
use super::search::FoundPlugin;
use crate::error::{Result, ensure};
use crate::job::{Member, member, own_gpus};
use crate::pjrt::{self, Client};

/// Joins the job in `config`, if it has other hosts, and updates `config` with this host's GPUs.
pub(super) fn join(config: &mut Config) -> Result<()> {
    // This runs a second time only after a failed start, which has also failed the job.
    member().map_or(Ok(()), Member::check)?;
    let Some(settings) = config.job.as_ref().map(|job| job.settings()).transpose()?.flatten() else { return Ok(()) };
    let member = Member::join(settings)?.install();
    pjrt::end_if_stuck(member).inspect_err(|error| member.fail(format_args!("could not start: {error}")))?;
    config.gpus = own_gpus(member)?;
    // A host that fell back to its CPU could not work with the other hosts.
    config.fallback = Some(false);
    Ok(())
}

/// Takes the result of the plugin search, and adds the rank of each device's host. In a job, an error on this host
/// fails the job on all hosts.
pub(super) fn finish_joining(plugin: Result<FoundPlugin>) -> Result<(FoundPlugin, Vec<usize>)> {
    let Some(member) = member() else {
        let plugin = plugin?;
        let ranks = vec![0; plugin.client.devices.len()];
        return Ok((plugin, ranks));
    };
    member.check()?;
    let outcome = plugin.and_then(|plugin| ranks(member, plugin.client).map(|ranks| (plugin, ranks)));
    match &outcome {
        Ok(_) => pjrt::leave_at_exit(),
        Err(error) => member.fail(format_args!("could not start XLA: {error}")),
    }
    outcome
}

/// The rank of each device's host. A TPU numbers its processes by the position of their chips and not by rank, so the
/// hosts exchange their process indices.
fn ranks(member: &Member, client: &Client) -> Result<Vec<usize>> {
    let (platform, local_process) = (&client.platform, client.devices[0].process);
    ensure!(
        !client.remote_devices.is_empty(),
        Job,
        "the {platform} plugin reports no devices on the other hosts; a job needs GPUs, or the TPUs of one slice, \
         since XLA's CPU plugin has no collectives between processes"
    );
    let name = format!(
        "the start of XLA on {platform}, with {} devices in all",
        client.devices.len() + client.remote_devices.len()
    );
    let process_indices = member.exchange(&name, &local_process.to_le_bytes())?;
    // A device's process index must belong to exactly one host.
    let rank = |device: usize| {
        let process = client.description(device).process.to_le_bytes();
        let mut ranks = (0..process_indices.len()).filter(|&rank| process_indices[rank] == process);
        ranks.next().filter(|_| ranks.next().is_none())
    };
    let ranks: Option<Vec<usize>> = (0..client.devices.len() + client.remote_devices.len()).map(rank).collect();
    let ranks = ranks.filter(|ranks| (0..member.hosts()).all(|rank| ranks.contains(&rank)));
    ensure!(
        ranks.is_some(),
        Job,
        "the devices that the {platform} plugin reports do not match the job's {} hosts; start exactly one process on \
         each machine of the TPU slice, and none elsewhere",
        member.hosts()
    );
    Ok(ranks.unwrap_or_default())
}
