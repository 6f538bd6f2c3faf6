# Runs the README's example program.
"$(dirname "$AXTREE")/examples/quickstart" | grep -F "come [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]"
