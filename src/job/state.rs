//! The coordinator's state, and how it handles each request.

use std::collections::{BTreeMap, HashMap};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::wire::{self, MAX_NOTE_BYTES, NamedBytes, Request, ToHost};
use crate::error::list;

/// The limit on the total size of the store's keys and values.
const MAX_STORE_BYTES: usize = 1 << 30;
const MAIN_SEQUENCE: usize = 0;
/// The sequence of the steps that finish a save, which may run in the background.
const SIDE_SEQUENCE: usize = 1;

/// A request that has not been answered yet: the host that sent it, and the id that the reply must carry.
#[derive(Clone, Copy)]
pub(super) struct PendingRequest {
    pub rank: usize,
    pub id: u64,
}

/// The coordinator's record of one host.
#[derive(Default)]
struct HostState {
    /// `None` before the host joins, and after a write to it has failed.
    stream: Option<TcpStream>,
    has_joined: bool,
    /// The number of the last roll call that the host answered.
    roll_call: u64,
    /// Set once the host has finished its program.
    leave_request: Option<PendingRequest>,
}

/// A step that some hosts have reached, and others have not.
struct Rendezvous {
    name: Vec<u8>,
    first_arrival: Instant,
    /// The request and the value of each host that has arrived, by rank.
    arrivals: BTreeMap<usize, (PendingRequest, Vec<u8>)>,
}

impl Rendezvous {
    fn describe_arrived(&self) -> String {
        describe_hosts(&Vec::from_iter(self.arrivals.keys().copied()))
    }
}

/// Everything that the coordinator knows about the job.
#[derive(Default)]
pub(super) struct CoordinatorState {
    hosts: Vec<HostState>,
    store: HashMap<Vec<u8>, Vec<u8>>,
    store_bytes: usize,
    /// The requests that wait for each key that has no value yet.
    readers: HashMap<Vec<u8>, Vec<PendingRequest>>,
    /// The open step of [`MAIN_SEQUENCE`] and of [`SIDE_SEQUENCE`].
    steps: [Option<Rendezvous>; 2],
    /// The number of the latest roll call.
    roll_call: u64,
    /// The requests that wait for the current roll call.
    roll_call_waiters: Vec<PendingRequest>,
    /// The requests that arrived after the current roll call began, and so need the next one.
    next_roll_call_waiters: Vec<PendingRequest>,
    /// How many connections were rejected for a wrong token.
    pub wrong_token_count: usize,
    /// Whether host 0 has connected to its coordinator, even if the job had already failed by then.
    pub host_0_has_connected: bool,
    failure: Option<String>,
}

/// Formats ranks for a message: `host 2`, or `hosts 1, 3`.
fn describe_hosts(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    match ranks {
        [rank] => format!("host {rank}"),
        _ if ranks.len() <= SHOWN => format!("hosts {}", list(ranks)),
        _ => format!("hosts {} and {} more", list(&ranks[..SHOWN]), ranks.len() - SHOWN),
    }
}

/// A step's name, truncated so that two of them fit in one failure message.
fn shortened_step_name(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    name[..name.floor_char_boundary(MAX_NOTE_BYTES / 4)].into()
}

impl CoordinatorState {
    pub fn new(hosts: usize) -> Self {
        Self { hosts: (0..hosts).map(|_| HostState::default()).collect(), ..Self::default() }
    }

