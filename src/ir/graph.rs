//! Building and analysing graphs.

use std::ops::Range;

use smallvec::SmallVec;

use super::primitive::{Control, Equation, Graph, Primitive, Scan, While};
use crate::axis::{Name, Type};
use crate::origin::Origin;

impl Graph {
    pub fn add_input(&mut self, ty: Type) -> usize {
        self.inputs.push(self.types.len());
        self.types.push(ty);
        self.types.len() - 1
    }

    pub fn add_step(
        &mut self,
        primitive: Primitive,
        args: SmallVec<[usize; 3]>,
        types: impl IntoIterator<Item = Type>,
    ) -> Range<usize> {
        let first = self.types.len();
        self.types.extend(types);
        self.steps.push(Equation { primitive, args, results: first..self.types.len(), origin: Origin::current() });
        first..self.types.len()
    }

    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|&var| &self.types[var])
    }

    /// Marks `sources` and all that is computed from them.
    pub fn downstream_of(&self, sources: &[usize]) -> Vec<bool> {
        let mut marked = vec![false; self.types.len()];
        sources.iter().for_each(|&var| marked[var] = true);
        for step in &self.steps {
            let depends = step.args.iter().any(|&var| marked[var]);
            marked[step.results.clone()].fill(depends);
        }
        marked
    }

    /// Removes the steps that no output or effect needs, and tells which variables are needed.
    pub fn prune(&mut self) -> Vec<bool> {
        let mut live = vec![false; self.types.len()];
        self.outputs.iter().for_each(|&var| live[var] = true);
        let stays =
            |step: &Equation, live: &[bool]| live[step.results.clone()].contains(&true) || step.primitive.has_effects();
        for step in self.steps.iter().rev() {
            if stays(step, &live) {
                step.args.iter().for_each(|&var| live[var] = true);
            }
        }
        self.steps.retain(|step| stays(step, &live));
        live
    }

    /// Marks the variables that the marked inputs reach, through the results that `passes` allows.
    pub fn reached(&self, inputs: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let mut marked = vec![false; self.types.len()];
        self.inputs.iter().zip(inputs).for_each(|(&var, &mark)| marked[var] = mark);
        for step in &self.steps {
            let args: SmallVec<[bool; 4]> = step.args.iter().map(|&var| marked[var]).collect();
            let results = step.primitive.control().map(|control| control.reached_results(&args, passes));
            for (index, var) in step.results.clone().enumerate() {
                let reached = results.as_ref().map_or_else(|| args.contains(&true), |results| results[index]);
                marked[var] = reached && passes(&step.primitive, &self.types[var]);
            }
        }
        marked
    }

    pub fn reached_outputs(&self, inputs: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let marked = self.reached(inputs, passes);
        self.outputs.iter().map(|&var| marked[var]).collect()
    }

    /// Whether any value here, or in a graph inside, has an axis called `name`.
    pub fn mentions(&self, name: Name) -> bool {
        self.types.iter().any(|ty| ty.has(name))
            || self.steps.iter().any(
                |step| matches!(step.primitive.control(), Some(Control::Scan(scan)) if scan.over.axis.name == name),
            )
            || self.steps.iter().flat_map(|step| step.primitive.subgraphs()).any(|graph| graph.mentions(name))
    }

    /// Shows `meet` each step here and in the graphs inside, with the graph that it is in.
    pub fn each_step<'g>(&'g self, meet: &mut impl FnMut(&'g Self, &'g Equation)) {
        for step in &self.steps {
            meet(self, step);
            step.primitive.subgraphs().iter().for_each(|graph| graph.each_step(meet));
        }
    }
}

impl Control {
    /// Marks the results that the marked operands reach.
    pub fn reached_results(&self, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        match self {
            Self::Scan(scan) => {
                let settled = scan.settled(args, passes);
                let mut results = scan.body.reached_outputs(&settled, passes);
                // A loop of no steps hands its carries on.
                results[..scan.carries].copy_from_slice(&settled[..scan.carries]);
                results
            }
            Self::While(looped) => looped.settled(args, passes)[..looped.carries].to_vec(),
            Self::Switch(branches) => {
                let mut results = vec![args[0]; branches[0].outputs.len()];
                for branch in branches {
                    let reached = branch.reached_outputs(&args[1..], passes);
                    results.iter_mut().zip(reached).for_each(|(result, reached)| *result |= reached);
                }
                results
            }
            Self::Remat(body, _) | Self::Lists(_, body) => body.reached_outputs(args, passes),
            Self::Attention(_, body) => vec![args.contains(&true); body.outputs.len()],
            // The user's gradient need not follow the forward pass.
            Self::CustomVjp(custom) => vec![args.contains(&true); custom.graphs[0].outputs.len()],
        }
    }
}

impl Scan {
    /// The marks on the operands, with those that the carries pick up in any later step.
    pub fn settled(&self, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        settle(&self.body, self.carries, args, passes)
    }
}

impl While {
    /// As [`Scan::settled`]. A mark on the condition reaches every carry, through the number of steps.
    pub fn settled(&self, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let [condition, body] = &self.graphs;
        let mut marks = settle(body, self.carries, args, passes);
        if condition.reached_outputs(&marks, passes)[0] {
            marks[..self.carries].fill(true);
        }
        marks
    }
}

fn settle(body: &Graph, carries: usize, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
    let mut marks = args.to_vec();
    loop {
        let outputs = body.reached_outputs(&marks, passes);
        let gained: Vec<usize> = (0..carries).filter(|&carry| outputs[carry] && !marks[carry]).collect();
        if gained.is_empty() {
            return marks;
        }
        gained.into_iter().for_each(|carry| marks[carry] = true);
    }
}
