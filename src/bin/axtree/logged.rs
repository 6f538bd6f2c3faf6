//! Collecting the warnings that the library logs while it works, so that the object of `--json` can list them.
//!
//! These warnings are in no report. An example is that the hub could not be reached, so a cached model was used.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Collects the library's warnings from now on.
pub fn collect_warnings() {
    // This fails only if a subscriber is already set, and the command sets no other.
    let _ = tracing::subscriber::set_global_default(WarningCollector);
}

/// Removes and returns the warnings collected so far.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A subscriber that stores axtree's warnings, and ignores spans and all other events.
struct WarningCollector;

impl Subscriber for WarningCollector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() == Level::WARN && metadata.target().starts_with("axtree")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let (mut message, mut details) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            name => details += &format!(" ({name}: {value:?})"),
        });
        WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).push(message + &details);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
