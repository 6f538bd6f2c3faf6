//! Progress on a terminal, and stopping cleanly on Ctrl-C.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use axtree::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A bar on standard error, if that is a terminal. It is cleared when dropped.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Self(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())))
    }

    pub fn show(&self, what: &str, done: u64, total: u64) {
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(what.escape_debug().to_string());
    }
}

/// A report for [`Resize::on_progress`](axtree::checkpoint::Resize::on_progress). From its first call on,
/// Ctrl-C makes it fail, so that the unfinished output is removed. A second Ctrl-C does not wait for that.
pub fn writing() -> impl Fn(u64, u64) -> Result<()> + Send + Sync + 'static {
    let (bar, handler) = (Bar::new(), Once::new());
    move |done, total| {
        // None is set if a signal is being ignored, as under `nohup`. The others then kill the process, and
        // the next run removes what is left.
        handler.call_once(|| drop(ctrlc::try_set_handler(interrupt)));
        bar.show("writing", done, total);
        if INTERRUPTED.load(Ordering::Relaxed) { Err(Error::other("interrupted; nothing was written")) } else { Ok(()) }
    }
}

fn interrupt() {
    if INTERRUPTED.load(Ordering::Relaxed) {
        std::process::exit(1);
    }
    // Removing thousands of files can take a while, so the signal gets an answer first.
    let _ = writeln!(std::io::stderr(), "stopping, and removing the unfinished output; interrupt again to leave it");
    INTERRUPTED.store(true, Ordering::Relaxed);
}
