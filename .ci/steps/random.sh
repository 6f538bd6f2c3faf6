# More random programs than `cargo test` runs, and larger ones. The seeds are fixed, so that a failure repeats.
AXTREE_RANDOM_SEED=1000 AXTREE_RANDOM_PROGRAMS=70 cargo test --test devices random::programs -- --nocapture
