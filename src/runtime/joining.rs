//! Starting XLA as one host of a job.

use super::config::Config;
use super::search::FoundPlugin;
use crate::error::{Result, ensure};
use crate::job::{Member, member, own_gpus};
use crate::pjrt::{self, Client};

/// Joins the job that `config` names, if it has other hosts, and adds to `config` what follows from that.
pub(super) fn join(config: &mut Config) -> Result<()> {
    // Only a start that has failed comes here twice, and it has failed the job.
    member().map_or(Ok(()), Member::check)?;
    let Some(settings) = config.job.as_ref().map(|job| job.settings()).transpose()?.flatten() else { return Ok(()) };
    let member = Member::join(settings)?.install();
    pjrt::end_if_stuck(member).inspect_err(|error| member.fail(format_args!("could not start: {error}")))?;
    config.gpus = own_gpus(member)?;
    // One host on its CPU could not work with the others.
    config.fallback = Some(false);
    Ok(())
}

/// Passes on what the search for a plugin has `found`, with the rank of each device's host. In a job, a failure is the
/// whole job's.
pub(super) fn meet(found: Result<FoundPlugin>) -> Result<(FoundPlugin, Vec<usize>)> {
    let Some(member) = member() else {
        let found = found?;
        let ranks = vec![0; found.client.devices.len()];
        return Ok((found, ranks));
    };
    member.check()?;
    let met = found.and_then(|found| ranks(member, found.client).map(|ranks| (found, ranks)));
    match &met {
        Ok(_) => pjrt::leave_at_exit(),
        Err(error) => member.fail(format_args!("could not start XLA: {error}")),
    }
    met
}

/// A TPU numbers its processes by where their chips lie, whatever their ranks, so each host tells its number.
fn ranks(member: &Member, client: &Client) -> Result<Vec<usize>> {
    let (platform, own) = (&client.platform, client.devices[0].process);
    ensure!(
        !client.others.is_empty(),
        Job,
        "the {platform} plugin shows no devices of the other hosts; a job needs GPUs or the TPUs of one slice, since \
         XLA's CPU plugin has no collectives between processes"
    );
    let name =
        format!("the start of XLA on {platform}, with {} devices in all", client.devices.len() + client.others.len());
    let numbers = member.exchange(&name, &own.to_le_bytes())?;
    let rank = |device: usize| {
        let process = client.description(device).process.to_le_bytes();
        let mut ranks = (0..numbers.len()).filter(|&rank| numbers[rank] == process);
        ranks.next().filter(|_| ranks.next().is_none())
    };
    let ranks: Option<Vec<usize>> = (0..client.devices.len() + client.others.len()).map(rank).collect();
    let ranks = ranks.filter(|ranks| (0..member.hosts()).all(|rank| ranks.contains(&rank)));
    ensure!(
        ranks.is_some(),
        Job,
        "the devices that the {platform} plugin shows are not those of the job's {} hosts; start one process on each \
         machine of a TPU slice, and on no other",
        member.hosts()
    );
    Ok(ranks.unwrap_or_default())
}
