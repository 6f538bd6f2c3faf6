# Checks longer contexts, other image sizes, named labels, adapters and pickled checkpoints with transformers and peft.
export OMP_NUM_THREADS=1
for checks in context adapters pickles; do
    mkdir -p "$SCRATCH/$checks"
    "$PYTHON" "tests/peers/$checks.py" "$AXTREE" "$SCRATCH/$checks"
    rm -rf "${SCRATCH:?}/$checks"
done
