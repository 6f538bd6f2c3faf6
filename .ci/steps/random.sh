# Runs more and larger random programs than the test does by default. The seeds are fixed, so a failure can be reproduced.
AXTREE_RANDOM_SEED=1000 AXTREE_RANDOM_PROGRAMS=70 cargo test --test devices random::programs -- --ignored --nocapture
