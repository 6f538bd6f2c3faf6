use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Norm {
    #[tree(static)]
    scale: NamedArray,
    #[tree(static)]
    keys: Vec<Key>,
}

fn main() {}