    fn ranks(&self, predicate: impl Fn(&HostState) -> bool) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&rank| predicate(&self.hosts[rank])).collect()
    }

    /// Names the hosts that have not joined, or returns `None` if all have.
    pub fn missing_hosts(&self) -> Option<String> {
        let ranks = self.ranks(|host| !host.has_joined);
        (!ranks.is_empty()).then(|| describe_hosts(&ranks))
    }

    /// Whether the job has failed, or all hosts have finished.
    pub fn is_over(&self) -> bool {
        self.failure.is_some() || self.hosts.iter().all(|host| host.leave_request.is_some())
    }

    /// Adds a host, and returns whether it joined. A `mismatch` or a duplicate rank fails the job. If the job has
    /// failed, the host is told why.
    pub fn join(&mut self, rank: usize, mismatch: Option<String>, stream: TcpStream) -> bool {
        self.host_0_has_connected |= rank == 0;
        let duplicate_rank = || {
            self.hosts[rank]
                .has_joined
                .then(|| format!("two processes were both given the rank {rank}; give each host a different rank"))
        };
        if let Some(cause) = mismatch.or_else(duplicate_rank) {
            self.fail(&cause);
        }
        match &self.failure {
            Some(cause) => _ = wire::send(stream, &ToHost { failure: Some(cause.clone()), ..Default::default() }),
            None => self.hosts[rank] = HostState { stream: Some(stream), has_joined: true, ..HostState::default() },
        }
        self.failure.is_none()
    }

    /// Sends a message. If that fails, it closes the connection, so that the thread that reads it reports the loss.
    fn send(&mut self, rank: usize, message: &ToHost) {
        if let Some(stream) = self.hosts[rank].stream.take_if(|stream| wire::send(stream, message).is_err()) {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Sends a message to all hosts. Host 0 gets it last, since host 0 may exit as soon as it does, which ends the
    /// coordinator.
    pub fn broadcast(&mut self, message: &ToHost) {
        (0..self.hosts.len()).rev().for_each(|rank| self.send(rank, message));
    }

    /// Sends the same values in reply to several requests. As in [`Self::broadcast`], host 0 comes last.
    fn reply(&mut self, requests: impl IntoIterator<Item = PendingRequest>, values: Vec<Vec<u8>>) {
        let (mut requests, mut message) = (Vec::from_iter(requests), ToHost { values, ..Default::default() });
        requests.sort_by_key(|request| request.rank == 0);
        for request in requests {
            message.id = request.id;
            self.send(request.rank, &message);
        }
    }

    /// Fails the job on all hosts. Only the first cause is reported, since later ones are its consequences.
    pub fn fail(&mut self, cause: &str) {
        if !self.is_over() {
            self.failure = Some(wire::truncate_note(cause).into());
            self.broadcast(&ToHost { failure: self.failure.clone(), ..Default::default() });
        }
    }

    pub fn handle(&mut self, request: PendingRequest, body: Request) {
        match body {
            _ if self.failure.is_some() => {}
            Request::Heartbeat(roll_call) => {
                self.hosts[request.rank].roll_call = roll_call;
                self.advance_roll_call();
            }
            Request::Put(entry) => self.put(request, entry),
            Request::Get(key) if !self.store.contains_key(&key) => self.readers.entry(key).or_default().push(request),
            Request::Get(key) | Request::TryGet(key) => {
                self.reply([request], Vec::from_iter(self.store.get(&key).cloned()))
            }
            Request::Step(step) => self.arrive(MAIN_SEQUENCE, request, step),
            Request::SideStep(step) => self.arrive(SIDE_SEQUENCE, request, step),
            Request::RollCall(()) => {
                self.next_roll_call_waiters.push(request);
                self.advance_roll_call();
            }
            Request::Leave(()) => self.leave(request),
            Request::Fail(cause) => self.fail(&cause),
        }
    }

    fn put(&mut self, request: PendingRequest, NamedBytes { name: key, value }: NamedBytes) {
        self.store_bytes += key.len() + value.len();
        self.store_bytes -= self.store.get(&key).map_or(0, |old| key.len() + old.len());
        if self.store_bytes > MAX_STORE_BYTES {
            let rank = request.rank;
            return self.fail(&format!("host {rank} overfilled the job's store; the limit is {MAX_STORE_BYTES} bytes"));
        }
        if let Some(readers) = self.readers.remove(&key) {
            self.reply(readers, vec![value.clone()]);
        }
        self.store.insert(key, value);
        self.reply([request], Vec::new());
    }

    /// Ends the current roll call if all hosts have answered it, and starts the next if any request waits for one.
    ///
    /// One roll call serves all requests that arrived before it began, so hosts that read a result at the same moment
    /// need at most two.
    fn advance_roll_call(&mut self) {
        if !self.roll_call_waiters.is_empty() && self.hosts.iter().all(|host| host.roll_call == self.roll_call) {
            let roll_call_waiters = std::mem::take(&mut self.roll_call_waiters);
            self.reply(roll_call_waiters, Vec::new());
        }
        if self.roll_call_waiters.is_empty() && !self.next_roll_call_waiters.is_empty() {
            self.roll_call_waiters = std::mem::take(&mut self.next_roll_call_waiters);
            self.roll_call += 1;
            self.broadcast(&ToHost { roll_call: self.roll_call, ..Default::default() });
        }
    }

    /// Records that a host has reached a step, and releases all hosts once the last one has.
    fn arrive(&mut self, sequence: usize, request: PendingRequest, NamedBytes { name, value }: NamedBytes) {
        let open = || Rendezvous { name: name.clone(), first_arrival: Instant::now(), arrivals: BTreeMap::new() };
        let mut step = self.steps[sequence].take().unwrap_or_else(open);
        if step.name != name {
            return self.fail(&format!(
                "the hosts are running different programs:\n  {} reached {}\n  host {} reached {}\nAll hosts must make \
                 the same calls on multi-host arrays, in the same order, and with the same shapes and scalars",
                step.describe_arrived(),
                shortened_step_name(&step.name),
                request.rank,
                shortened_step_name(&name)
            ));
        }
        step.arrivals.insert(request.rank, (request, value));
        if step.arrivals.len() == self.hosts.len() {
            let (requests, values): (Vec<_>, _) = step.arrivals.into_values().unzip();
            return self.reply(requests, values);
        }
        self.steps[sequence] = Some(step);
        self.fail_if_host_has_left();
    }

    /// Fails the job if some hosts wait at a step that a host that has finished will never reach.
    fn fail_if_host_has_left(&mut self) {
        let departed = self.ranks(|host| host.leave_request.is_some());
        if let Some(step) = self.steps.iter().flatten().next().filter(|_| !departed.is_empty()) {
            let (departed, arrived, name) =
                (describe_hosts(&departed), step.describe_arrived(), shortened_step_name(&step.name));
            let advice = "all hosts must make the same calls on multi-host arrays";
            self.fail(&format!("the program has ended on {departed}, but {arrived} went on to {name}; {advice}"));
        }
    }

    fn leave(&mut self, request: PendingRequest) {
        self.hosts[request.rank].leave_request = Some(request);
        self.fail_if_host_has_left();
        if let Some(requests) = self.hosts.iter().map(|host| host.leave_request).collect::<Option<Vec<_>>>() {
            self.reply(requests, Vec::new());
        }
    }

    /// Fails the job if some hosts have waited at a step for longer than `timeout`.
    pub fn fail_if_host_is_late(&mut self, timeout: Duration) {
        if let Some(step) = self.steps.iter().flatten().find(|step| step.first_arrival.elapsed() > timeout) {
            let late: Vec<usize> = (0..self.hosts.len()).filter(|rank| !step.arrivals.contains_key(rank)).collect();
            self.fail(&format!(
                "{} did not reach {} within {timeout:?} of the first host that did; to wait longer, raise \
                 AXTREE_STEP_TIMEOUT or `Job::step_timeout`",
                describe_hosts(&late),
                shortened_step_name(&step.name)
            ));
        }
    }
}
