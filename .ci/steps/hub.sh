# The real hub, and one cache shared with the real huggingface_hub.
"$PYTHON" tests/peers/hub.py "$AXTREE" "$SCRATCH/hub"
rm -rf "$SCRATCH/hub"
