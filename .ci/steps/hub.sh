# Tests against the real Hugging Face Hub, and with a cache that is shared with huggingface_hub.
"$PYTHON" tests/peers/hub.py "$AXTREE" "$SCRATCH/hub"
rm -rf "$SCRATCH/hub"
