//! Helpers that let transforms run each effect exactly once, and only for the right batch entries.

use std::sync::Arc;

use super::primitive::{Control, Equation, Graph, Primitive};
use crate::axis::{Name, Type};
use crate::dtype::DType;

impl Primitive {
    /// The subgraphs that execute when this primitive does. That is all of them, except a custom VJP's backward pass.
    pub fn running_graphs(&self) -> &[Arc<Graph>] {
        match self.control() {
            Some(Control::CustomVjp(custom)) => &custom.graphs[..1],
            _ => self.subgraphs(),
        }
    }

    /// Whether executing this primitive prints or checks anything.
    pub fn has_effects(&self) -> bool {
        matches!(self, Self::Effect(_)) || self.running_graphs().iter().any(|graph| graph.has_effects())
    }

    fn subgraphs_mut(&mut self) -> &mut [Arc<Graph>] {
        match self {
            Self::Control(control) => control.graphs_mut(),
            _ => &mut [],
        }
    }

    /// Like [`Self::has_effects`], but also counts effects in the backward pass of a custom VJP.
    fn has_effects_in_any_pass(&self) -> bool {
        matches!(self, Self::Effect(_)) || self.subgraphs().iter().any(|graph| graph.has_effects_in_any_pass())
    }
}

impl Equation {
    /// Whether any operand is one of the `marked` variables.
    pub fn reads(&self, marked: &[bool]) -> bool {
        self.args.iter().any(|&var| marked[var])
    }

    /// Removes the effects from the subgraphs that execute, and returns whether the equation has results and should be
    /// kept. Effects in the backward pass of a custom VJP are not removed.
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

    /// This graph without its effects, for recomputing values without printing or checking them a second time.
    pub fn silenced(self: &Arc<Self>) -> Arc<Self> {
        let mut graph = self.clone();
        if self.has_effects() {
            Arc::make_mut(&mut graph).equations.retain_mut(Equation::silence);
        }
        graph
    }

    /// Returns two copies of the graph, such that each effect is in exactly one of them.
    ///
    /// The first has only the equations that read no `late` variable. The second has all computations, but only the
    /// effects of equations that do read a `late` variable.
    pub fn split_effects(&self, late: &[bool]) -> (Self, Self) {
        let (mut early, mut full) = (self.clone(), self.clone());
        early.equations.retain(|equation| !equation.reads(late));
        full.equations.retain_mut(|equation| equation.reads(late) || equation.silence());
        (early, full)
    }

    /// Records in every effect that the user knows the `private` axis of a `vmap` as `public`.
    pub fn name_mapped_axis(&mut self, private: Name, public: Name) {
        for equation in self.equations.iter_mut().filter(|equation| equation.primitive.has_effects_in_any_pass()) {
            if let Primitive::Effect(effect) = &mut equation.primitive {
                Arc::make_mut(effect).mapped.push((private, public));
            }
            let graphs = equation.primitive.subgraphs_mut().iter_mut();
            graphs.for_each(|graph| Arc::make_mut(graph).name_mapped_axis(private, public));
        }
    }

    /// This graph with an extra last input, a boolean scalar that guards all its effects. `None` if it has no effects.
    pub fn guarded(&self) -> Option<Self> {
        self.has_effects_in_any_pass().then(|| self.with_guard())
    }

    /// Appends the guard to each equation with effects. This works for control flow too, because every subgraph takes
    /// its primitive's last operand as its last input.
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
