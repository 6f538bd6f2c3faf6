//! Tests in which the hosts are threads, connected over loopback. In `tests/hosts` they are processes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use super::settings::JobSettings;
use super::{Job, Member, handshake, wire};
use crate::error::{ErrorKind, Result};

const LONG: Duration = Duration::from_secs(120);

/// The settings of host 0 of a job at a free port. Each job gets a different loopback address, so that no other test
/// can take that port.
fn settings(hosts: usize) -> JobSettings {
    static JOBS: AtomicU8 = AtomicU8::new(2);
    let address = TcpListener::bind((Ipv4Addr::new(127, 0, 0, JOBS.fetch_add(1, Ordering::Relaxed)), 0))
        .unwrap()
        .local_addr()
        .unwrap();
    let job = Job::new(0, hosts, address.to_string()).token("secret");
    job.join_timeout(LONG).step_timeout(LONG).heartbeat_timeout(LONG).settings().unwrap().unwrap()
}

fn concurrently<T: Send, R: Send>(hosts: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = hosts.into_iter().map(|host| scope.spawn(|| work(host))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn joined(first: &JobSettings) -> Vec<Arc<Member>> {
    concurrently(0..first.hosts, |rank| Member::join(JobSettings { rank, ..first.clone() }).unwrap())
}

fn connection(settings: &JobSettings) -> TcpStream {
    loop {
        match TcpStream::connect(&settings.coordinator) {
            Ok(stream) => return stream,
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, parts: &[&str]) {
    let error = result.err().expect("an error");
    assert!(error.kind() == ErrorKind::Job && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
}

#[test]
fn the_store_holds_any_bytes_and_a_reader_waits_for_them() {
    let (hosts, key, value) = (joined(&settings(2)), b"devices [0, 1]/a b", [0, 255, 10, 0]);
    assert_eq!(hosts[1].try_get(key).unwrap(), None);
    assert_eq!(hosts[1].get(key, Duration::from_millis(1)).unwrap(), None);
    let read = concurrently(&hosts, |host| match host.rank() {
        0 => host.put(key, &value).and_then(|()| host.get(key, Duration::ZERO)),
        _ => host.get(key, LONG),
    });
    assert!(read.into_iter().all(|read| read.unwrap().unwrap() == value));
    hosts[0].put(b"empty", b"").unwrap();
    assert_eq!(hosts[1].try_get(b"empty").unwrap(), Some(Vec::new()));
    assert_fails(hosts[0].put(key, &vec![0; wire::MAX_VALUE_BYTES + 1]), &["too long", "33554432"]);
    concurrently(&hosts, |host| host.leave().unwrap());
}

#[test]
fn a_step_gives_each_host_the_values_of_all() {
    let hosts = joined(&settings(3));
    for round in 0..20 {
        let values = concurrently(&hosts, |host| host.exchange("a step", &[round, host.rank() as u8]).unwrap());
        assert!(values.iter().all(|values| *values == [[round, 0], [round, 1], [round, 2]]));
    }
}

#[test]
fn a_host_that_is_missing_is_named() {
    let first = JobSettings { join_timeout: Duration::from_millis(200), ..settings(3) };
    assert_fails(
        Member::join(JobSettings { rank: 2, ..first.clone() }),
        &["host 0 did not answer host 2", &first.coordinator],
    );
    assert_fails(
        Member::join(JobSettings { join_timeout: Duration::from_secs(3), ..first }),
        &["hosts 1, 2 did not join"],
    );
}

#[test]
fn a_wrong_token_or_a_long_greeting_is_turned_away_and_the_job_goes_on() {
    let first = settings(2);
    let hosts = concurrently(0..2, |rank| {
        if rank == 1 {
            assert_fails(
                Member::join(JobSettings { rank, token: "other".into(), ..first.clone() }),
                &["different token"],
            );
            let mut stream = connection(&first);
            stream.write_all(&u32::MAX.to_le_bytes()).unwrap();
            // The coordinator closes the connection after its challenge, which does not contain the token.
            let mut heard = Vec::new();
            stream.read_to_end(&mut heard).unwrap();
            assert!(heard.len() < 64 && !heard.windows(6).any(|bytes| bytes == b"secret"));
        }
        Member::join(JobSettings { rank, ..first.clone() }).unwrap()
    });
    concurrently(&hosts, |host| host.leave().unwrap());
}

#[test]
fn hosts_that_disagree_on_their_places_all_fail() {
    for (places, expected) in
        [(&[(0, 3), (1, 3), (1, 3)][..], "both given the rank 1"), (&[(0, 2), (1, 4)], "there are 4 hosts")]
    {
        let first = settings(2);
        let results = concurrently(places, |&(rank, hosts)| Member::join(JobSettings { rank, hosts, ..first.clone() }));
        results.into_iter().for_each(|result| assert_fails(result, &[expected]));
    }
}

#[test]
fn bad_settings_are_refused_before_anything_listens() {
    let job = |rank, hosts, address| Job::new(rank, hosts, address).token("secret");
    let cases = [
        (job(2, 2, "127.0.0.1:1"), "0 to 1, not 2"),
        (job(0, 0, "127.0.0.1:1"), "not 0"),
        (job(0, 2, "127.0.0.1"), "must have a port"),
        (job(0, 2, "127.0.0.1:1").token(""), "needs a token"),
        (job(0, 2, "127.0.0.1:1").heartbeat_timeout(Duration::ZERO), "at least 2s"),
    ];
    for (job, expected) in cases {
        assert!(job.settings().err().unwrap().to_string().contains(expected), "{expected}");
        assert!(!format!("{job:?}").contains("secret"));
    }
    let everywhere = job(0, 2, "0.0.0.0:1").settings().unwrap().unwrap();
    assert!(Member::join(everywhere).err().unwrap().to_string().contains("all of a machine's addresses"));
}

#[test]
fn different_steps_fail_on_every_host() {
    let results = concurrently(&joined(&settings(2)), |host| host.exchange(["a sum", "a save"][host.rank()], &[]));
    results.into_iter().for_each(|result| assert_fails(result, &["host 0 reached a sum", "host 1 reached a save"]));
}

#[test]
fn a_host_that_has_ended_or_is_late_is_named() {
    let hosts = joined(&settings(2));
    let results =
        concurrently(&hosts, |host| if host.rank() == 1 { host.leave() } else { host.launch("a sum", || Ok(())) });
    results.into_iter().for_each(|result| assert_fails(result, &["ended on host 1, but host 0 went on to a sum"]));

    let hosts = joined(&JobSettings { step_timeout: Duration::from_secs(3), ..settings(3) });
    let results = concurrently(&hosts[..2], |host| host.exchange("a sum", &[]));
    results.into_iter().for_each(|result| assert_fails(result, &["host 2 did not reach a sum within 3s"]));
}

#[test]
fn nothing_is_confirmed_once_a_host_has_died() {
    for dead in [0, 2] {
        let hosts = joined(&settings(3));
        let launch = || concurrently(&hosts, |host| host.launch("a sum", || Ok(())).unwrap());
        launch();
        concurrently(&hosts, |host| host.confirm().unwrap());
        launch();
        hosts[dead].die();
        assert_fails(hosts[1].confirm(), &[&format!("host {dead} has died")]);
        assert_fails(hosts[1].get(b"key", LONG), &[&format!("host {dead} has died")]);
    }
}

#[test]
fn a_launch_that_still_runs_is_not_vouched_for() {
    let hosts = joined(&settings(2));
    let start = |host: &Member| {
        host.device_started();
        Ok(())
    };
    concurrently(&hosts, |host| host.launch("a sum", || start(host)).unwrap());
    hosts[0].confirm().unwrap();
    hosts[1].die();
    hosts[0].device_finished(None);
    assert_fails(hosts[0].confirm(), &["host 1 has died"]);
}

#[test]
fn a_silent_host_is_taken_for_dead() {
    let first = JobSettings { heartbeat_timeout: Duration::from_secs(5), ..settings(2) };
    std::thread::scope(|scope| {
        let host = scope.spawn(|| Member::join(first.clone()));
        let silent = connection(&first);
        assert!(handshake::authenticate_as_host(&silent, &JobSettings { rank: 1, ..first.clone() }).unwrap());
        assert_fails(host.join().unwrap(), &["host 1 has sent no heartbeat for 5s"]);
    });
}
