# Compares the example `resnet` with transformers: its logits, and its first training step with batch norm.
"$PYTHON" tests/peers/resnet.py "$(dirname "$AXTREE")/examples/resnet" "$SCRATCH"
