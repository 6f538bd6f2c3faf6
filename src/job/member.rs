//! A host's side of the job: the store, steps that all hosts take together, and the knowledge that all are alive.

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
use super::wire::{self, HEARTBEAT, Named, Request, ToCoordinator, ToHost};
use crate::error::{Error, Result, bail, ensure, err};

type HostPayloads = Vec<Vec<u8>>;

pub(crate) struct Member {
    settings: JobSettings,
    stream: Mutex<TcpStream>,
    last_id: AtomicU64,
    /// Where the answer to each open request goes. A failure empties it, which wakes all who wait.
    waiting: Mutex<HashMap<u64, Sender<HostPayloads>>>,
    failure: OnceLock<String>,
    /// Held through a step, since all hosts must take theirs in one order.
    turn: Mutex<()>,
    /// How many launches across hosts have begun, and how many of those are known to have ended with all hosts alive.
    launched: AtomicU64,
    confirmed: AtomicU64,
    /// What is left of those launches: one for each that is being made, and one for each device that runs one.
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

/// Tries until host 0 answers, since it may start later than this one.
fn connect(settings: &JobSettings) -> Result<TcpStream> {
    let JobSettings { rank, coordinator, join_timeout, heartbeat_timeout, .. } = settings;
    let attempt = |address| {
        let stream = TcpStream::connect_timeout(&address, *heartbeat_timeout)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(*heartbeat_timeout))?;
        stream.set_write_timeout(Some(*heartbeat_timeout))?;
        handshake::introduce(&stream, settings).map(|is_ours| is_ours.then_some(stream))
    };
    let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        let first_to_answer = |addresses: Vec<_>| {
            let untried = Err(io::ErrorKind::NotFound.into());
            addresses.into_iter().fold(untried, |so_far: io::Result<_>, address| so_far.or_else(|_| attempt(address)))
        };
        match wire::resolve(coordinator).and_then(first_to_answer) {
            Ok(Some(stream)) => return Ok(stream),
            Ok(None) => bail!(
                Job,
                "the job at {coordinator} has another token than host {rank}; give all hosts the same, or another \
                 address if that is someone else's job"
            ),
            Err(cause) if started.elapsed() > *join_timeout => bail!(
                Job,
                "host 0 did not answer host {rank} at {coordinator} within {join_timeout:?}: {cause}; check the \
                 address, or allow more with AXTREE_JOIN_TIMEOUT or `Job::join_timeout`"
            ),
            Err(_) => std::thread::sleep(pause),
        }
        pause = HEARTBEAT.min(pause * 2);
    }
}

