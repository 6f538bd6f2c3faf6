# Adds tokens to published models, and checks the results with transformers.
"$PYTHON" tests/peers/add_tokens.py

# Checks trimmed vocabularies, added words and token roles. Only these checks get SentencePiece, because transformers
# behaves differently when it is installed.
python3 -m pip install --quiet --target "$SCRATCH/sentencepiece" sentencepiece==0.2.3
PYTHONPATH=$SCRATCH/sentencepiece "$PYTHON" tests/peers/trim.py
PYTHONPATH=$SCRATCH/sentencepiece "$PYTHON" tests/peers/words.py

# Learns the embeddings of a trigger against a frozen model.
"$PYTHON" tests/peers/learn_trigger.py "$(dirname "$AXTREE")/examples/learn_trigger"
