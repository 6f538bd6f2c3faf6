//! Programs run in a second process, so that one that XLA dies or hangs on is reported like any other.
//!
//! The worker is this binary again. It reads requests, one to a line, and answers each with a line.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use axtree::devices::{Device, Mesh};
use axtree::prelude::*;
use serde::{Deserialize, Serialize};

use super::program::Program;
use super::ways::WAYS;

const WORKER: &str = "AXTREE_RANDOM_WORKER";
/// Starts each answer, among what the test harness prints.
const ANSWER: &str = "answer: ";
const PATIENCE: Duration = Duration::from_secs(600);
/// A run ends early after this many faults, which are then likely to repeat one another.
const MOST_FAULTS: usize = 20;

#[derive(Clone, Serialize, Deserialize)]
struct Request {
    seed: u64,
    /// The steps to cut out of the program, in order.
    cuts: Vec<usize>,
    way: usize,
    /// Whether to print the program instead of checking it.
    prints: bool,
}

/// The printed program, or what is wrong.
type Answer = std::result::Result<String, String>;

pub fn is_worker() -> bool {
    std::env::var_os(WORKER).is_some()
}

pub fn serve() {
    let devices = Device::all().unwrap();
    let (data, model) = [(4, 2), (2, 2), (2, 1), (1, 1)].into_iter().find(|(a, b)| a * b <= devices.len()).unwrap();
    let mesh = Mesh::new([("data", data), ("model", model)]).unwrap();
    let answer = |request: Request| -> Result<String> {
        let program =
            request.cuts.iter().try_fold(Program::new(request.seed), |program, &node| program.without(node))?;
        let way = &WAYS[request.way];
        let program = (way.prepare)(&program);
        if request.prints { Ok(program.to_string()) } else { (way.check)(&program, &mesh).map(|()| String::new()) }
    };
    for line in std::io::stdin().lines() {
        let answer: Answer = answer(serde_json::from_str(&line.unwrap()).unwrap()).map_err(|error| error.to_string());
        println!("{ANSWER}{}", serde_json::to_string(&answer).unwrap());
    }
}

struct Worker {
    process: Child,
    requests: ChildStdin,
    answers: Receiver<Answer>,
    log: std::fs::File,
}

impl Worker {
    fn start() -> Self {
        let log = tempfile::tempfile().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "random::programs_give_the_same_results_however_they_are_run"]);
        command.args(["--include-ignored", "--nocapture"]);
        // Programs that are never run again would only push useful ones out of the disk cache.
        command.env(WORKER, "1").env("AXTREE_DISK_CACHE", "0");
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone().unwrap()).spawn().unwrap();
        let (requests, output) = (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()));
        let (sender, answers) = channel();
        std::thread::spawn(move || {
            let answer = |line: String| Some(serde_json::from_str(line.split_once(ANSWER)?.1).unwrap());
            output.lines().map_while(|line| line.ok()).filter_map(answer).try_for_each(|answer| sender.send(answer))
        });
        Self { process, requests, answers, log }
    }

    /// If the worker dies of the request, that is the answer, and another takes its place.
    fn ask(&mut self, request: &Request) -> Answer {
        // A worker that has died already is noticed below.
        let _ = writeln!(self.requests, "{}", serde_json::to_string(request).unwrap());
        let death = match self.answers.recv_timeout(PATIENCE) {
            Ok(answer) => return answer,
            Err(RecvTimeoutError::Timeout) => format!("there was no result after {PATIENCE:?}"),
            Err(RecvTimeoutError::Disconnected) => format!("the process died ({})", self.process.wait().unwrap()),
        };
        let mut log = String::new();
        self.log.rewind().and_then(|()| self.log.read_to_string(&mut log)).unwrap();
        *self = Self::start();
        Err(log.lines().take(6).fold(death, |text, line| format!("{text}\n{line:.300}")))
    }

    /// Cuts out each step that the fault does not need, and describes what is left.
    fn shrink(&mut self, mut request: Request, mut fault: String) -> String {
        let whole = Program::new(request.seed);
        for (node, _) in whole.steps().rev() {
            let smaller = Request { cuts: [&request.cuts[..], &[node]].concat(), ..request.clone() };
            // Cutting runs the earlier steps eagerly, which may itself be what fails.
            if self.ask(&Request { prints: true, ..smaller.clone() }).is_ok()
                && let Err(still) = self.ask(&smaller)
            {
                (request, fault) = (smaller, still);
            }
        }
        format!("{fault}\n{}", self.ask(&Request { prints: true, ..request }).unwrap_or_else(|_| whole.to_string()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Checks the program of each seed, and prints each fault with the least program that shows it. With a
/// `stride` above one, the programs take turns at the ways.
pub fn failing_seeds(seeds: &[u64], stride: usize) -> Vec<u64> {
    let (mut worker, mut failed, mut count) = (Worker::start(), Vec::new(), 0);
    for &seed in seeds {
        count += 1;
        for (index, way) in WAYS.iter().enumerate().skip(count % stride).step_by(stride) {
            let request = Request { seed, cuts: Vec::new(), way: index, prints: false };
            if let Err(fault) = worker.ask(&request) {
                println!("seed {seed}, {}: {}", way.name, worker.shrink(request, fault));
                failed.push(seed);
                break;
            }
        }
        if failed.len() == MOST_FAULTS {
            break;
        }
    }
    println!("{count} programs were run, and {} failed", failed.len());
    failed
}
