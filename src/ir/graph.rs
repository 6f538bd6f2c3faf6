//! Building graphs, and dataflow analyses on them.
//!
//! The analyses work on marks: one boolean for each variable, operand or result. Autodiff marks the values that have a
//! tangent, and `vmap` marks the values that are batched.

use std::ops::Range;

use smallvec::SmallVec;

use super::primitive::{Control, Equation, Graph, Primitive, Scan, While};
use crate::axis::{Name, Type};
use crate::origin::Origin;

impl Graph {
    /// Declares the next input, and returns its variable.
    pub fn add_input(&mut self, ty: Type) -> usize {
        self.inputs.push(self.types.len());
        self.types.push(ty);
        self.types.len() - 1
    }

    /// Appends an equation whose results have `types`, and returns their variables.
    pub fn add_equation(
        &mut self,
        primitive: Primitive,
        args: SmallVec<[usize; 3]>,
        types: impl IntoIterator<Item = Type>,
    ) -> Range<usize> {
        let first = self.types.len();
        self.types.extend(types);
        self.equations.push(Equation { primitive, args, results: first..self.types.len(), origin: Origin::current() });
        first..self.types.len()
    }

    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|&var| &self.types[var])
    }

    /// Marks `sources` and every variable that depends on them.
    pub fn downstream_of(&self, sources: &[usize]) -> Vec<bool> {
        let mut marked = vec![false; self.types.len()];
        sources.iter().for_each(|&var| marked[var] = true);
        for equation in &self.equations {
            let depends = equation.args.iter().any(|&var| marked[var]);
            marked[equation.results.clone()].fill(depends);
        }
        marked
    }

    /// Removes dead equations, which no output or effect depends on. Returns whether each variable is live.
    pub fn prune(&mut self) -> Vec<bool> {
        let mut live = vec![false; self.types.len()];
        self.outputs.iter().for_each(|&var| live[var] = true);
        let is_needed = |equation: &Equation, live: &[bool]| {
            live[equation.results.clone()].contains(&true) || equation.primitive.has_effects()
        };
        for equation in self.equations.iter().rev() {
            if is_needed(equation, &live) {
                equation.args.iter().for_each(|&var| live[var] = true);
            }
        }
        self.equations.retain(|equation| is_needed(equation, &live));
        live
    }

    /// Marks the variables that depend on the marked inputs. A mark spreads only to results for which `propagates` is
    /// true.
    pub fn reached(&self, inputs: &[bool], propagates: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let mut marked = vec![false; self.types.len()];
        self.inputs.iter().zip(inputs).for_each(|(&var, &mark)| marked[var] = mark);
        for equation in &self.equations {
            let args: SmallVec<[bool; 4]> = equation.args.iter().map(|&var| marked[var]).collect();
            let results = equation.primitive.control().map(|control| control.reached_results(&args, propagates));
            for (index, var) in equation.results.clone().enumerate() {
                let reached = results.as_ref().map_or_else(|| args.contains(&true), |results| results[index]);
                marked[var] = reached && propagates(&equation.primitive, &self.types[var]);
            }
        }
        marked
    }

    /// Like [`Self::reached`], but returns only the marks of the outputs.
    pub fn reached_outputs(&self, inputs: &[bool], propagates: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let marked = self.reached(inputs, propagates);
        self.outputs.iter().map(|&var| marked[var]).collect()
    }

    /// Whether any variable or scan, in this graph or its subgraphs, has an axis called `name`.
    pub fn mentions(&self, name: Name) -> bool {
        let in_equation = |equation: &Equation| {
            let is_scanned =
                matches!(equation.primitive.control(), Some(Control::Scan(scan)) if scan.over.axis.name == name);
            is_scanned || equation.primitive.subgraphs().iter().any(|graph| graph.mentions(name))
        };
        self.types.iter().any(|ty| ty.has(name)) || self.equations.iter().any(in_equation)
    }

    /// Calls `visit` on each equation of this graph and its subgraphs, along with the graph that contains the equation.
    pub fn for_each_equation<'g>(&'g self, visit: &mut impl FnMut(&'g Self, &'g Equation)) {
        for equation in &self.equations {
            visit(self, equation);
            equation.primitive.subgraphs().iter().for_each(|graph| graph.for_each_equation(visit));
        }
    }
}

impl Control {
    /// Marks the results that depend on the marked operands.
    pub fn reached_results(&self, args: &[bool], propagates: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        match self {
            Self::Scan(scan) => {
                let fixed_point = scan.fixed_point(args, propagates);
                let mut results = scan.body.reached_outputs(&fixed_point, propagates);
                // A scan of zero iterations returns its initial carries, so their marks count too.
                results[..scan.carries].copy_from_slice(&fixed_point[..scan.carries]);
                results
            }
            Self::While(while_loop) => while_loop.fixed_point(args, propagates)[..while_loop.carries].to_vec(),
            Self::Switch(branches) => {
                let mut results = vec![args[0]; branches[0].outputs.len()];
                for branch in branches {
                    let reached = branch.reached_outputs(&args[1..], propagates);
                    results.iter_mut().zip(reached).for_each(|(result, reached)| *result |= reached);
                }
                results
            }
            Self::Remat(body, _) | Self::Lists(_, body) => body.reached_outputs(args, propagates),
            Self::Attention(_, body) => vec![args.contains(&true); body.outputs.len()],
            // A custom VJP may have dependencies that its forward pass does not have.
            Self::CustomVjp(custom) => vec![args.contains(&true); custom.forward().outputs.len()],
        }
    }
}

impl Scan {
    /// The marks of the operands, plus those that the carries acquire in any iteration.
    pub fn fixed_point(&self, args: &[bool], propagates: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        carry_fixed_point(&self.body, self.carries, args, propagates)
    }
}

impl While {
    /// Like [`Scan::fixed_point`]. A marked condition marks every carry, because it decides the number of iterations.
    pub fn fixed_point(&self, args: &[bool], propagates: &dyn Fn(&Primitive, &Type) -> bool) -> Vec<bool> {
        let [condition, body] = &self.graphs;
        let mut marks = carry_fixed_point(body, self.carries, args, propagates);
        if condition.reached_outputs(&marks, propagates)[0] {
            marks[..self.carries].fill(true);
        }
        marks
    }
}

/// Propagates marks through a loop body repeatedly, until no further carry becomes marked.
fn carry_fixed_point(
    body: &Graph,
    carries: usize,
    args: &[bool],
    propagates: &dyn Fn(&Primitive, &Type) -> bool,
) -> Vec<bool> {
    let mut marks = args.to_vec();
    loop {
        let outputs = body.reached_outputs(&marks, propagates);
        let newly_marked: Vec<usize> = (0..carries).filter(|&carry| outputs[carry] && !marks[carry]).collect();
        if newly_marked.is_empty() {
            return marks;
        }
        newly_marked.into_iter().for_each(|carry| marks[carry] = true);
    }
}
