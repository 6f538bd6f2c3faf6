//! Dividing a machine's GPUs among the hosts that run on it.

use super::launcher::variable;
use super::member::Member;
use crate::error::Result;

/// The GPUs that this host should use, as indices among its visible GPUs, or `None` for all of them.
///
/// The hosts exchange which GPUs they see to find out who shares them, so this works with any launcher or none.
pub(crate) fn own_gpus(member: &Member) -> Result<Option<Vec<i64>>> {
    let visible = variable("CUDA_VISIBLE_DEVICES");
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let gpus = visible.as_ref().map_or_else(installed_gpu_count, |list| list.split(',').count());
    let task = variable("SLURM_PROCID").filter(|_| is_bound_to_task(variable("SLURM_GPUS_PER_TASK").as_deref(), gpus));
    let view = format!("{machine}{visible:?}{task:?}");
    let views = member.exchange("the assignment of GPUs", view.as_bytes())?;
    let sharers: Vec<usize> = (0..views.len()).filter(|&rank| views[rank] == views[member.rank()]).collect();
    let position = sharers.partition_point(|&rank| rank < member.rank());
    Ok(gpu_share(gpus, position, sharers.len()))
}

/// Whether the `gpus` visible GPUs belong to a single Slurm task. `per_task` is `SLURM_GPUS_PER_TASK`, such as `2` or
/// `h100:2`.
///
/// Slurm numbers each task's GPUs from 0, so equal numbers mean the same GPUs only for hosts within one task, such as
/// those that torchrun starts in it.
fn is_bound_to_task(per_task: Option<&str>, gpus: usize) -> bool {
    let count = |text: &str| text.rsplit(':').next()?.parse::<usize>().ok();
    per_task.and_then(count).is_some_and(|count| gpus <= count)
}

fn installed_gpu_count() -> usize {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count()
}

/// The consecutive GPUs of the host at `position` among `sharers` hosts that divide `gpus` GPUs equally. If there are
/// more hosts than GPUs, the GPUs are assigned round-robin. `None` means all of them.
fn gpu_share(gpus: usize, position: usize, sharers: usize) -> Option<Vec<i64>> {
    let each = (gpus / sharers).max(1);
    (gpus > 1 && sharers > 1).then(|| (0..each).map(|gpu| ((position * each + gpu) % gpus) as i64).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_on_one_machine_take_equal_runs_of_its_gpus() {
        assert_eq!([gpu_share(8, 0, 1), gpu_share(1, 1, 2), gpu_share(0, 1, 2)], [None, None, None]);
        assert_eq!([gpu_share(8, 1, 2), gpu_share(8, 2, 3)], [Some(vec![4, 5, 6, 7]), Some(vec![4, 5])]);
        assert_eq!([gpu_share(8, 5, 8), gpu_share(2, 3, 4)], [Some(vec![5]), Some(vec![1])]);
    }

    #[test]
    fn a_slurm_task_has_its_own_gpus_unless_it_sees_more_than_it_was_given() {
        assert!(is_bound_to_task(Some("8"), 8) && is_bound_to_task(Some("h100:2"), 2));
        assert!(!is_bound_to_task(Some("1"), 4) && !is_bound_to_task(None, 4));
    }
}
