//! Reading a process's rank, host count and coordinator from the environment variables that launchers set.

use sha2::{Digest, Sha256};

use crate::error::{Result, bail, err};

pub(super) const TOKEN: &str = "AXTREE_JOB_TOKEN";
const COORDINATOR: &str = "AXTREE_COORDINATOR";
const LOOPBACK: &str = "127.0.0.1";

/// Looks up an environment variable. Tests pass a fake environment.
type VariableReader<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The job that the environment describes.
#[derive(Debug, PartialEq)]
pub(super) struct DetectedJob {
    pub rank: usize,
    pub hosts: usize,
    pub coordinator: String,
    pub token: Option<String>,
}

/// The settings that one launcher provides.
struct LauncherVariables {
    /// The names of the variables that hold the rank and the number of hosts.
    rank_and_count: [&'static str; 2],
    coordinator: Option<String>,
    /// A name that distinguishes this job from others. It is the default token.
    name: Option<String>,
}

/// The value of an environment variable. An empty value counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

/// The job that this process was launched in, or `None` if there is no sign of a launcher.
///
/// Launchers are often nested, as with torchrun inside `srun`, so the one that is usually innermost is checked first.
/// The `AXTREE_*` variables override all of them.
pub(super) fn detect(get: VariableReader) -> Result<Option<DetectedJob>> {
    const AXTREE_VARIABLES: [&str; 2] = ["AXTREE_RANK", "AXTREE_HOSTS"];
    let explicit = AXTREE_VARIABLES.iter().any(|name| get(name).is_some()).then_some(LauncherVariables {
        rank_and_count: AXTREE_VARIABLES,
        coordinator: None,
        name: None,
    });
    let Some(launcher) = explicit.or_else(|| torchrun(get)).or_else(|| open_mpi(get)).or_else(|| slurm(get)) else {
        return Ok(None);
    };
    let [rank, hosts] = launcher.rank_and_count.map(|name| {
        let [rank, hosts] = launcher.rank_and_count;
        let text = get(name).ok_or_else(|| err!(InvalidArgument, "{name} is not set; set both {rank} and {hosts}"))?;
        text.parse::<usize>().map_err(|_| err!(InvalidArgument, "{name} must be a whole number, not {text:?}"))
    });
    let (rank, hosts) = (rank?, hosts?);
    let coordinator = match get(COORDINATOR).or(launcher.coordinator) {
        Some(address) => address,
        None if hosts <= 1 => String::new(),
        None => bail!(
            InvalidArgument,
            "{} makes this process host {rank} of {hosts}, but the address of host 0 is unknown; set {COORDINATOR} to \
             that address and a free port, as in `10.0.0.1:7000`",
            launcher.rank_and_count[0]
        ),
    };
    Ok(Some(DetectedJob { rank, hosts, coordinator, token: get(TOKEN).or(launcher.name) }))
}

fn torchrun(get: VariableReader) -> Option<LauncherVariables> {
    let (machine, port) = (get("MASTER_ADDR")?, get("MASTER_PORT")?);
    get("RANK")?;
    let is_one_machine = get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE");
    let run = get("TORCHELASTIC_RUN_ID").map(|id| format!("torchrun {id} {port}"));
    // torchrun's store already listens on MASTER_PORT, so the coordinator takes the next port.
    let next_port = port.parse::<u16>().ok().and_then(|port| port.checked_add(1));
    let coordinator = next_port.map(|port| address(if is_one_machine { LOOPBACK } else { &machine }, port));
    Some(LauncherVariables { rank_and_count: ["RANK", "WORLD_SIZE"], coordinator, name: run })
}

fn open_mpi(get: VariableReader) -> Option<LauncherVariables> {
    get("OMPI_COMM_WORLD_RANK")?;
    let job = get("PMIX_NAMESPACE").or_else(|| get("OMPI_MCA_ess_base_jobid"));
    // Up to Open MPI 4, this variable has the address of `mpirun`, as in `1531576320.0;tcp://10.0.0.1,10.1.0.1:34911`.
    let mpirun_machine = || {
        let uri = get("OMPI_MCA_orte_hnp_uri")?;
        let addresses = uri.split_once("://")?.1;
        let (addresses, delimiters) = match addresses.strip_prefix('[') {
            Some(ipv6_addresses) => (ipv6_addresses, [',', ']']),
            None => (addresses, [',', ':']),
        };
        addresses.split(delimiters).next().map(String::from)
    };
    let is_one_machine = get("OMPI_COMM_WORLD_LOCAL_SIZE") == get("OMPI_COMM_WORLD_SIZE");
    let machine = if is_one_machine { Some(LOOPBACK.into()) } else { mpirun_machine() };
    let coordinator = machine.zip(job.as_deref()).map(|(machine, job)| address(&machine, port_for(job)));
    // `mpirun` draws this key at random for each job.
    let name = get("OMPI_MCA_orte_precondition_transports").or(job);
    Some(LauncherVariables { rank_and_count: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], coordinator, name })
}

