use axtree::prelude::*;

#[derive(Clone, Tree)]
#[tree(static)]
enum Layer {
    #[tree(rename = "dense")]
    Linear {
        #[tree(skip)]
        a: NamedArray,
        #[tree(static, static)]
        b: u8,
        #[tree(static = true)]
        c: u8,
        #[tree(rename = weight)]
        d: NamedArray,
        #[tree(rename = "")]
        e: NamedArray,
        #[tree(rename = "a")]
        f: NamedArray,
    },
}

fn main() {}
