//! A random program: inputs, and steps that each apply an operation to earlier values.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use axtree::devices::Mesh;
use axtree::prelude::*;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::Rng;
use super::draw::{Draw, Operands};
use super::elements::{Content, Elements};
use super::operations::{OPERATIONS, Operation};

/// No array has more elements than this.
const LARGEST: usize = 5 << 18;

#[derive(Clone)]
pub struct Node {
    pub shape: NamedArray,
    pub source: Source,
}

#[derive(Clone)]
pub enum Source {
    Input {
        seed: u64,
        content: Content,
    },
    /// An input that holds what a step gave before it was cut out.
    Cut(Elements),
    Step(Step),
    /// Nothing needs this value any more.
    Unused,
}

#[derive(Clone)]
pub struct Step {
    pub operation: &'static Operation,
    pub operands: Vec<usize>,
    seed: u64,
    notes: String,
}

#[derive(Clone)]
pub struct Program {
    pub seed: u64,
    axes: Vec<Axis>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

fn draw_axes(rng: &mut Rng) -> Vec<Axis> {
    const TINY: &[usize] = &[0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 4, 5, 8, 8];
    const SMALL: &[usize] = &[1, 2, 4, 8, 8, 12, 16, 17, 32];
    // XLA has other kernels from a few dozen elements on, and the lowering other forms from a million terms on.
    const WIDE: &[usize] = &[64, 100, 128, 256, 263];
    const LONG: &[usize] = &[1024, 4100, 32000];
    let profiles = [
        (10, [TINY, TINY, TINY, TINY]),
        (5, [SMALL, SMALL, SMALL, TINY]),
        (2, [WIDE, WIDE, SMALL, TINY]),
        (1, [WIDE, WIDE, WIDE, TINY]),
        (2, [LONG, SMALL, SMALL, TINY]),
    ];
    let mut profile = profiles.choose_weighted(rng, |profile| profile.0).unwrap().1;
    profile.shuffle(rng);
    ["a", "b", "c", "d"]
        .into_iter()
        .zip(profile)
        .map(|(name, sizes)| Axis::new(name, *sizes.choose(rng).unwrap()))
        .collect()
}

/// The operation that scores highest for `seed`. So a new row of the table changes only the programs that use it.
fn draw_operation(seed: u64) -> &'static Operation {
    let score = |operation: &&Operation| {
        let mut hasher = DefaultHasher::new();
        (seed, operation.name).hash(&mut hasher);
        hasher.finish()
    };
    OPERATIONS.iter().max_by_key(score).unwrap()
}

