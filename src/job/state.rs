//! What the coordinator knows of the job, and how it answers each request.

use std::collections::{BTreeMap, HashMap};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::wire::{self, MOST_NOTE_BYTES, Named, Request, ToHost};
use crate::error::list;

/// The most that the keys and values of the store may take together.
const MOST_STORE_BYTES: usize = 1 << 30;

/// A request that awaits its answer.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    pub rank: usize,
    pub id: u64,
}

#[derive(Default)]
struct Host {
    /// `None` until it has joined, and once it cannot be written to.
    stream: Option<TcpStream>,
    has_joined: bool,
    /// The last roll call that it has answered.
    roll_call: u64,
    /// Its request to leave.
    leaving: Option<Asker>,
}

struct Rendezvous {
    name: Vec<u8>,
    opened: Instant,
    /// The request and the value of each host that has come, by rank.
    arrivals: BTreeMap<usize, (Asker, Vec<u8>)>,
}

impl Rendezvous {
    fn waiting(&self) -> String {
        named(&Vec::from_iter(self.arrivals.keys().copied()))
    }
}

#[derive(Default)]
pub(super) struct State {
    hosts: Vec<Host>,
    store: HashMap<Vec<u8>, Vec<u8>>,
    store_bytes: usize,
    /// Those who wait for each key that has no value yet.
    readers: HashMap<Vec<u8>, Vec<Asker>>,
    /// The step that some hosts wait at, in the main sequence and in the one beside it.
    steps: [Option<Rendezvous>; 2],
    roll_call: u64,
    /// Those who wait for the roll call that is under way, and those who asked too late for it.
    callers: Vec<Asker>,
    next_callers: Vec<Asker>,
    /// Connections that did not know the token.
    pub strangers: usize,
    /// Whether host 0 has connected to its own coordinator, even if too late to join.
    pub has_met_host_0: bool,
    failure: Option<String>,
}

/// `host 2`, or `hosts 1, 3`.
fn named(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    match ranks {
        [rank] => format!("host {rank}"),
        _ if ranks.len() <= SHOWN => format!("hosts {}", list(ranks)),
        _ => format!("hosts {} and {} more", list(&ranks[..SHOWN]), ranks.len() - SHOWN),
    }
}

/// Short enough for two to fit in the cause of a failure.
fn shown(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    name[..name.floor_char_boundary(MOST_NOTE_BYTES / 4)].into()
}

impl State {
    pub fn new(hosts: usize) -> Self {
        Self { hosts: (0..hosts).map(|_| Host::default()).collect(), ..Self::default() }
    }

