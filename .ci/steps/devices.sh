# Trains on 8 CPU devices. Then checks that the real CUDA plugin fails cleanly without a GPU, and can still compile.

"$(dirname "$AXTREE")/examples/sharded_training" | tee "$SCRATCH/training"
test "$(grep -c ' loss ' "$SCRATCH/training")" = 5
# All sharding strategies must reach the same loss, well below the 4.2 of random guessing.
awk -F 'loss |,' '/ loss / { loss = $(NF - 1); if (!first) first = loss; if (!(loss < 2 && (loss - first) ^ 2 < 1e-5)) exit 1 }' "$SCRATCH/training"

cargo clippy --test compilers -- -D warnings
source .ci/compilers.sh
finds_no gpu "AXTREE_PLUGIN=$cuda"

# If axtree did not tell XLA where the CUDA toolkit is, XLA would use this broken one in the working folder.
mkdir -p "$SCRATCH/decoy/cuda_sdk_lib/nvvm/libdevice"
echo broken > "$SCRATCH/decoy/cuda_sdk_lib/nvvm/libdevice/libdevice.10.bc"
isolated env -C "$SCRATCH/decoy" "$AXTREE" doctor --compile-for cuda:h100:2x2 | tee "$SCRATCH/cuda"
grep -q '^sharded training step' "$SCRATCH/cuda"

plans_for cuda:h100:2x8
run_tests --skip primitives:: --skip tpu::
