//! The coordinator's threads: one accepts connections and enforces the timeouts, and one for each host reads that
//! host's requests.

use std::io::{self, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::handshake;
use super::settings::JobSettings;
use super::state::{CoordinatorState, PendingRequest};
use super::wire::{self, HEARTBEAT_INTERVAL, MAX_MESSAGE_BYTES, ToCoordinator, ToHost};
use crate::error::{Result, ensure, err};

/// How many connections may be open in addition to one for each host. A host that is turned away tries again.
const SPARE_CONNECTIONS: usize = 64;

/// The server that host 0 runs for the job.
struct Coordinator {
    settings: JobSettings,
    state: Mutex<CoordinatorState>,
    connections: AtomicUsize,
}

/// Listens at the job's address until all hosts have joined, and serves them until the job is over.
pub(super) fn start(settings: &JobSettings) -> Result<()> {
    let address = &settings.coordinator;
    let failed = |cause: io::Error| {
        let advice = "expected an address of host 0's machine with a free port; set AXTREE_COORDINATOR to one";
        err!(Job, "host 0 cannot listen at {address}: {cause}; {advice}")
    };
    let addresses = wire::resolve(address).map_err(failed)?;
    let is_wildcard = addresses.iter().any(|address| address.ip().is_unspecified());
    ensure!(
        !is_wildcard,
        InvalidArgument,
        "host 0 cannot listen at {address}, a wildcard for all of a machine's addresses; give the one address at which \
         the other hosts reach host 0"
    );
    let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
    let bound = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failed)?;
    let (settings, state) = (settings.clone(), Mutex::new(CoordinatorState::new(settings.hosts)));
    let coordinator = Arc::new(Coordinator { settings, state, connections: AtomicUsize::new(0) });
    spawn(move || coordinator.supervise(listener, bound)).map_err(failed)
}

/// Starts a detached thread with a small stack, since there is one such thread for each host.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("axtree-job".into()).stack_size(256 << 10).spawn(work).map(drop)
}

impl Coordinator {
    fn state(&self) -> MutexGuard<'_, CoordinatorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Accepts connections, sends heartbeats and enforces the timeouts, until the job is over.
    fn supervise(self: Arc<Self>, listener: TcpListener, bound: SocketAddr) {
        let (started, mut last_heartbeat, mut listener) = (Instant::now(), Instant::now(), Some(listener));
        loop {
            let incoming = listener.iter().flat_map(|listener| listener.incoming().map_while(io::Result::ok));
            incoming.take(SPARE_CONNECTIONS).for_each(|stream| self.accept(stream));
            let mut state = self.state();
            match state.missing_hosts() {
                Some(missing_hosts) if started.elapsed() > self.settings.join_timeout => {
                    let cause = self.describe_join_timeout(&missing_hosts, bound, state.wrong_token_count);
                    state.fail(&cause);
                }
                Some(_) => {}
                None => {
                    listener = None;
                    state.fail_if_host_is_late(self.settings.step_timeout);
                }
            }
            // If the job failed before host 0 connected, keep running so that host 0 can be told why.
            if state.is_over() && (state.host_0_has_connected || started.elapsed() > self.settings.join_timeout) {
                return;
            }
            if last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
                state.broadcast(&ToHost::default());
                last_heartbeat = Instant::now();
            }
            drop(state);
            std::thread::sleep(if listener.is_some() { Duration::from_millis(10) } else { HEARTBEAT_INTERVAL });
        }
    }

    /// The error for hosts that did not join in time, with the most likely cause.
    fn describe_join_timeout(&self, missing_hosts: &str, bound: SocketAddr, wrong_token_count: usize) -> String {
        let timeout = self.settings.join_timeout;
        let advice = match wrong_token_count {
            0 if bound.ip().is_loopback() => "only processes on host 0's machine can reach that address",
            0 => "if they are only slow to start, raise AXTREE_JOIN_TIMEOUT or `Job::join_timeout`",
            _ => "a process was rejected because its token differs; give all hosts the same token",
        };
        format!("{missing_hosts} did not join at {bound} within {timeout:?}; {advice}")
    }

    /// Starts a thread to serve a new connection, or closes the connection if too many are open.
    fn accept(self: &Arc<Self>, stream: TcpStream) {
        if self.connections.load(Ordering::Acquire) >= self.settings.hosts + SPARE_CONNECTIONS {
            return;
        }
        self.connections.fetch_add(1, Ordering::AcqRel);
        let coordinator = self.clone();
        let serve = move || {
            if let Err(error) = coordinator.serve(stream) {
                tracing::debug!(%error, "a connection ended before it had joined the job");
            }
            coordinator.connections.fetch_sub(1, Ordering::AcqRel);
        };
        if let Err(cause) = spawn(serve) {
            self.state().fail(&format!("host 0 cannot start a thread to serve another host: {cause}"));
        }
    }

    /// Authenticates one host, and handles its requests until the connection ends.
    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let timeout = self.settings.heartbeat_timeout;
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        // While a write to one host blocks, the other hosts get no heartbeats. The write must time out before they
        // conclude that the coordinator has died.
        stream.set_write_timeout(Some(timeout / 2))?;
        let Some(greeting) = handshake::authenticate_as_coordinator(&stream, &self.settings.token)? else {
            self.state().wrong_token_count += 1;
            return Ok(());
        };
        let rank = greeting.rank as usize;
        if !self.state().join(rank, greeting.mismatch(self.settings.hosts), stream.try_clone()?) {
            return Ok(());
        }
        let mut stream = BufReader::new(stream);
        let cause = loop {
            match wire::receive(&mut stream, MAX_MESSAGE_BYTES) {
                Ok(ToCoordinator { id, request: Some(request) }) => {
                    self.state().handle(PendingRequest { rank, id }, request)
                }
                Ok(_) => break io::Error::new(io::ErrorKind::InvalidData, "a message contained no request"),
                Err(cause) => break cause,
            }
        };
        self.state().fail(&wire::describe_lost_host(rank, &cause, timeout));
        Ok(())
    }
}
