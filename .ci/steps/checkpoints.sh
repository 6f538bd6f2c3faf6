# Resizes real and tiny random models, and loads each result with transformers.
mkdir -p "$SCRATCH/checkpoints"
"$PYTHON" tests/peers/checkpoints.py "$AXTREE" "$SCRATCH/checkpoints"
"$PYTHON" tests/peers/folders.py "$AXTREE" "$SCRATCH/checkpoints"
rm -rf "$SCRATCH/checkpoints"
