//! What an operation draws its operands and parameters from.
//!
//! An operation runs once on shapes, while its program is made, and then again for each way of
//! running the program. Its parameters come from a seed, so they are the same each time. Its
//! operands are chosen the first time, and handed back later.

use std::fmt::Debug;

use axtree::Error;
use axtree::devices::{Mesh, Sharding, shard};
use axtree::prelude::*;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::Rng;
use super::elements::{Content, any_dtype, any_integer_dtype};
use super::program::{Node, Source};

pub enum Operands<'a> {
    /// Each is one of `nodes`, or a new input that is added to them.
    Chosen {
        nodes: &'a mut Vec<Node>,
        chosen: &'a mut Vec<usize>,
        rng: &'a mut Rng,
    },
    Given(std::vec::IntoIter<NamedArray>),
}

pub struct Draw<'a> {
    rng: Rng,
    /// The axes that the program's inputs are made of.
    axes: &'a [Axis],
    operands: Operands<'a>,
    mesh: Option<&'a Mesh>,
    /// All that has been drawn, for printing.
    pub notes: Vec<String>,
}

/// Some of `axes`, in any order.
fn some_of(axes: &[Axis], rng: &mut Rng) -> Vec<Axis> {
    let share = *[0.0, 0.5, 0.5, 0.7, 0.7, 1.0].choose(rng).unwrap();
    let some: Vec<Axis> = axes.iter().copied().filter(|_| rng.random_bool(share)).collect();
    shuffled(&some, rng)
}

fn shuffled(axes: &[Axis], rng: &mut Rng) -> Vec<Axis> {
    let mut axes = axes.to_vec();
    axes.shuffle(rng);
    axes
}

fn all_among(some: &[Axis], all: &[Axis]) -> bool {
    some.iter().all(|axis| all.contains(axis))
}

/// `x`, with some of the axes that divide evenly split along the axes of `mesh`.
pub fn shard_at_random(x: &NamedArray, mesh: &Mesh, rng: &mut Rng) -> Result<NamedArray> {
    let (mut shares, mut mapping) = (x.axes().to_vec(), Vec::new());
    for along in mesh.axes() {
        shares.shuffle(rng);
        let share = shares.iter_mut().find(|share| share.size().is_multiple_of(along.size()));
        if let Some(share) = share.filter(|_| rng.random_bool(0.8)) {
            *share = Axis::new(share.name(), share.size() / along.size());
            mapping.push((share.name(), along.name()));
        }
    }
    shard(x, &Sharding::new(mesh, mapping)?)
}

impl<'a> Draw<'a> {
    pub fn new(seed: u64, axes: &'a [Axis], operands: Operands<'a>, mesh: Option<&'a Mesh>) -> Self {
        Self { rng: Rng::seed_from_u64(seed), axes, operands, mesh, notes: Vec::new() }
    }

    /// A value of the program that `fits`, with probability `reuse`, or else the input that `new` describes.
    fn operand(
        &mut self,
        reuse: f64,
        fits: impl Fn(&NamedArray) -> bool,
        new: impl FnOnce(&mut Rng) -> (Vec<Axis>, DType, Content),
    ) -> NamedArray {
        let (nodes, chosen, rng) = match &mut self.operands {
            Operands::Given(operands) => return operands.next().expect("an operation draws the same each time"),
            Operands::Chosen { nodes, chosen, rng } => (nodes, chosen, rng),
        };
        let fitting: Vec<usize> = (0..nodes.len()).filter(|&node| fits(&nodes[node].shape)).collect();
        // Steps that follow on from one another are what XLA fuses and rewrites.
        let old = if chosen.is_empty() && rng.random_bool(0.7) { fitting.last() } else { fitting.choose(rng) };
        let node = old.copied().filter(|_| rng.random_bool(reuse)).unwrap_or_else(|| {
            let (axes, dtype, content) = new(rng);
            let shape = NamedArray::placeholder(axes, dtype).unwrap();
            nodes.push(Node { shape, source: Source::Input { seed: rng.random(), content } });
            nodes.len() - 1
        });
        chosen.push(node);
        self.notes.push(format!("v{node}"));
        nodes[node].shape.clone()
    }

    /// Any array at all.
    pub fn array(&mut self) -> NamedArray {
        let axes = self.axes;
        self.operand(0.85, |_| true, |rng| (some_of(axes, rng), any_dtype(rng), Content::Any))
    }

    /// An array with some of `axes`.
    pub fn within(&mut self, axes: &[Axis], dtype: DType) -> NamedArray {
        let fits = |old: &NamedArray| old.dtype() == dtype && all_among(old.axes(), axes);
        self.operand(0.3, fits, |rng| (some_of(axes, rng), dtype, Content::Any))
    }

