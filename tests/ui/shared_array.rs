use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Tied {
    table: std::sync::Arc<NamedArray>,
}

fn main() {}
