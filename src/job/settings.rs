//! How a process is told which job to join.

use std::fmt;
use std::time::Duration;

use super::launcher::{self, variable};
use crate::error::{Result, bail, ensure, err};

/// The answer to a step holds a value of each host, and must fit in one message.
const MOST_HOSTS: usize = 8192;
/// Four heartbeats.
const LEAST_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// A process's place among those that run one program together. Each process is called a host, even if several share a
/// machine. Give it to [`Config::join`](crate::devices::Config::join).
///
/// ```
/// use axtree::devices::{Config, Job, host_count, host_rank};
///
/// // Under `srun`, `mpirun` or `torchrun` this waits for the other hosts. Alone, it is a job of one.
/// Config::new().join(Job::from_environment()?).apply()?;
/// assert_eq!((host_rank(), host_count()), (0, 1));
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a job is not joined until it is given to `Config::join`"]
pub struct Job {
    rank: usize,
    hosts: usize,
    coordinator: String,
    token: Option<String>,
    join_timeout: Option<Duration>,
    step_timeout: Option<Duration>,
    heartbeat_timeout: Option<Duration>,
}

/// A job of several hosts, with all its choices made and checked.
#[derive(Clone)]
pub(crate) struct JobSettings {
    pub rank: usize,
    pub hosts: usize,
    pub coordinator: String,
    pub token: String,
    pub join_timeout: Duration,
    pub step_timeout: Duration,
    pub heartbeat_timeout: Duration,
}

impl Job {
    /// This process is number `rank` of `hosts`. Host 0 listens at `coordinator`, such as `10.0.0.1:7000`, and nowhere
    /// else. A job of several hosts also needs a [`token`](Self::token).
    pub fn new(rank: usize, hosts: usize, coordinator: impl Into<String>) -> Self {
        let coordinator = coordinator.into();
        Self { rank, hosts, coordinator, token: None, join_timeout: None, step_timeout: None, heartbeat_timeout: None }
    }

    /// The job that `AXTREE_RANK`, `AXTREE_HOSTS` and `AXTREE_COORDINATOR` describe, or else the one that torchrun,
    /// Open MPI or Slurm started this process in. With none of them, it is a job of this host alone.
    pub fn from_environment() -> Result<Self> {
        let Some(launch) = launcher::detect(&variable)? else { return Ok(Self::new(0, 1, "")) };
        Ok(Self { token: launch.token, ..Self::new(launch.rank, launch.hosts, launch.coordinator) })
    }

    /// The secret that all hosts must know to join. It is never sent. The default is `AXTREE_JOB_TOKEN`, or else the
    /// launcher's name for the job.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// How long to wait for all hosts to join. The default is 5 minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = Some(timeout);
        self
    }

    /// How long hosts wait for one that is alive, but late for a launch, a save or a barrier. The default is 30
    /// minutes.
    pub fn step_timeout(mut self, timeout: Duration) -> Self {
        self.step_timeout = Some(timeout);
        self
    }

    /// How long a host may be silent before it is taken for dead. The default is 10 seconds, and the least is 2. A
    /// process that ends on a machine that still runs is noticed at once.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.heartbeat_timeout = Some(timeout);
        self
    }

    /// `None` if there is no other host.
    pub(crate) fn settings(&self) -> Result<Option<JobSettings>> {
        let Self { rank, hosts, .. } = *self;
        let fits = (1..=MOST_HOSTS).contains(&hosts);
        ensure!(fits, InvalidArgument, "a job must have from 1 to {MOST_HOSTS} hosts, not {hosts}");
        ensure!(rank < hosts, InvalidArgument, "the ranks of {hosts} hosts are 0 to {}, not {rank}", hosts - 1);
        if hosts == 1 {
            return Ok(None);
        }
        let port = self.coordinator.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        ensure!(
            port.is_some_and(|port| port > 0),
            InvalidArgument,
            "the address of host 0 must have a port, as in `10.0.0.1:7000`, but it is `{}`",
            self.coordinator
        );
        let Some(token) = self.token.clone().or_else(|| variable(launcher::TOKEN)).filter(|token| !token.is_empty())
        else {
            bail!(
                InvalidArgument,
                "a job needs a token; give all hosts one secret in AXTREE_JOB_TOKEN or `Job::token`"
            );
        };
        let heartbeat_timeout = timeout(self.heartbeat_timeout, "AXTREE_HEARTBEAT_TIMEOUT", 10)?;
        ensure!(
            heartbeat_timeout >= LEAST_HEARTBEAT_TIMEOUT,
            InvalidArgument,
            "the heartbeat timeout must be at least {LEAST_HEARTBEAT_TIMEOUT:?}, not {heartbeat_timeout:?}"
        );
        Ok(Some(JobSettings {
            rank,
            hosts,
            coordinator: self.coordinator.clone(),
            token,
            join_timeout: timeout(self.join_timeout, "AXTREE_JOIN_TIMEOUT", 300)?,
            step_timeout: timeout(self.step_timeout, "AXTREE_STEP_TIMEOUT", 1800)?,
            heartbeat_timeout,
        }))
    }
}

fn timeout(chosen: Option<Duration>, name: &str, default_seconds: u64) -> Result<Duration> {
    match (chosen, variable(name)) {
        (Some(chosen), _) => Ok(chosen),
        (None, None) => Ok(Duration::from_secs(default_seconds)),
        (None, Some(text)) => (text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
            .ok_or_else(|| err!(InvalidArgument, "{name} must be a number of seconds, not {text:?}")),
    }
}

/// Leaves out the token.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut job = f.debug_struct("Job");
        job.field("rank", &self.rank).field("hosts", &self.hosts).field("coordinator", &self.coordinator);
        job.finish_non_exhaustive()
    }
}
