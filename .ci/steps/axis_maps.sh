# Proves the built-in maps of the main architectures with transformers, and tests tools/axis_maps itself.
export OMP_NUM_THREADS=1
"$PYTHON" -m tools.axis_maps prove --main --jobs "$(nproc)"
PYTHONPATH=. "$PYTHON" tests/peers/axis_maps.py "$AXTREE" "$SCRATCH/axis_maps"
rm -rf "$SCRATCH/axis_maps"
