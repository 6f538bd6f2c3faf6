//! Saving, loading, inspecting, resizing and comparing checkpoints.

mod adapters;
mod bad_input;
mod config_values;
mod context;
mod drafts;
mod fills;
mod fixture;
mod folders;
mod format1;
mod format1_additions;
mod format2;
mod looking;
mod maps;
mod meanwhile;
mod models;
mod newer_types;
mod output;
mod pickles;
mod published;
mod reshaping;
mod round_trip;
mod saving;

use std::path::Path;

use axtree::checkpoint::{Change, Resize, ResizeReport, resize};
use fixture::Folder;

fn to(axis: &str, size: usize) -> Resize {
    Resize::new().axis(axis, Change::To(size))
}

fn keep(axis: &str, entries: &[usize]) -> Resize {
    Resize::new().axis(axis, Change::Keep(entries.iter().map(|&entry| entry..entry + 1).collect()))
}

#[track_caller]
fn resized(source: &Folder, request: &Resize) -> (Folder, ResizeReport) {
    let output = Folder::absent();
    let report = resize(source, &output, request).unwrap();
    (output, report)
}

/// Checks that the resize fails with all these `words`, and leaves nothing.
#[track_caller]
fn refused(source: impl AsRef<Path>, request: &Resize, words: &[&str]) {
    let output = Folder::absent();
    let error = resize(source, &output, request).unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
    assert_eq!(output.neighbours(), [""; 0]);
}