impl Program {
    /// The program of `seed`. Making it needs no XLA.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::seed_from_u64(seed);
        let mut program = Self { seed, axes: draw_axes(&mut rng), nodes: Vec::new(), outputs: Vec::new() };
        for _ in 0..rng.random_range(2..=8) {
            program.add_step(draw_operation(rng.random()), &mut Rng::seed_from_u64(rng.random()));
        }
        let is_output = |&node: &usize| !program.is_operand(node) || rng.random_bool(0.2);
        program.outputs = program.steps().map(|(node, _)| node).filter(is_output).collect();
        program
    }

    /// A program of one step, if operands for it are found.
    pub fn of(operation: &'static Operation, seed: u64) -> Option<Self> {
        let mut rng = Rng::seed_from_u64(seed);
        let mut program = Self { seed, axes: draw_axes(&mut rng), nodes: Vec::new(), outputs: Vec::new() };
        program.add_step(operation, &mut rng);
        program.outputs = vec![program.nodes.len().checked_sub(1)?];
        Some(program)
    }

    /// Tries `operation` on shapes until it accepts what it has drawn.
    fn add_step(&mut self, operation: &'static Operation, rng: &mut Rng) {
        for _ in 0..40 {
            let (seed, mut nodes, mut operands) = (rng.random(), self.nodes.clone(), Vec::new());
            let choice = Operands::Chosen { nodes: &mut nodes, chosen: &mut operands, rng };
            let mut draw = Draw::new(seed, &self.axes, choice, None);
            let Ok(shape) = eval_shape(|| (operation.apply)(&draw.array(), &mut draw)) else { continue };
            let notes = draw.notes.join(", ");
            nodes.push(Node { shape, source: Source::Step(Step { operation, operands, seed, notes }) });
            if nodes.iter().all(|node| node.shape.size() <= LARGEST) {
                self.nodes = nodes;
                return;
            }
        }
    }

    pub fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, &Step)> {
        self.nodes.iter().enumerate().filter_map(|(index, node)| match &node.source {
            Source::Step(step) => Some((index, step)),
            _ => None,
        })
    }

    pub fn is_operand(&self, node: usize) -> bool {
        self.steps().any(|(_, step)| step.operands.contains(&node))
    }

    pub fn operations(&self) -> impl Iterator<Item = &'static str> {
        self.steps().map(|(_, step)| step.operation.name)
    }

    pub fn largest_array(&self) -> usize {
        self.nodes.iter().map(|node| node.shape.size()).max().unwrap_or(0)
    }

    pub fn input_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| matches!(self.nodes[node].source, Source::Input { .. } | Source::Cut(_)))
    }

    pub fn input_shapes(&self) -> Vec<NamedArray> {
        self.input_nodes().map(|node| self.nodes[node].shape.clone()).collect()
    }

    pub fn inputs(&self) -> Vec<Elements> {
        self.nodes.iter().filter_map(Node::elements).collect()
    }

    /// The outputs for `inputs`. Each step's result passes through `after`, with its node.
    pub fn run(
        &self,
        inputs: &[NamedArray],
        mesh: Option<&Mesh>,
        mut after: impl FnMut(usize, NamedArray) -> Result<NamedArray>,
    ) -> Result<Vec<NamedArray>> {
        self.run_steps(inputs, |node, step, operands| after(node, self.apply(step, operands, mesh)?))
    }

    /// The outputs for `inputs`, with `rule` in place of each step.
    pub fn run_steps(
        &self,
        inputs: &[NamedArray],
        mut rule: impl FnMut(usize, &Step, Vec<NamedArray>) -> Result<NamedArray>,
    ) -> Result<Vec<NamedArray>> {
        let (mut inputs, mut values) = (inputs.iter(), Vec::<NamedArray>::new());
        for (index, node) in self.nodes.iter().enumerate() {
            values.push(match &node.source {
                Source::Step(step) => rule(index, step, step.operands.iter().map(|&at| values[at].clone()).collect())?,
                Source::Unused => node.shape.clone(),
                Source::Input { .. } | Source::Cut(_) => inputs.next().expect("an array for each input").clone(),
            });
        }
        Ok(self.outputs.iter().map(|&node| values[node].clone()).collect())
    }

    pub fn apply(&self, step: &Step, operands: Vec<NamedArray>, mesh: Option<&Mesh>) -> Result<NamedArray> {
        let mut draw = Draw::new(step.seed, &self.axes, Operands::Given(operands.into_iter()), mesh);
        (step.operation.apply)(&draw.array(), &mut draw)
    }

    /// This program with only what `outputs` need.
    fn narrowed(&self, outputs: Vec<usize>) -> Self {
        let mut program = Self { outputs, ..self.clone() };
        for node in (0..self.nodes.len()).rev() {
            if !program.outputs.contains(&node) && !program.is_operand(node) {
                program.nodes[node].source = Source::Unused;
            }
        }
        program
    }

    /// This program without the step `node`. Later steps read its eager result from an input instead,
    /// and the steps that only it used become outputs.
    pub fn without(&self, node: usize) -> Result<Self> {
        let mut program = self.clone();
        if self.is_operand(node) {
            let before = self.narrowed(vec![node]);
            let inputs = before.inputs().iter().map(Elements::upload).collect::<Result<Vec<_>>>()?;
            let result = before.run(&inputs, None, |_, result| Ok(result))?.remove(0);
            if result.dtype() == DType::Key {
                return Ok(program);
            }
            program.nodes[node].source = Source::Cut(Elements::of(&result)?);
        } else {
            program.nodes[node].source = Source::Unused;
        }
        let steps = program.steps().map(|(node, _)| node);
        Ok(program.narrowed(steps.filter(|node| self.outputs.contains(node) || !program.is_operand(*node)).collect()))
    }
}

impl Node {
    fn elements(&self) -> Option<Elements> {
        let (axes, dtype) = (self.shape.axes(), self.shape.dtype());
        match self.source {
            Source::Input { seed, content } => {
                Some(Elements::draw(axes, dtype, content, &mut Rng::seed_from_u64(seed)))
            }
            Source::Cut(ref elements) => Some(elements.clone()),
            Source::Step(_) | Source::Unused => None,
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, node) in self.nodes.iter().enumerate() {
            let value = match (&node.source, node.elements()) {
                (Source::Step(step), _) => format!("{}({})", step.operation.name, step.notes),
                (_, Some(elements)) => elements.to_string(),
                _ => continue,
            };
            let axes: Vec<String> = node.shape.axes().iter().map(Axis::to_string).collect();
            let mark = if self.outputs.contains(&index) { "output" } else { "" };
            writeln!(f, "{mark:>8} v{index}: {}[{}] = {value}", node.shape.dtype(), axes.join(", "))?;
        }
        Ok(())
    }
}
