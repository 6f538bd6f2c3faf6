# Added tokens, checked with transformers on published models.
"$PYTHON" tests/peers/add_tokens.py

# A trigger's vectors, learned against a frozen model.
"$PYTHON" tests/peers/learn_trigger.py "$(dirname "$AXTREE")/examples/learn_trigger"
