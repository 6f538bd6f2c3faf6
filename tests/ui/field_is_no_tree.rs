use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Norm {
    scale: NamedArray,
    eps: f32,
    sizes: Vec<usize>,
}

fn main() {}