    /// An array that can stand beside `x` in an elementwise operation.
    pub fn like(&mut self, x: &NamedArray) -> NamedArray {
        self.within(x.axes(), x.dtype())
    }

    /// An array with all of `axes`, in any order.
    pub fn exactly(&mut self, axes: &[Axis], dtype: DType) -> NamedArray {
        let fits =
            |old: &NamedArray| old.dtype() == dtype && old.axes().len() == axes.len() && all_among(old.axes(), axes);
        self.operand(0.3, fits, |rng| (shuffled(axes, rng), dtype, Content::Any))
    }

    /// An array of the dtype of `x`, with some of its axes and some others.
    pub fn beside(&mut self, x: &NamedArray) -> NamedArray {
        let others = self.axes.iter().filter(|axis| !x.has_axis(axis.name()));
        let axes: Vec<Axis> = x.axes().iter().chain(others).copied().collect();
        self.within(&axes, x.dtype())
    }

    /// Integers of any type and axes, most of which are positions along `axis`.
    pub fn positions(&mut self, axis: Axis) -> NamedArray {
        let (axes, content) = (self.axes, Content::Positions(axis.size()));
        self.operand(0.3, |old| old.dtype().is_integer(), |rng| (some_of(axes, rng), any_integer_dtype(rng), content))
    }

    /// An integer scalar, at which `window` may or may not fit.
    pub fn start(&mut self, window: Axis) -> NamedArray {
        let fits = |old: &NamedArray| old.dtype().is_integer() && old.axes().is_empty();
        self.operand(0.3, fits, |rng| (Vec::new(), any_integer_dtype(rng), Content::Positions(window.size() + 4)))
    }

    /// A key that an earlier step made, or one that depends on an input.
    pub fn key(&mut self) -> Result<Key> {
        let source = self.operand(0.8, |old| old.dtype() == DType::Key, |_| (Vec::new(), DType::U32, Content::Any));
        match source.dtype() {
            DType::Key => tree_map(&Key::new(0), |_| Ok(source.clone())),
            _ => Key::new(0).fold_in(source),
        }
    }

    fn noted<T: Debug>(&mut self, parameter: T) -> T {
        self.notes.push(format!("{parameter:?}"));
        parameter
    }

    /// A number in `0..end`.
    pub fn below(&mut self, end: usize) -> usize {
        let number = self.rng.random_range(0..end);
        self.noted(number)
    }

    pub fn dtype(&mut self) -> DType {
        let dtype = any_dtype(&mut self.rng);
        self.noted(dtype)
    }

    fn one_of(&mut self, axes: &[Axis]) -> Result<Axis> {
        let axis = *axes.choose(&mut self.rng).ok_or_else(|| Error::other("there is no axis to choose"))?;
        self.notes.push(axis.to_string());
        Ok(axis)
    }

    /// An axis of `x`.
    pub fn axis(&mut self, x: &NamedArray) -> Result<Axis> {
        self.one_of(x.axes())
    }

    /// An axis that `x` lacks.
    pub fn new_axis(&mut self, x: &NamedArray) -> Result<Axis> {
        self.one_of(&self.axes.iter().copied().filter(|axis| !x.has_axis(axis.name())).collect::<Vec<_>>())
    }

    /// An axis of `x`, at any size up to its own.
    pub fn part(&mut self, x: &NamedArray) -> Result<Axis> {
        let whole = self.axis(x)?;
        Ok(Axis::new(whole.name(), self.below(whole.size() + 1)))
    }

    /// The name of an axis of `x`.
    pub fn name(&mut self, x: &NamedArray) -> Result<&'static str> {
        Ok(self.axis(x)?.name())
    }

    /// The names of all axes of `x`, in any order.
    pub fn order(&mut self, x: &NamedArray) -> Vec<&'static str> {
        let names = shuffled(x.axes(), &mut self.rng).iter().map(Axis::name).collect();
        self.noted(names)
    }

    /// The names of one or more axes of `x`, if it has any.
    pub fn names(&mut self, x: &NamedArray) -> Vec<&'static str> {
        let count = self.rng.random_range(1..=x.axes().len().max(1));
        let names = shuffled(x.axes(), &mut self.rng).iter().take(count).map(Axis::name).collect();
        self.noted(names)
    }

    /// `x`, sharded in some way if the program runs on a mesh.
    pub fn sharded(&mut self, x: &NamedArray) -> Result<NamedArray> {
        let mut rng = Rng::seed_from_u64(self.rng.random());
        self.mesh.map_or(Ok(x.clone()), |mesh| shard_at_random(x, mesh, &mut rng))
    }

    /// Asks for other operands unless `condition` holds.
    pub fn require(&self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(Error::other("the operands do not suit the operation")) }
    }
}
