use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Borrowed<'a> {
    scale: &'a NamedArray,
}

#[derive(Clone, Copy, Tree)]
union Either {
    axis: Axis,
}

fn main() {}
