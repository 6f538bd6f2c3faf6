//! Building and analysing graphs.

use std::ops::Range;

use smallvec::SmallVec;

use super::primitive::{Control, Graph, Primitive, Scan, Step};
use crate::axis::{Name, Type};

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
        self.steps.push(Step { primitive, args, results: first..self.types.len() });
        first..self.types.len()
    }

    /// Removes the steps that no output needs, and tells which variables are needed.
    pub fn prune(&mut self) -> Vec<bool> {
        let mut live = vec![false; self.types.len()];
        self.outputs.iter().for_each(|&var| live[var] = true);
        for step in self.steps.iter().rev() {
            if step.results.clone().any(|var| live[var]) {
                step.args.iter().for_each(|&var| live[var] = true);
            }
        }
        self.steps.retain(|step| step.results.clone().any(|var| live[var]));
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

    fn reached_outputs(&self, inputs: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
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
    pub fn each_step<'g>(&'g self, meet: &mut impl FnMut(&'g Self, &'g Step)) {
        for step in &self.steps {
            meet(self, step);
            step.primitive.subgraphs().iter().for_each(|graph| graph.each_step(meet));
        }
    }
}

impl Control {
    /// Marks the results that the marked operands reach.
    fn reached_results(&self, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        match self {
            Self::Scan(scan) => {
                let settled = scan.settled(args, passes);
                let mut results = scan.body.reached_outputs(&settled, passes);
                // A loop of no steps hands its carries on.
                results[..scan.carries].copy_from_slice(&settled[..scan.carries]);
                results
            }
            Self::Remat(body) => body.reached_outputs(args, passes),
        }
    }
}

impl Scan {
    /// The marks on the operands, with those that the carries pick up in any later step.
    pub fn settled(&self, args: &[bool], passes: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let mut marks = args.to_vec();
        loop {
            let outputs = self.body.reached_outputs(&marks, passes);
            let gained: Vec<usize> = (0..self.carries).filter(|&carry| outputs[carry] && !marks[carry]).collect();
            if gained.is_empty() {
                return marks;
            }
            gained.into_iter().for_each(|carry| marks[carry] = true);
        }
    }
}
