//! A host's side of the job: the key-value store, steps that all hosts take together, and checks that all hosts are
//! alive.
//!
//! A step is a named rendezvous, like a barrier that also exchanges a small value. A roll call is a round in which the
//! coordinator asks every host to prove that it is still alive.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::coordinator::{self, spawn};
use super::handshake;
use super::settings::JobSettings;
use super::wire::{self, HEARTBEAT_INTERVAL, NamedBytes, Request, ToCoordinator, ToHost};
use crate::error::{Error, Result, bail, ensure, err};

/// The values in a reply: one for each host after a step, and at most one after a read from the store.
type HostPayloads = Vec<Vec<u8>>;

/// One host's connection to the coordinator.
pub(crate) struct Member {
    settings: JobSettings,
    stream: Mutex<TcpStream>,
    last_id: AtomicU64,
    /// The channel for the reply to each pending request, by request id. A failure clears the map, which wakes every
    /// waiting thread.
    waiting: Mutex<HashMap<u64, Sender<HostPayloads>>>,
    /// The first cause of the job's failure.
    failure: OnceLock<String>,
    /// Held during a step, since all hosts must take their steps in the same order.
    step_lock: Mutex<()>,
    /// How many multi-host launches have started.
    launched: AtomicU64,
    /// How many of those launches are known to have finished with all hosts alive.
    confirmed: AtomicU64,
    /// The unfinished work of those launches: one for each launch being submitted, and one for each device that is
    /// running one.
    running: AtomicUsize,
}

static MEMBER: OnceLock<Arc<Member>> = OnceLock::new();

/// This process's membership, if it has joined a job of several hosts.
#[inline]
pub(crate) fn member() -> Option<&'static Member> {
    MEMBER.get().map(|member| &**member)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Connects to the coordinator. It retries until the join timeout, since host 0 may start later than this host.
fn connect(settings: &JobSettings) -> Result<TcpStream> {
    let JobSettings { rank, coordinator, join_timeout, heartbeat_timeout, .. } = settings;
    let attempt = |address| {
        let stream = TcpStream::connect_timeout(&address, *heartbeat_timeout)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(*heartbeat_timeout))?;
        stream.set_write_timeout(Some(*heartbeat_timeout))?;
        handshake::authenticate_as_host(&stream, settings).map(|has_same_token| has_same_token.then_some(stream))
    };
    let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        let first_to_answer = |addresses: Vec<_>| {
            let mut outcome: io::Result<_> = Err(io::ErrorKind::NotFound.into());
            for address in addresses {
                outcome = outcome.or_else(|_| attempt(address));
            }
            outcome
        };
        match wire::resolve(coordinator).and_then(first_to_answer) {
            Ok(Some(stream)) => return Ok(stream),
            Ok(None) => bail!(
                Job,
                "the job at {coordinator} has a different token from host {rank}; give all hosts the same token, or \
                 choose another address if that job is someone else's"
            ),
            Err(cause) if started.elapsed() > *join_timeout => bail!(
                Job,
                "host 0 did not answer host {rank} at {coordinator} within {join_timeout:?}: {cause}; check the \
                 address, or raise AXTREE_JOIN_TIMEOUT or `Job::join_timeout`"
            ),
            Err(_) => std::thread::sleep(pause),
        }
        pause = HEARTBEAT_INTERVAL.min(pause * 2);
    }
}

impl Member {
    /// Joins the job, and waits until all hosts have joined. Host 0 starts the coordinator first.
    pub fn join(settings: JobSettings) -> Result<Arc<Self>> {
        if settings.rank == 0 {
            coordinator::start(&settings)?;
        }
        let failed = |cause: io::Error| err!(Job, "cannot join the job: {cause}");
        let incoming = connect(&settings)?;
        let member = Arc::new(Self {
            settings,
            stream: Mutex::new(incoming.try_clone().map_err(failed)?),
            last_id: AtomicU64::new(0),
            waiting: Mutex::default(),
            failure: OnceLock::new(),
            step_lock: Mutex::new(()),
            launched: AtomicU64::new(0),
            confirmed: AtomicU64::new(0),
            running: AtomicUsize::new(0),
        });
        let (roll_call_sender, roll_call_receiver) = channel();
        let (for_listener, for_heartbeats) = (member.clone(), member.clone());
        spawn(move || for_listener.listen(incoming, &roll_call_sender)).map_err(failed)?;
        spawn(move || for_heartbeats.send_heartbeats(&roll_call_receiver)).map_err(failed)?;
        member.exchange("the start", &[]).map(|_| member)
    }

