//! Saving, loading, inspecting, resizing and comparing checkpoints.

mod round_trip;
