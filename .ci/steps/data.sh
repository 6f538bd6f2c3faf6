# Checks DLPack import and export against NumPy and PyTorch.
"$PYTHON" tests/peers/dlpack.py "$PWD/target/release/examples/libdlpack.so"

# Checks the Cargo features that are off by default.
features=(--no-default-features --features ndarray,npy)
cargo clippy "${features[@]}" --lib --test golden -- -D warnings
cargo test "${features[@]}" --test golden -- ndarray:: npy::
cargo test "${features[@]}" --doc ndarray