impl Member {
    /// Waits until all hosts have joined.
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
            turn: Mutex::new(()),
            launched: AtomicU64::new(0),
            confirmed: AtomicU64::new(0),
            running: AtomicUsize::new(0),
        });
        let ((roll_calls, heard), listener, beater) = (channel(), member.clone(), member.clone());
        spawn(move || listener.listen(incoming, &roll_calls)).map_err(failed)?;
        spawn(move || beater.beat(&heard)).map_err(failed)?;
        member.exchange("the start", &[]).map(|_| member)
    }

    /// Makes this the membership of the whole process, for good.
    pub fn install(self: Arc<Self>) -> &'static Self {
        MEMBER.get_or_init(|| self)
    }

    pub fn rank(&self) -> usize {
        self.settings.rank
    }

    pub fn hosts(&self) -> usize {
        self.settings.hosts
    }

    /// It never writes, so the coordinator can always get its messages through.
    fn listen(&self, stream: TcpStream, roll_calls: &Sender<u64>) {
        let mut stream = BufReader::new(stream);
        let cause = loop {
            match wire::receive::<ToHost>(&mut stream, wire::MOST_MESSAGE_BYTES) {
                Err(cause) => break wire::lost(0, &cause, self.settings.heartbeat_timeout),
                Ok(ToHost { failure: Some(cause), .. }) => break cause,
                Ok(ToHost { roll_call: roll_call @ 1.., .. }) => _ = roll_calls.send(roll_call),
                Ok(ToHost { id, values, .. }) => _ = lock(&self.waiting).remove(&id).map(|asker| asker.send(values)),
            }
        };
        self.note_failure(&cause);
    }

    fn beat(&self, roll_calls: &Receiver<u64>) {
        let mut last_heard = 0;
        loop {
            match roll_calls.recv_timeout(HEARTBEAT) {
                Ok(roll_call) => last_heard = roll_call,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.send(0, Request::Heartbeat(last_heard));
        }
    }

    /// If it cannot be sent, the connection is closed. The listener then reports why, which it knows best.
    fn send(&self, id: u64, request: Request) {
        let stream = lock(&self.stream);
        if wire::send(&*stream, &ToCoordinator { id, request: Some(request) }).is_err() {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }

    /// The answer, or `None` if it does not come in time.
    fn ask_within(&self, request: Request, timeout: Duration) -> Result<Option<HostPayloads>> {
        let (id, (asker, answer)) = (self.last_id.fetch_add(1, SeqCst) + 1, channel());
        lock(&self.waiting).insert(id, asker);
        // Only after the insertion: a failure is either seen here, or drops the sender.
        self.check()?;
        self.send(id, request);
        let answer = answer.recv_timeout(timeout);
        lock(&self.waiting).remove(&id);
        answer.map(Some).or_else(|_| self.check().map(|()| None))
    }

    fn ask(&self, request: Request) -> Result<HostPayloads> {
        self.ask_within(request, Duration::MAX)?.ok_or_else(|| err!(Job, "host 0 did not answer"))
    }

    fn note_failure(&self, cause: &str) {
        self.failure.get_or_init(|| cause.into());
        lock(&self.waiting).clear();
    }

    /// Ends the job on all hosts. `what` follows this host's name in their error.
    pub fn fail(&self, what: impl std::fmt::Display) {
        let cause = format!("host {} {what}", self.rank());
        self.send(0, Request::Fail(wire::note(&cause).into()));
        self.note_failure(&cause);
    }

    /// Fails if the job is known to have.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |_| Err(self.wait_for_failure()))
    }

    pub fn wait_for_failure(&self) -> Error {
        err!(Job, "the job has failed: {}", self.failure.wait())
    }

    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let (len, most) = (value.len(), wire::MOST_VALUE_BYTES);
        ensure!(len <= most, Job, "a value of {len} bytes is too long for the job's store; the limit is {most}");
        self.ask(Request::Put(Named { name: checked(key)?, value: value.into() })).map(drop)
    }

    /// The value of `key`, if some host has put one before `timeout` is over.
    pub fn get(&self, key: &[u8], timeout: Duration) -> Result<Option<Vec<u8>>> {
        match self.ask_within(Request::Get(checked(key)?), timeout)? {
            Some(mut values) => Ok(values.pop()),
            // The time may have been too short even for an answer that was at hand.
            None => self.try_get(key),
        }
    }

    pub fn try_get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.ask(Request::TryGet(checked(key)?)).map(|mut values| values.pop())
    }

    /// Waits until all hosts have come to a step of this `name`, and gives the `value` of each, cut to 4000 bytes. If a
    /// host comes to another step, or ends, the job fails. The name completes the sentence "host 1 came to".
    pub fn exchange(&self, name: &str, value: &[u8]) -> Result<HostPayloads> {
        let _turn = lock(&self.turn);
        self.ask(Request::Step(step(name, value)))
    }

    /// As [`Self::exchange`], in a sequence of its own, for the one thread at a time that finishes a save. That may be
    /// in the background, where it is in no order with the launches.
    pub fn exchange_aside(&self, name: &str, value: &[u8]) -> Result<HostPayloads> {
        self.ask(Request::SideStep(step(name, value)))
    }

    /// Calls `start` once all hosts are about to launch the program with this `name`. Each device that it sets to work
    /// must be reported to [`Self::device_started`] and [`Self::device_finished`].
    pub fn launch<T>(&self, name: &str, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = lock(&self.turn);
        self.ask(Request::Step(step(name, &[])))?;
        self.device_started();
        self.launched.fetch_add(1, SeqCst);
        let started = start();
        self.device_finished(started.as_ref().err());
        started
    }

    pub fn device_started(&self) {
        self.running.fetch_add(1, SeqCst);
    }

    /// The other hosts' devices would wait for ever for one that has failed, so that ends the job.
    pub fn device_finished(&self, failure: Option<&Error>) {
        if let Some(error) = failure {
            self.fail(format_args!("could not run a program: {error}"));
        }
        self.running.fetch_sub(1, SeqCst);
    }

    /// Whether a launch across hosts has not finished here.
    pub fn is_running(&self) -> bool {
        self.running.load(SeqCst) > 0
    }

    /// Vouches for the results that are ready now, by hearing from every host.
    ///
    /// When a process dies, XLA's collectives on the others may end with a partial result and no error. A heartbeat
    /// would tell of that only later, so it is not enough that no failure is known.
    pub fn confirm(&self) -> Result<()> {
        let launched = self.launched.load(SeqCst);
        if self.confirmed.load(SeqCst) == launched {
            return self.check();
        }
        let all_have_finished = !self.is_running();
        self.ask(Request::RollCall(()))?;
        if all_have_finished {
            self.confirmed.fetch_max(launched, SeqCst);
        }
        Ok(())
    }

    /// Waits until all hosts are done, or the job fails. Until then the others may still need this one's devices, its
    /// answer to a roll call, or its coordinator.
    pub fn leave(&self) -> Result<()> {
        self.ask(Request::Leave(())).map(drop)
    }

    /// Cuts the connection, as the end of the process would.
    #[cfg(test)]
    pub(super) fn die(&self) {
        lock(&self.stream).shutdown(std::net::Shutdown::Both).unwrap();
    }
}

fn step(name: &str, value: &[u8]) -> Named {
    Named { name: name.into(), value: value[..value.len().min(wire::MOST_NOTE_BYTES)].into() }
}

fn checked(key: &[u8]) -> Result<Vec<u8>> {
    let (len, most) = (key.len(), wire::MOST_KEY_BYTES);
    ensure!(len <= most, Job, "a key of {len} bytes is too long for the job's store; the limit is {most}");
    Ok(key.into())
}
