# Builds the archive for a GPU machine, unpacks it outside the source tree, and runs its small mode on the CPU. The
# debug build reuses what `cargo test` has already compiled.
archive=$(AXTREE_CARRY_DEBUG=1 .ci/carry "$SCRATCH/carried.tar.gz")
tar -xzf "$archive" -C "$SCRATCH"
"$SCRATCH/axtree-carried/run" --small
rm -rf "$archive" "$SCRATCH/axtree-carried"
