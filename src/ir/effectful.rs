//! What transforms do with the effects in a graph, so that each happens once and for the right entries.

use std::sync::Arc;

use super::primitive::{Control, Equation, Graph, Primitive};
use crate::axis::{Name, Type};
use crate::dtype::DType;

impl Primitive {
    /// The graphs that run when this does: all but the backward pass of a custom gradient.
    pub fn running_graphs(&self) -> &[Arc<Graph>] {
        match self.control() {
            Some(Control::CustomVjp(custom)) => &custom.graphs[..1],
            _ => self.subgraphs(),
        }
    }

    pub fn has_effects(&self) -> bool {
        matches!(self, Self::Effect(_)) || self.running_graphs().iter().any(|graph| graph.has_effects())
    }

    fn subgraphs_mut(&mut self) -> &mut [Arc<Graph>] {
        match self {
            Self::Control(control) => control.graphs_mut(),
            _ => &mut [],
        }
    }

    /// Whether it has effects, or its gradient has.
    fn has_effects_in_any_pass(&self) -> bool {
        matches!(self, Self::Effect(_)) || self.subgraphs().iter().any(|graph| graph.has_effects_in_any_pass())
    }
}

impl Equation {
    /// Whether any operand is marked.
    pub fn reads(&self, marked: &[bool]) -> bool {
        self.args.iter().any(|&var| marked[var])
    }

    /// Takes the effects out, and tells whether anything is left. Those of a gradient stay.
    fn silence(&mut self) -> bool {
        if self.primitive.has_effects() {
            let running_count = self.primitive.running_graphs().len();
            self.primitive.subgraphs_mut()[..running_count].iter_mut().for_each(|graph| *graph = graph.silenced());
        }
        !self.results.is_empty()
    }
}

impl Graph {
    pub fn has_effects(&self) -> bool {
        self.equations.iter().any(|equation| equation.primitive.has_effects())
    }

    fn has_effects_in_any_pass(&self) -> bool {
        self.equations.iter().any(|equation| equation.primitive.has_effects_in_any_pass())
    }

    /// The graph for computing the same values again, without showing or checking them again.
    pub fn silenced(self: &Arc<Self>) -> Arc<Self> {
        let mut graph = self.clone();
        if self.has_effects() {
            Arc::make_mut(&mut graph).equations.retain_mut(Equation::silence);
        }
        graph
    }

    /// Two graphs that share the effects out: the steps that read nothing `late`, and all steps with only the
    /// effects of the others.
    pub fn split_effects(&self, late: &[bool]) -> (Self, Self) {
        let (mut early, mut all) = (self.clone(), self.clone());
        early.equations.retain(|equation| !equation.reads(late));
        all.equations.retain_mut(|equation| equation.reads(late) || equation.silence());
        (early, all)
    }

    /// Tells each effect that the axis `private` of a `vmap` stands for `public`.
    pub fn name_mapped_axis(&mut self, private: Name, public: Name) {
        for equation in self.equations.iter_mut().filter(|equation| equation.primitive.has_effects_in_any_pass()) {
            if let Primitive::Effect(effect) = &mut equation.primitive {
                Arc::make_mut(effect).mapped.push((private, public));
            }
            let graphs = equation.primitive.subgraphs_mut().iter_mut();
            graphs.for_each(|graph| Arc::make_mut(graph).name_mapped_axis(private, public));
        }
    }

    /// The graph with one more input, a boolean scalar that guards all its effects, if it has any.
    pub fn guarded(&self) -> Option<Self> {
        self.has_effects_in_any_pass().then(|| self.with_guard())
    }

    /// Every graph of a primitive takes the primitive's last operand last.
    fn with_guard(&self) -> Self {
        let mut graph = self.clone();
        let guard = graph.add_input(Type::scalar(DType::Bool));
        for equation in graph.equations.iter_mut().filter(|equation| equation.primitive.has_effects_in_any_pass()) {
            equation.args.push(guard);
            equation.primitive.subgraphs_mut().iter_mut().for_each(|inner| *inner = Arc::new(inner.with_guard()));
        }
        graph
    }
}
