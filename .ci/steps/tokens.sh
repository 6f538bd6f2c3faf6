# Added tokens, checked with transformers on published models.
"$PYTHON" tests/peers/add_tokens.py
