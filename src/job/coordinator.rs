//! The coordinator's threads: one that admits hosts and keeps time, and one that listens to each host.

use std::io::{self, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::handshake;
use super::settings::JobSettings;
use super::state::{Asker, State};
use super::wire::{self, HEARTBEAT, MOST_MESSAGE_BYTES, ToCoordinator, ToHost};
use crate::error::{Result, ensure, err};

/// How many connections there may be beyond one for each host. A host that finds no room tries again.
const SPARE_CONNECTIONS: usize = 64;

struct Coordinator {
    settings: JobSettings,
    state: Mutex<State>,
    connections: AtomicUsize,
}

/// Listens at the job's address until all hosts have joined, and serves them until the job is over.
pub(super) fn start(settings: &JobSettings) -> Result<()> {
    let address = &settings.coordinator;
    let failed = |cause: io::Error| {
        let mend = "it must be an address of host 0's own machine, with a free port; AXTREE_COORDINATOR sets another";
        err!(Job, "host 0 cannot listen at {address}: {cause}; {mend}")
    };
    let addresses = wire::resolve(address).map_err(failed)?;
    let is_any = addresses.iter().any(|address| address.ip().is_unspecified());
    ensure!(
        !is_any,
        InvalidArgument,
        "{address} stands for all of a machine's addresses; give the one that hosts reach it by"
    );
    let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
    let bound = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failed)?;
    let (settings, state) = (settings.clone(), Mutex::new(State::new(settings.hosts)));
    let coordinator = Arc::new(Coordinator { settings, state, connections: AtomicUsize::new(0) });
    spawn(move || coordinator.keep_time(listener, bound)).map_err(failed)
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("axtree-job".into()).stack_size(256 << 10).spawn(work).map(drop)
}

impl Coordinator {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_time(self: Arc<Self>, listener: TcpListener, bound: SocketAddr) {
        let (started, mut last_beat, mut listener) = (Instant::now(), Instant::now(), Some(listener));
        loop {
            let incoming = listener.iter().flat_map(|listener| listener.incoming().map_while(io::Result::ok));
            incoming.take(SPARE_CONNECTIONS).for_each(|stream| self.accept(stream));
            let mut state = self.state();
            match state.absent() {
                Some(absent) if started.elapsed() > self.settings.join_timeout => {
                    let cause = self.absence(&absent, bound, state.strangers);
                    state.fail(&cause);
                }
                Some(_) => {}
                None => {
                    listener = None;
                    state.check_none_is_late(self.settings.step_timeout);
                }
            }
            // If others have failed the job before host 0 came, it must still be told why.
            if state.is_over() && (state.has_met_host_0 || started.elapsed() > self.settings.join_timeout) {
                return;
            }
            if last_beat.elapsed() >= HEARTBEAT {
                state.broadcast(&ToHost::default());
                last_beat = Instant::now();
            }
            drop(state);
            std::thread::sleep(if listener.is_some() { Duration::from_millis(10) } else { HEARTBEAT });
        }
    }

    fn absence(&self, absent: &str, bound: SocketAddr, strangers: usize) -> String {
        let timeout = self.settings.join_timeout;
        let mend = match strangers {
            0 if bound.ip().is_loopback() => "only processes on host 0's machine can reach that address",
            0 => "if the start is just slow, AXTREE_JOIN_TIMEOUT or `Job::join_timeout` allows more",
            _ => "a process was refused for its token, which must be the same on all hosts",
        };
        format!("{absent} did not join at {bound} within {timeout:?}; {mend}")
    }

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
            self.state().fail(&format!("host 0 cannot start a thread for each host: {cause}"));
        }
    }

    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let timeout = self.settings.heartbeat_timeout;
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        // While one host is written to, the others hear nothing, and must not take that for the coordinator's death.
        stream.set_write_timeout(Some(timeout / 2))?;
        let Some(greeting) = handshake::admit(&stream, &self.settings.token)? else {
            self.state().strangers += 1;
            return Ok(());
        };
        let rank = greeting.rank as usize;
        if !self.state().join(rank, greeting.misfit(self.settings.hosts), stream.try_clone()?) {
            return Ok(());
        }
        let mut stream = BufReader::new(stream);
        let cause = loop {
            match wire::receive(&mut stream, MOST_MESSAGE_BYTES) {
                Ok(ToCoordinator { id, request: Some(request) }) => self.state().handle(Asker { rank, id }, request),
                Ok(_) => break io::Error::new(io::ErrorKind::InvalidData, "a message asked for nothing"),
                Err(cause) => break cause,
            }
        };
        self.state().fail(&wire::lost(rank, &cause, timeout));
        Ok(())
    }
}
