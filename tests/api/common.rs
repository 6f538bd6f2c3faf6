//! A small model and helpers that several areas share.

use std::fmt::Debug;

use axtree::ErrorKind;
use axtree::prelude::*;

pub fn array<T: axtree::Element>(data: &[T], axes: impl axtree::Axes) -> NamedArray {
    NamedArray::from_slice(data, axes).unwrap()
}

/// 0, 1, 2, … in row-major order.
pub fn counting(axes: &[(&str, usize)]) -> NamedArray {
    let size: usize = axes.iter().map(|axis| axis.1).product();
    array(&(0..size).map(|index| index as f32).collect::<Vec<_>>(), axes)
}

pub fn floats(x: &NamedArray) -> Vec<f32> {
    x.to_vec().unwrap()
}

pub fn paths(tree: &dyn Tree) -> Vec<String> {
    axtree::tree_leaves_with_paths(tree).unwrap().iter().map(|(path, _)| path.to_string()).collect()
}

/// Asserts an error of `kind` whose message has all of `parts`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in {error:?}");
    }
}

/// A property test's settings: the same cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

#[derive(Clone, Debug, Tree)]
pub struct Block {
    pub weight: NamedArray,
    pub bias: NamedArray,
}

#[derive(Clone, Debug, Tree)]
pub struct Lm {
    pub vocab: Axis,
    pub embed: NamedArray,
    pub blocks: Stacked<Block>,
    pub head: Option<NamedArray>,
    #[tree(static)]
    pub eps: f32,
}

impl Block {
    pub fn init(key: &Key) -> Result<Self> {
        let weight = random::normal(key, [("embed", 2), ("out", 2)], DType::F32)?;
        Ok(Self { weight, bias: NamedArray::ones([("out", 2)], DType::F32)? })
    }
}

impl Lm {
    pub fn init(key: &Key) -> Result<Self> {
        let ([embed, blocks], vocab) = (key.split()?, Axis::new("vocab", 5));
        let embed = random::normal(&embed, [vocab, Axis::new("embed", 2)], DType::F32)?;
        Ok(Self { vocab, embed, blocks: Stacked::init(("layer", 3), &blocks, Block::init)?, head: None, eps: 1e-5 })
    }

    pub fn new() -> Self {
        Self::init(&Key::new(0)).unwrap()
    }

    pub fn loss(&self, ids: &NamedArray) -> Result<NamedArray> {
        let hidden = self.blocks.fold(&self.embed.take("vocab", ids)?, |x, block| {
            (x.dot(&block.weight, "embed")? + &block.bias)?.tanh()?.rename("out", "embed")
        })?;
        let logits = hidden.dot(self.head.as_ref().unwrap_or(&self.embed), "embed")?;
        logits.log_softmax("vocab")?.take("vocab", ids)?.mean(..)? * -1.0
    }
}
