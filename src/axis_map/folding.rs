//! Guesses the stacks of layers and experts from tensor names and shapes, when no map describes them.
//!
//! *Folding* a name replaces its layer numbers with placeholders, so that the same tensor of every layer has one name.

use std::collections::{BTreeMap, BTreeSet};

use super::pattern::layer_number;

/// A segment of a tensor's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NameSegment<'a> {
    Text(&'a str),
    /// A number that indexes a stack. This holds the stack's index in [`Folding::stacks`].
    Stack(usize),
}

/// A numbered sequence of modules, such as layers or experts.
pub(super) struct Stack<'a> {
    /// The name segments before the number.
    pub path: Vec<NameSegment<'a>>,
    pub len: usize,
}

impl Stack<'_> {
    pub fn is_nested(&self) -> bool {
        self.path.iter().any(|part| matches!(part, NameSegment::Stack(_)))
    }

    pub fn is_of_experts(&self) -> bool {
        matches!(self.path.last(), Some(NameSegment::Text(last)) if last.contains("expert"))
    }
}

/// The stacks that were found, and the tensors' names in terms of them.
pub(super) struct Folding<'a> {
    /// The folded name of each tensor.
    pub names: Vec<Vec<NameSegment<'a>>>,
    pub stacks: Vec<Stack<'a>>,
}

/// The tensors of one layer: for each, the name segments after the layer's number, and the shape.
type LayerTensors<'a> = BTreeSet<(Vec<NameSegment<'a>>, &'a [usize])>;

/// A possible stack: the tensors whose names have a number after the same prefix.
#[derive(Default)]
struct StackCandidate<'a> {
    members: Vec<usize>,
    entries: BTreeMap<usize, LayerTensors<'a>>,
}

impl<'a> Folding<'a> {
    pub fn of(tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Self {
        let (names, shapes): (Vec<Vec<NameSegment>>, Vec<_>) =
            tensors.map(|(name, shape)| (name.split('.').map(NameSegment::Text).collect(), shape)).unzip();
        let mut folding = Self { names, stacks: Vec::new() };
        let mut remaining: Vec<usize> = (0..shapes.len()).collect();
        // No real model has more segments than this, and the limit bounds the time spent on a bad file.
        for depth in 0..32 {
            remaining.retain(|&tensor| depth < folding.names[tensor].len());
            let mut groups: BTreeMap<Vec<NameSegment>, StackCandidate> = BTreeMap::new();
            for &tensor in &remaining {
                let name = &folding.names[tensor];
                let NameSegment::Text(text) = name[depth] else { continue };
                let Some(number) = layer_number(text) else { continue };
                let StackCandidate { members, entries } = groups.entry(name[..depth].to_vec()).or_default();
                members.push(tensor);
                entries.entry(number).or_default().insert((name[depth + 1..].to_vec(), shapes[tensor]));
            }
            for (path, StackCandidate { members, entries }) in groups {
                let stack = Stack { path, len: entries.keys().max().map_or(0, |last| last.saturating_add(1)) };
                if is_stack(&stack, &entries.values().collect::<Vec<_>>()) {
                    for tensor in members {
                        folding.names[tensor][depth] = NameSegment::Stack(folding.stacks.len());
                    }
                    folding.stacks.push(stack);
                }
            }
        }
        folding
    }
}

/// Whether numbered modules form a stack. The modules of an `nn.Sequential`, such as an MLP's two matrices, are
/// numbered too, but are not one.
fn is_stack(stack: &Stack, entries: &[&LayerTensors]) -> bool {
    let has_stack_name =
        matches!(stack.path.last(), Some(NameSegment::Text("layers" | "layer" | "blocks" | "block" | "h")));
    match stack.is_nested() {
        _ if stack.is_of_experts() => true,
        true => entries.len() == stack.len && stack.len > 1 && entries.windows(2).all(|pair| pair[0] == pair[1]),
        // Layers can be of several kinds, but some neighbours have a tensor in common.
        false => {
            has_stack_name
                || entries.windows(2).any(|pair| pair[0].intersection(pair[1]).any(|(rest, _)| rest.len() > 1))
        }
    }
}
