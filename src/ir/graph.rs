//! Building and analysing graphs.

use std::ops::Range;

use smallvec::SmallVec;

use super::primitive::{Graph, Primitive, Scan, Step};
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
            let results = match &step.primitive {
                Primitive::Scan(scan) => Some(scan.body.reached_outputs(&scan.settled(&args, passes), passes)),
                Primitive::Remat(body) => Some(body.reached_outputs(&args, passes)),
                _ => None,
            };
            for (index, var) in step.results.clone().enumerate() {
                let reached = match (&step.primitive, &results) {
                    // A loop of no steps hands its carries on.
                    (Primitive::Scan(scan), Some(results)) => results[index] || (index < scan.carries && args[index]),
                    (_, Some(results)) => results[index],
                    _ => args.contains(&true),
                };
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
            || self.steps.iter().any(|step| match &step.primitive {
                Primitive::Scan(scan) => scan.over.axis.name == name || scan.body.mentions(name),
                Primitive::Remat(body) => body.mentions(name),
                _ => false,
            })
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
