# Runs the example that fine-tunes SmolLM2, and checks the checkpoint that it writes with transformers.
"$PYTHON" tests/peers/finetune.py "$(dirname "$AXTREE")/examples/finetune" "$SCRATCH"
