# Compares the example `generate` with transformers, and runs the two examples that check their own losses.

examples=$(dirname "$AXTREE")/examples
"$PYTHON" tests/peers/generate.py "$examples/generate" "$SCRATCH" openai-community/gpt2 "The capital of France is"
"$PYTHON" tests/peers/generate.py "$examples/generate" "$SCRATCH" HuggingFaceTB/SmolLM2-135M-Instruct \
    "Gravity is the force that"
"$PYTHON" tests/peers/decoding.py "$examples/generate" "$SCRATCH"
"$examples/grow"
"$examples/lora"
