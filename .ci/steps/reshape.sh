# Widens, deepens and prunes tiny and real models, and checks the results with transformers.
mkdir -p "$SCRATCH/reshape"
OMP_NUM_THREADS=1 PYTHONPATH=. "$PYTHON" tests/peers/reshape.py "$AXTREE" "$SCRATCH/reshape"
rm -rf "$SCRATCH/reshape"
