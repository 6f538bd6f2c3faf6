//! The settings with which a process joins a job.

use std::fmt;
use std::time::Duration;

use super::launcher::{self, variable};
use crate::error::{Result, bail, ensure, err};

/// The reply to a step holds one value from each host, and must fit in one message.
const MAX_HOSTS: usize = 8192;
/// Four heartbeat intervals.
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// The settings with which this process joins a multi-process job: its rank, the number of processes, and the
/// coordinator's address. Each process is called a host, even if several share a machine.
///
/// Pass it to [`Config::join`](crate::devices::Config::join), the counterpart of `jax.distributed.initialize`.
///
/// ```
/// use axtree::devices::{Config, Job, host_count, host_rank};
///
/// // Under `srun`, `mpirun` or `torchrun` this waits for the other hosts. Otherwise the job has one host.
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

/// The settings of a job of several hosts, validated and with the defaults filled in.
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
    /// A job in which this process is host `rank` of `hosts`. Host 0 listens only at the address `coordinator`, such as
    /// `10.0.0.1:7000`. A job of several hosts also needs a [`token`](Self::token).
    ///
    /// The settings are validated by [`Config::apply`](crate::devices::Config::apply).
    ///
    /// ```no_run
    /// use std::time::Duration;
    /// use axtree::devices::{Config, Job, host_count, host_rank};
    ///
    /// let job = Job::new(1, 4, "10.0.0.1:7000").token("secret").join_timeout(Duration::from_secs(60));
    /// Config::new().join(job).apply()?;
    /// assert_eq!((host_rank(), host_count()), (1, 4));
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn new(rank: usize, hosts: usize, coordinator: impl Into<String>) -> Self {
        let coordinator = coordinator.into();
        Self { rank, hosts, coordinator, token: None, join_timeout: None, step_timeout: None, heartbeat_timeout: None }
    }

    /// The job that `AXTREE_RANK`, `AXTREE_HOSTS` and `AXTREE_COORDINATOR` describe, or else the job in which torchrun,
    /// Open MPI or Slurm started this process. Without any of these, the job has one host. See the example of [`Job`].
    ///
    /// # Errors
    /// - Only one of the rank and the host count is set, or either is not a whole number.
    /// - There are several hosts, and neither the launcher nor `AXTREE_COORDINATOR` gives the address of host 0.
    pub fn from_environment() -> Result<Self> {
        let Some(detected) = launcher::detect(&variable)? else { return Ok(Self::new(0, 1, "")) };
        Ok(Self { token: detected.token, ..Self::new(detected.rank, detected.hosts, detected.coordinator) })
    }

    /// Sets the secret that every host must know to join. It is never sent over the network. The default is
    /// `AXTREE_JOB_TOKEN`, or else the launcher's name for the job. See the example of [`new`](Self::new).
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Sets how long to wait for all hosts to join. The default is `AXTREE_JOIN_TIMEOUT`, or else 5 minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = Some(timeout);
        self
    }

    /// Sets how long to wait for a host that is alive but has not reached a launch, a save or a barrier. The default is
    /// `AXTREE_STEP_TIMEOUT`, or else 30 minutes.
    pub fn step_timeout(mut self, timeout: Duration) -> Self {
        self.step_timeout = Some(timeout);
        self
    }

    /// Sets how long a host may be silent before it is considered dead, which must be at least 2 seconds. The default
    /// is `AXTREE_HEARTBEAT_TIMEOUT`, or else 10 seconds. If only the process dies and its machine keeps running, that
    /// is noticed immediately.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.heartbeat_timeout = Some(timeout);
        self
    }

    /// Validates the settings and fills in the defaults. Returns `None` for a job of one host.
    pub(crate) fn settings(&self) -> Result<Option<JobSettings>> {
        let Self { rank, hosts, .. } = *self;
        let is_in_range = (1..=MAX_HOSTS).contains(&hosts);
        ensure!(is_in_range, InvalidArgument, "a job must have from 1 to {MAX_HOSTS} hosts, not {hosts}");
        ensure!(
            rank < hosts,
            InvalidArgument,
            "with {hosts} hosts, the rank must be from 0 to {}, not {rank}",
            hosts - 1
        );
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
                "a job of several hosts needs a token; give all hosts the same secret in AXTREE_JOB_TOKEN or \
                 `Job::token`"
            );
        };
        let heartbeat_timeout = timeout(self.heartbeat_timeout, "AXTREE_HEARTBEAT_TIMEOUT", 10)?;
        ensure!(
            heartbeat_timeout >= MIN_HEARTBEAT_TIMEOUT,
            InvalidArgument,
            "the heartbeat timeout must be at least {MIN_HEARTBEAT_TIMEOUT:?}, not {heartbeat_timeout:?}"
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

/// The timeout that was chosen in code, or else the one in the environment variable `name`, or else the default.
fn timeout(chosen: Option<Duration>, name: &str, default_seconds: u64) -> Result<Duration> {
    match (chosen, variable(name)) {
        (Some(chosen), _) => Ok(chosen),
        (None, None) => Ok(Duration::from_secs(default_seconds)),
        (None, Some(text)) => {
            let timeout = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            timeout.ok_or_else(|| err!(InvalidArgument, "{name} must be a number of seconds, not {text:?}"))
        }
    }
}

/// Omits the token, which is a secret.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut job = f.debug_struct("Job");
        job.field("rank", &self.rank).field("hosts", &self.hosts).field("coordinator", &self.coordinator);
        job.finish_non_exhaustive()
    }
}
