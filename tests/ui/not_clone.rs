use axtree::prelude::*;

#[derive(Tree)]
struct Norm {
    scale: NamedArray,
}

fn main() {}