    /// Makes this the membership that [`member`] returns, for the rest of the process.
    pub fn install(self: Arc<Self>) -> &'static Self {
        MEMBER.get_or_init(|| self)
    }

    pub fn rank(&self) -> usize {
        self.settings.rank
    }

    pub fn hosts(&self) -> usize {
        self.settings.hosts
    }

    /// Reads the coordinator's messages until the job fails. This thread never writes, so it cannot block, and the
    /// coordinator can always deliver a message.
    fn listen(&self, stream: TcpStream, roll_calls: &Sender<u64>) {
        let mut stream = BufReader::new(stream);
        let cause = loop {
            match wire::receive::<ToHost>(&mut stream, wire::MAX_MESSAGE_BYTES) {
                Err(cause) => break wire::describe_lost_host(0, &cause, self.settings.heartbeat_timeout),
                Ok(ToHost { failure: Some(cause), .. }) => break cause,
                Ok(ToHost { roll_call: roll_call @ 1.., .. }) => _ = roll_calls.send(roll_call),
                Ok(ToHost { id, values, .. }) => _ = lock(&self.waiting).remove(&id).map(|reply| reply.send(values)),
            }
        };
        self.record_failure(&cause);
    }

    /// Sends a heartbeat at each interval, and immediately after each roll call.
    fn send_heartbeats(&self, roll_calls: &Receiver<u64>) {
        let mut last_roll_call = 0;
        loop {
            match roll_calls.recv_timeout(HEARTBEAT_INTERVAL) {
                Ok(roll_call) => last_roll_call = roll_call,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.send(0, Request::Heartbeat(last_roll_call));
        }
    }

    /// Sends a request. If that fails, it closes the connection, so that the listening thread reports the cause.
    fn send(&self, id: u64, request: Request) {
        let stream = lock(&self.stream);
        if wire::send(&*stream, &ToCoordinator { id, request: Some(request) }).is_err() {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Sends a request and returns the reply, or `None` if no reply arrives within `timeout`.
    fn request_within(&self, request: Request, timeout: Duration) -> Result<Option<HostPayloads>> {
        let id = self.last_id.fetch_add(1, SeqCst) + 1;
        let (reply_sender, reply_receiver) = channel();
        lock(&self.waiting).insert(id, reply_sender);
        // The check must follow the insertion: an earlier failure is seen here, and a later one drops the sender.
        self.check()?;
        self.send(id, request);
        let reply = reply_receiver.recv_timeout(timeout);
        lock(&self.waiting).remove(&id);
        reply.map(Some).or_else(|_| self.check().map(|()| None))
    }

    fn request(&self, request: Request) -> Result<HostPayloads> {
        self.request_within(request, Duration::MAX)?.ok_or_else(|| err!(Job, "host 0 did not answer"))
    }

    fn record_failure(&self, cause: &str) {
        self.failure.get_or_init(|| cause.into());
        lock(&self.waiting).clear();
    }

    /// Fails the job on all hosts. Their error reads "host N", followed by `predicate`.
    pub fn fail(&self, predicate: impl std::fmt::Display) {
        let cause = format!("host {} {predicate}", self.rank());
        self.send(0, Request::Fail(wire::truncate_note(&cause).into()));
        self.record_failure(&cause);
    }

    /// Returns an error if the job is known to have failed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |_| Err(self.wait_for_failure()))
    }

    /// Blocks until the job fails, and returns the error.
    pub fn wait_for_failure(&self) -> Error {
        err!(Job, "the job has failed: {}", self.failure.wait())
    }

    /// Writes a value to the job's key-value store.
    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let (len, limit) = (value.len(), wire::MAX_VALUE_BYTES);
        ensure!(len <= limit, Job, "a value of {len} bytes is too long for the job's store; the limit is {limit}");
        self.request(Request::Put(NamedBytes { name: checked_key(key)?, value: value.into() })).map(drop)
    }

    /// Waits for some host to put a value for `key`, and returns it, or `None` after `timeout`.
    pub fn get(&self, key: &[u8], timeout: Duration) -> Result<Option<Vec<u8>>> {
        match self.request_within(Request::Get(checked_key(key)?), timeout)? {
            Some(mut values) => Ok(values.pop()),
            // The timeout may have been shorter than one round trip, even though the value was there.
            None => self.try_get(key),
        }
    }

    /// The current value of `key`, without waiting for one.
    pub fn try_get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.request(Request::TryGet(checked_key(key)?)).map(|mut values| values.pop())
    }

    /// Waits until all hosts have reached a step with this `name`, and returns each host's `value` by rank, truncated
    /// to 4000 bytes.
    ///
    /// The job fails if a host reaches a different step, or exits. In messages, `name` completes the sentence "host 1
    /// reached ...".
    pub fn exchange(&self, name: &str, value: &[u8]) -> Result<HostPayloads> {
        let _in_order = lock(&self.step_lock);
        self.request(Request::Step(step(name, value)))
    }

    /// Like [`Self::exchange`], but in a second, independent sequence of steps. It is for the thread that finishes a
    /// save, of which there is one at a time. A background save has no fixed order relative to the launches.
    pub fn exchange_in_side_sequence(&self, name: &str, value: &[u8]) -> Result<HostPayloads> {
        self.request(Request::SideStep(step(name, value)))
    }

    /// Calls `start` once all hosts are about to launch the program with this `name`. Each device that `start` puts to
    /// work must be reported to [`Self::device_started`] and [`Self::device_finished`].
    pub fn launch<T>(&self, name: &str, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let _in_order = lock(&self.step_lock);
        self.request(Request::Step(step(name, &[])))?;
        self.device_started();
        self.launched.fetch_add(1, SeqCst);
        let started = start();
        self.device_finished(started.as_ref().err());
        started
    }

    pub fn device_started(&self) {
        self.running.fetch_add(1, SeqCst);
    }

    /// Records that a device has finished. A failure fails the job, since the other hosts' devices would wait for this
    /// one forever.
    pub fn device_finished(&self, failure: Option<&Error>) {
        if let Some(error) = failure {
            self.fail(format_args!("could not run a program: {error}"));
        }
        self.running.fetch_sub(1, SeqCst);
    }

    /// Whether a multi-host launch is still running on this host.
    pub fn is_running(&self) -> bool {
        self.running.load(SeqCst) > 0
    }

    /// Confirms that the results that are ready now are valid, by a roll call of all hosts.
    ///
    /// When a process dies, XLA's collectives on the other hosts may return a partial result and no error. The
    /// heartbeats would reveal the death only later, so the absence of a known failure is not enough.
    pub fn confirm(&self) -> Result<()> {
        let launched = self.launched.load(SeqCst);
        if self.confirmed.load(SeqCst) == launched {
            return self.check();
        }
        let all_have_finished = !self.is_running();
        self.request(Request::RollCall(()))?;
        if all_have_finished {
            self.confirmed.fetch_max(launched, SeqCst);
        }
        Ok(())
    }

    /// Waits until all hosts have finished, or the job fails. Until then the other hosts may still need this host's
    /// devices, its reply to a roll call, or its coordinator.
    pub fn leave(&self) -> Result<()> {
        self.request(Request::Leave(())).map(drop)
    }

    /// Closes the connection, as the death of the process would.
    #[cfg(test)]
    pub(super) fn die(&self) {
        lock(&self.stream).shutdown(std::net::Shutdown::Both).unwrap();
    }
}

fn step(name: &str, value: &[u8]) -> NamedBytes {
    NamedBytes { name: name.into(), value: value[..value.len().min(wire::MAX_NOTE_BYTES)].into() }
}

fn checked_key(key: &[u8]) -> Result<Vec<u8>> {
    let (len, limit) = (key.len(), wire::MAX_KEY_BYTES);
    ensure!(len <= limit, Job, "a key of {len} bytes is too long for the job's store; the limit is {limit}");
    Ok(key.into())
}
