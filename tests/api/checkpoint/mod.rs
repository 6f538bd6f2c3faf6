//! Saving, loading, inspecting, resizing and comparing checkpoints.

mod published;
mod round_trip;