    fn ranks(&self, chosen: impl Fn(&Host) -> bool) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&rank| chosen(&self.hosts[rank])).collect()
    }

    /// The hosts that have not joined, if there are any.
    pub fn absent(&self) -> Option<String> {
        Some(self.ranks(|host| !host.has_joined)).filter(|ranks| !ranks.is_empty()).map(|ranks| named(&ranks))
    }

    pub fn is_over(&self) -> bool {
        self.failure.is_some() || self.hosts.iter().all(|host| host.leaving.is_some())
    }

    /// Takes in a host, or else fails the job and tells that host why.
    pub fn join(&mut self, rank: usize, misfit: Option<String>, stream: TcpStream) -> bool {
        self.has_met_host_0 |= rank == 0;
        let twice = || self.hosts[rank].has_joined.then(|| format!("two processes were both given the rank {rank}"));
        misfit.or_else(twice).into_iter().for_each(|cause| self.fail(&cause));
        match &self.failure {
            Some(cause) => _ = wire::send(stream, &ToHost { failure: Some(cause.clone()), ..Default::default() }),
            None => self.hosts[rank] = Host { stream: Some(stream), has_joined: true, ..Host::default() },
        }
        self.failure.is_none()
    }

    /// A connection that fails is closed, so that the thread which reads it reports the loss.
    fn send(&mut self, rank: usize, message: &ToHost) {
        if let Some(stream) = self.hosts[rank].stream.take_if(|stream| wire::send(stream, message).is_err()) {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Host 0 is always told last: it may exit as soon as it knows, and the coordinator with it.
    pub fn broadcast(&mut self, message: &ToHost) {
        (0..self.hosts.len()).rev().for_each(|rank| self.send(rank, message));
    }

    fn answer(&mut self, askers: impl IntoIterator<Item = Asker>, values: Vec<Vec<u8>>) {
        let (mut askers, mut message) = (Vec::from_iter(askers), ToHost { values, ..Default::default() });
        askers.sort_by_key(|asker| asker.rank == 0);
        for asker in askers {
            message.id = asker.id;
            self.send(asker.rank, &message);
        }
    }

    /// Ends the job on all hosts. Only the first cause is told, since the later ones follow from it.
    pub fn fail(&mut self, cause: &str) {
        if !self.is_over() {
            self.failure = Some(wire::note(cause).into());
            self.broadcast(&ToHost { failure: self.failure.clone(), ..Default::default() });
        }
    }

    pub fn handle(&mut self, asker: Asker, request: Request) {
        match request {
            _ if self.failure.is_some() => {}
            Request::Heartbeat(roll_call) => {
                self.hosts[asker.rank].roll_call = roll_call;
                self.call_the_roll();
            }
            Request::Put(entry) => self.put(asker, entry),
            Request::Get(key) if !self.store.contains_key(&key) => self.readers.entry(key).or_default().push(asker),
            Request::Get(key) | Request::TryGet(key) => {
                self.answer([asker], Vec::from_iter(self.store.get(&key).cloned()))
            }
            Request::Step(step) => self.arrive(0, asker, step),
            Request::SideStep(step) => self.arrive(1, asker, step),
            Request::RollCall(()) => {
                self.next_callers.push(asker);
                self.call_the_roll();
            }
            Request::Leave(()) => self.leave(asker),
            Request::Fail(cause) => self.fail(&cause),
        }
    }

    fn put(&mut self, asker: Asker, Named { name: key, value }: Named) {
        self.store_bytes += key.len() + value.len();
        self.store_bytes -= self.store.get(&key).map_or(0, |old| key.len() + old.len());
        if self.store_bytes > MOST_STORE_BYTES {
            return self.fail(&format!("host {} filled the store, which holds {MOST_STORE_BYTES} bytes", asker.rank));
        }
        if let Some(readers) = self.readers.remove(&key) {
            self.answer(readers, vec![value.clone()]);
        }
        self.store.insert(key, value);
        self.answer([asker], Vec::new());
    }

    /// Ends the roll call if all have answered, and begins the next if anyone waits for it. One serves all who ask in
    /// the meantime, so hosts that read at the same moment cost two at most.
    fn call_the_roll(&mut self) {
        if !self.callers.is_empty() && self.hosts.iter().all(|host| host.roll_call == self.roll_call) {
            let callers = std::mem::take(&mut self.callers);
            self.answer(callers, Vec::new());
        }
        if self.callers.is_empty() && !self.next_callers.is_empty() {
            self.callers = std::mem::take(&mut self.next_callers);
            self.roll_call += 1;
            self.broadcast(&ToHost { roll_call: self.roll_call, ..Default::default() });
        }
    }

    fn arrive(&mut self, sequence: usize, asker: Asker, Named { name, value }: Named) {
        let open = || Rendezvous { name: name.clone(), opened: Instant::now(), arrivals: BTreeMap::new() };
        let mut step = self.steps[sequence].take().unwrap_or_else(open);
        if step.name != name {
            return self.fail(&format!(
                "the hosts are running different programs:\n  {} came to {}\n  host {} came to {}\nAll hosts must make \
                 the same calls on arrays that are spread over them, in the same order, and with the same shapes and \
                 scalars",
                step.waiting(),
                shown(&step.name),
                asker.rank,
                shown(&name)
            ));
        }
        step.arrivals.insert(asker.rank, (asker, value));
        if step.arrivals.len() == self.hosts.len() {
            let (askers, values): (Vec<_>, _) = step.arrivals.into_values().unzip();
            return self.answer(askers, values);
        }
        self.steps[sequence] = Some(step);
        self.check_none_has_left();
    }

    fn check_none_has_left(&mut self) {
        let gone = self.ranks(|host| host.leaving.is_some());
        if let Some(step) = self.steps.iter().flatten().next().filter(|_| !gone.is_empty()) {
            let (gone, waiting, name) = (named(&gone), step.waiting(), shown(&step.name));
            self.fail(&format!("the program has ended on {gone}, but {waiting} went on to {name}"));
        }
    }

    fn leave(&mut self, asker: Asker) {
        self.hosts[asker.rank].leaving = Some(asker);
        self.check_none_has_left();
        if let Some(askers) = self.hosts.iter().map(|host| host.leaving).collect::<Option<Vec<_>>>() {
            self.answer(askers, Vec::new());
        }
    }

    /// Fails the job if some hosts have waited at a step for longer than `timeout`.
    pub fn check_none_is_late(&mut self, timeout: Duration) {
        if let Some(step) = self.steps.iter().flatten().find(|step| step.opened.elapsed() > timeout) {
            let late: Vec<usize> = (0..self.hosts.len()).filter(|rank| !step.arrivals.contains_key(rank)).collect();
            self.fail(&format!(
                "{} did not come to {} within {timeout:?} of the first that did; AXTREE_STEP_TIMEOUT or \
                 `Job::step_timeout` allows more",
                named(&late),
                shown(&step.name)
            ));
        }
    }
}