fn slurm(get: VariableReader) -> Option<LauncherVariables> {
    // A batch script also has a rank and a task count, but only a process that `srun` started has a step.
    let nodes = get("SLURM_STEP_NODELIST")?;
    let step = format!("slurm {}.{}", get("SLURM_JOB_ID")?, get("SLURM_STEP_ID").unwrap_or_default());
    let is_one_machine = get("SLURM_STEP_NUM_NODES").is_some_and(|count| count == "1");
    let machine = if is_one_machine { LOOPBACK.into() } else { first_node(&nodes) };
    let hosts = if get("SLURM_STEP_NUM_TASKS").is_some() { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    Some(LauncherVariables {
        rank_and_count: ["SLURM_PROCID", hosts],
        coordinator: Some(address(&machine, port_for(&step))),
        name: Some(step),
    })
}

/// The first name in a list such as `rack[2-3]-node[007,010-015],login1`.
fn first_node(mut nodes: &str) -> String {
    let mut name = String::new();
    while let Some((before, rest)) = nodes.split_once('[').filter(|(before, _)| !before.contains(',')) {
        let (ranges, after) = rest.split_once(']').unwrap_or((rest, ""));
        name.extend([before, ranges.split([',', '-']).next().unwrap_or_default()]);
        nodes = after;
    }
    name + nodes.split(',').next().unwrap_or_default()
}

/// A port derived from the job's name. It is one of the last 4096, which Linux by default does not use for outgoing
/// connections.
fn port_for(job: &str) -> u16 {
    let digest = Sha256::digest(job);
    0xf000 | u16::from_le_bytes([digest[0], digest[1]])
}

/// Joins a machine and a port, with brackets around an IPv6 address.
fn address(machine: &str, port: u16) -> String {
    if machine.contains(':') { format!("[{machine}]:{port}") } else { format!("{machine}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str) -> Result<Option<DetectedJob>> {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        detect(&|name| pairs.clone().rfind(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    /// The rank, the host count, and the machine of host 0.
    fn detected(variables: &str) -> (usize, usize, String) {
        let DetectedJob { rank, hosts, coordinator, token } = launch(variables).unwrap().unwrap();
        assert!(token.is_some());
        (rank, hosts, coordinator.rsplit_once(':').unwrap().0.into())
    }

    const BATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=3 SLURM_NTASKS=8";
    const MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=9";

    #[test]
    fn slurm_names_the_first_node_of_the_step() {
        let lists =
            [("a1", "a1"), ("a1,b[2-3]", "a1"), ("n[007,010-015],b", "n007"), ("r[2-3]-n[04-09]x,b", "r2-n04x")];
        for (nodes, first) in lists {
            assert_eq!(detected(&format!("{BATCH} SLURM_STEP_NODELIST={nodes}")), (3, 8, first.into()));
        }
        assert_eq!(detected(&format!("{BATCH} SLURM_STEP_NODELIST=a SLURM_STEP_NUM_NODES=1")).2, LOOPBACK);
        let step = |id| launch(&format!("{BATCH} SLURM_STEP_NODELIST=a SLURM_STEP_ID={id}")).unwrap().unwrap();
        assert!(step(0).token != step(1).token && step(0).coordinator != step(1).coordinator);
    }

    #[test]
    fn a_batch_script_or_a_plain_shell_is_no_job() {
        assert_eq!([BATCH, "RANK=1", ""].map(|variables| launch(variables).unwrap()), [None, None, None]);
    }

    #[test]
    fn open_mpi_names_the_machine_of_mpirun() {
        let with_uri = |uri| detected(&format!("{MPI} OMPI_MCA_orte_hnp_uri={uri}"));
        assert_eq!(with_uri("5.0;tcp://10.0.0.1,10.1.0.1:34911"), (1, 4, "10.0.0.1".into()));
        assert_eq!(with_uri("5.0;tcp6://[fd00::2,fd01::2]:34911").2, "[fd00::2]");
        assert_eq!(detected(&format!("{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4")).2, LOOPBACK);
        assert!(launch(MPI).unwrap_err().to_string().contains("set AXTREE_COORDINATOR"));
        assert_eq!(detected(&format!("{MPI} AXTREE_COORDINATOR=first:1")).2, "first");
    }

    #[test]
    fn torchrun_inside_slurm_wins_and_keeps_its_own_port() {
        let torchrun = "RANK=5 WORLD_SIZE=16 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500";
        let job = launch(&format!("{BATCH} SLURM_STEP_NODELIST=a {torchrun} AXTREE_JOB_TOKEN=secret")).unwrap();
        let expected =
            DetectedJob { rank: 5, hosts: 16, coordinator: "first:29501".into(), token: Some("secret".into()) };
        assert_eq!(job, Some(expected));
    }

    #[test]
    fn a_missing_or_malformed_variable_is_named() {
        for (variables, expected) in
            [("AXTREE_RANK=1", "AXTREE_HOSTS is not set"), ("AXTREE_RANK=-1 AXTREE_HOSTS=2", "AXTREE_RANK must be")]
        {
            assert!(launch(variables).unwrap_err().to_string().contains(expected));
        }
    }
}
