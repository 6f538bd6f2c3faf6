//! Showing progress on a terminal, and stopping cleanly on Ctrl-C.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use axtree::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::terminal;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A progress bar that counts bytes. It is drawn on standard error if that is a terminal, and cleared when dropped.
pub struct ByteProgressBar(ProgressBar);

impl ByteProgressBar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Self(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())))
    }

    pub fn show(&self, label: &str, done: u64, total: u64) {
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(label.escape_debug().to_string());
    }
}

/// A callback for [`Resize::on_progress`](axtree::checkpoint::Resize::on_progress) that draws a progress bar.
///
/// Its first call installs a handler for Ctrl-C. After a Ctrl-C the callback fails, which makes the library remove the
/// unfinished output. A second Ctrl-C exits without waiting for that.
pub fn while_writing() -> impl Fn(u64, u64) -> Result<()> + Send + Sync + 'static {
    let (bar, install_handler) = (ByteProgressBar::new(), Once::new());
    move |done, total| {
        // No handler is installed if any of the signals is being ignored, as under `nohup`. The other signals then
        // kill the process, and the next run removes the unfinished output.
        install_handler.call_once(|| drop(ctrlc::try_set_handler(on_interrupt)));
        bar.show("writing", done, total);
        if was_interrupted() { Err(Error::other("interrupted; nothing was written")) } else { Ok(()) }
    }
}

/// Whether SIGINT, SIGTERM or SIGHUP arrived while the output was being written.
pub fn was_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

fn on_interrupt() {
    if was_interrupted() {
        std::process::exit(1);
    }
    // Removing thousands of files can take a while, so first tell the user that the signal arrived.
    terminal::print_to_stderr("stopping, and removing the unfinished output; interrupt again to exit at once");
    INTERRUPTED.store(true, Ordering::Relaxed);
}
