# Checks that the real CUDA and TPU plugins fail cleanly without their devices, and can still compile programs.

cargo clippy --test compilers -- -D warnings
compilers=$(cargo test --test compilers --no-run --message-format json | sed -n 's/.*"executable":"\([^"]*compilers-[^"]*\)".*/\1/p')

"$(dirname "$AXTREE")/examples/sharded_training" | tee "$SCRATCH/training"
test "$(grep -c ' loss ' "$SCRATCH/training")" = 5
# All sharding strategies must reach the same loss, well below the 4.2 of random guessing.
awk -F 'loss |,' '/ loss / { loss = $(NF - 1); if (!first) first = loss; if (!(loss < 2 && (loss - first) ^ 2 < 1e-5)) exit 1 }' "$SCRATCH/training"

# These plugins get a separate cache, so that no other step ever finds libtpu.
export AXTREE_CACHE_DIR=${XDG_CACHE_HOME:-$HOME/.cache}/axtree-compilers
"$AXTREE" install cpu
"$AXTREE" install tpu
cuda=$("$AXTREE" install cuda --compile-only)

# By default, libtpu queries a cloud metadata server. Turn that off, and also run it without a network.
isolated() {
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(--map-root-user)
    TPU_SKIP_MDS_QUERY=1 unshare -n "${as_root[@]}" "$@"
}

# If the device is absent, `doctor` must exit with status 1 and report the reason.
finds_no() {
    local status=0
    isolated env "$2" "$AXTREE" doctor --json > "$SCRATCH/doctor.json" || status=$?
    grep -q "\"$1\": true" "$SCRATCH/doctor.json" && return
    test "$status" = 1
    grep -q '"outcome": "no_device"' "$SCRATCH/doctor.json"
}
finds_no tpu AXTREE_PLATFORM=tpu
finds_no gpu "AXTREE_PLUGIN=$cuda"

# libtpu aborts on an unknown flag, so check that it accepts the flag that axtree sets on a machine with a TPU.
isolated env LIBTPU_INIT_ARGS=--xla_tpu_use_enhanced_launch_barrier=true "$AXTREE" doctor --compile-for tpu:v5e:2x2 |
    tee "$SCRATCH/tpu"
grep -q '^sharded training step' "$SCRATCH/tpu"

# If axtree did not tell XLA where the CUDA toolkit is, XLA would use this broken one in the working folder.
mkdir -p "$SCRATCH/decoy/cuda_sdk_lib/nvvm/libdevice"
echo broken > "$SCRATCH/decoy/cuda_sdk_lib/nvvm/libdevice/libdevice.10.bc"
isolated env -C "$SCRATCH/decoy" "$AXTREE" doctor --compile-for cuda:h100

# A plan for four hosts. Each of 105 million parameters takes 12 bytes with its two moments, sharded over 16 chips.
isolated "$(dirname "$AXTREE")/examples/plan" --target tpu:v5e:4x4 --mesh data=8,model=2 --positions 256 \
    --layers 4 --embed 1024 --mlp 2048 --heads 8 --kv-heads 4 --vocab 32768 | tee "$SCRATCH/plan"
grep -q '^  arguments *75\.. MiB' "$SCRATCH/plan"
grep -q '^It fits' "$SCRATCH/plan"

isolated env AXTREE_PLATFORM=cpu AXTREE_CPU_DEVICES=4 "$compilers" --skip primitives::
