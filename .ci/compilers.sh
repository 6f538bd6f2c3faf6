# Shared by .ci/steps/devices.sh and .ci/tpu, which test XLA's compilers for devices that are absent.

compilers=$(cargo test --test compilers --no-run --message-format json | sed -n 's/.*"executable":"\([^"]*compilers-[^"]*\)".*/\1/p')

# These plugins get a separate cache, so that no other step ever finds libtpu.
export AXTREE_CACHE_DIR=${XDG_CACHE_HOME:-$HOME/.cache}/axtree-compilers
"$AXTREE" install cpu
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

# Plans for a target of 16 devices. Each of 105 million parameters takes 12 bytes with its two moments.
plans_for() {
    isolated "$(dirname "$AXTREE")/examples/plan" --target "$1" --mesh data=8,model=2 --positions 256 \
        --layers 4 --embed 1024 --mlp 2048 --heads 8 --kv-heads 4 --vocab 32768 | tee "$SCRATCH/plan"
    grep -q '^  arguments *75\.. MiB' "$SCRATCH/plan"
    grep -q '^It fits' "$SCRATCH/plan"
}

run_tests() { isolated env AXTREE_PLATFORM=cpu AXTREE_CPU_DEVICES=4 "$compilers" "$@"; }
