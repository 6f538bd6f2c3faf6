//! Finding the stacks among tensors that no map describes, from their names and shapes.

use std::collections::{BTreeMap, BTreeSet};

use super::pattern::layer_number;

/// A segment of a tensor's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NameSegment<'a> {
    Text(&'a str),
    /// A number that counts the entries of this one of [`Folding::stacks`].
    Stack(usize),
}

pub(super) struct Stack<'a> {
    /// The segments before its number.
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

pub(super) struct Folding<'a> {
    /// The name of each tensor.
    pub names: Vec<Vec<NameSegment<'a>>>,
    pub stacks: Vec<Stack<'a>>,
}

/// The rest of the name and the shape of each tensor under one number.
type LayerTensors<'a> = BTreeSet<(Vec<NameSegment<'a>>, &'a [usize])>;

/// The tensors that have a number after the same segments.
#[derive(Default)]
struct Candidate<'a> {
    members: Vec<usize>,
    entries: BTreeMap<usize, LayerTensors<'a>>,
}

impl<'a> Folding<'a> {
    pub fn of(tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Self {
        let (names, shapes): (Vec<Vec<NameSegment>>, Vec<_>) =
            tensors.map(|(name, shape)| (name.split('.').map(NameSegment::Text).collect(), shape)).unzip();
        let mut folding = Self { names, stacks: Vec::new() };
        let mut open: Vec<usize> = (0..shapes.len()).collect();
        // A name with more segments than this is no model's, and would only cost time.
        for depth in 0..32 {
            open.retain(|&tensor| depth < folding.names[tensor].len());
            let mut groups: BTreeMap<Vec<NameSegment>, Candidate> = BTreeMap::new();
            for &tensor in &open {
                let name = &folding.names[tensor];
                let NameSegment::Text(text) = name[depth] else { continue };
                let Some(number) = layer_number(text) else { continue };
                let Candidate { members, entries } = groups.entry(name[..depth].to_vec()).or_default();
                members.push(tensor);
                entries.entry(number).or_default().insert((name[depth + 1..].to_vec(), shapes[tensor]));
            }
            for (path, Candidate { members, entries }) in groups {
                let stack = Stack { path, len: entries.keys().max().map_or(0, |last| last.saturating_add(1)) };
                if is_stack(&stack, &entries.values().collect::<Vec<_>>()) {
                    members
                        .into_iter()
                        .for_each(|tensor| folding.names[tensor][depth] = NameSegment::Stack(folding.stacks.len()));
                    folding.stacks.push(stack);
                }
            }
        }
        folding
    }
}

/// Numbers also tell apart the steps of a sequence, such as the two matrices of an MLP, and those are no stack.
fn is_stack(stack: &Stack, entries: &[&LayerTensors]) -> bool {
    let is_named_so =
        matches!(stack.path.last(), Some(NameSegment::Text("layers" | "layer" | "blocks" | "block" | "h")));
    match stack.is_nested() {
        _ if stack.is_of_experts() => true,
        true => entries.len() == stack.len && stack.len > 1 && entries.windows(2).all(|pair| pair[0] == pair[1]),
        // Layers may be of several kinds, but they have something in common.
        false => {
            is_named_so || entries.windows(2).any(|pair| pair[0].intersection(pair[1]).any(|(rest, _)| rest.len() > 1))
        }
    }
}
