//! The stack of open traces on this thread, and the one place where operations are recorded or run.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::eager;
use super::innermost::{TraceId, is_tracing, set_innermost};
use super::value::{Data, Identity, NamedArray};
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Equation, Graph, Primitive};
use crate::origin::Origin;

pub(super) type Results = SmallVec<[NamedArray; 1]>;

thread_local! {
    static STACK: RefCell<Vec<TraceFrame>> = const { RefCell::new(Vec::new()) };
    static NESTING: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, PartialEq)]
enum TracePurpose {
    RunOnce,
    Keep,
    Shapes,
}

struct TraceFrame {
    id: TraceId,
    purpose: TracePurpose,
    graph: Graph,
    /// Whether host scalars are written into the program. If not, they are arguments, so that
    /// work that is traced anew on every call compiles once for all their values.
    inlines_scalars: bool,
    /// Arrays from outside, each with the variable that stands for it.
    captured: Vec<(usize, NamedArray)>,
    captured_vars: FxHashMap<Identity, usize>,
}

impl TraceFrame {
    fn tracer(&self, var: usize) -> NamedArray {
        NamedArray::new(
            self.graph.types[var].clone(),
            Data::Traced { trace: self.id, var: var as u32, made_at: Origin::current().location },
        )
    }

    /// The variable that stands for `array`. `outer` are the traces around this one.
    fn var(&mut self, array: &NamedArray, outer: &[TraceFrame]) -> Result<usize> {
        match &array.data {
            &Data::Traced { trace, var, .. } if trace == self.id => return Ok(var as usize),
            &Data::Traced { trace, .. } if outer.iter().any(|frame| frame.id == trace) => {}
            Data::Traced { .. } | Data::Hole => return Err(array.no_values()),
            &Data::Scalar(bits) if self.inlines_scalars && array.ty.dtype() != DType::Key => {
                let constant = Primitive::Constant(array.ty.dtype(), bits);
                return Ok(self.graph.add_equation(constant, SmallVec::new(), [array.ty.clone()]).start);
            }
            Data::Device(_) | Data::Scalar(_) | Data::Placeholder(_) => {}
        }
        let var = self.graph.types.len();
        if let Some(identity) = array.identity() {
            let captured_vars = *self.captured_vars.entry(identity).or_insert(var);
            if captured_vars != var {
                return Ok(captured_vars);
            }
        }
        self.graph.types.push(array.ty.clone());
        self.captured.push((var, array.clone()));
        Ok(var)
    }
}

/// A graph, with the arrays from outside that it takes after its declared inputs.
pub(crate) struct Closure {
    pub graph: Graph,
    pub captured: Vec<NamedArray>,
}

/// One level of transforms inside transforms. Tracing, the rules and XLA all recurse through them,
/// so their number is bounded.
pub(crate) struct Nesting {
    stays_on_this_thread: PhantomData<*const ()>,
}

impl Nesting {
    const LIMIT: usize = 100;

    pub fn enter() -> Result<Self> {
        let depth = NESTING.get();
        ensure!(
            depth < Self::LIMIT,
            InvalidArgument,
            "transforms are nested more than {} deep, which is the limit; write recursion as a loop",
            Self::LIMIT
        );
        NESTING.set(depth + 1);
        Ok(Self { stays_on_this_thread: PhantomData })
    }
}

impl Drop for Nesting {
    fn drop(&mut self) {
        NESTING.set(NESTING.get() - 1);
    }
}

/// An open trace: until it is finished or dropped, operations on this thread are recorded in it.
pub(crate) struct Trace {
    depth: usize,
    _nesting: Nesting,
}

impl Trace {
    pub fn begin() -> Result<Self> {
        Self::open(TracePurpose::RunOnce)
    }

    /// A trace whose program is kept, and may as well know its scalars.
    pub fn begin_inlining_scalars() -> Result<Self> {
        Self::open(TracePurpose::Keep)
    }

    /// A trace that will be dropped, and never run.
    pub fn begin_for_shapes() -> Result<Self> {
        Self::open(TracePurpose::Shapes)
    }

    fn open(purpose: TracePurpose) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (nesting, id) = (Nesting::enter()?, NEXT_ID.fetch_add(1, Ordering::Relaxed));
        set_innermost(id);
        STACK.with_borrow_mut(|stack| {
            stack.push(TraceFrame {
                id,
                graph: Graph::default(),
                inlines_scalars: purpose == TracePurpose::Keep
                    || stack.last().is_some_and(|outer| outer.inlines_scalars),
                purpose,
                captured: Vec::new(),
                captured_vars: FxHashMap::default(),
            });
            Ok(Self { depth: stack.len() - 1, _nesting: nesting })
        })
    }

    /// Declares the next input.
    pub fn input(&self, ty: Type) -> NamedArray {
        STACK.with_borrow_mut(|stack| {
            let frame = &mut stack[self.depth];
            let var = frame.graph.add_input(ty);
            frame.tracer(var)
        })
    }

    /// Closes the trace, keeping only what `outputs` need.
    pub fn finish<'a>(self, outputs: impl IntoIterator<Item = &'a NamedArray>) -> Result<Closure> {
        STACK.with_borrow_mut(|stack| {
            let mut frame = stack.remove(self.depth);
            frame.graph.outputs = outputs.into_iter().map(|array| frame.var(array, stack)).collect::<Result<_>>()?;
            let live = frame.graph.prune();
            let (vars, captured): (Vec<_>, _) = frame.captured.into_iter().filter(|(var, _)| live[*var]).unzip();
            frame.graph.inputs.extend(vars);
            Ok(Closure { graph: frame.graph, captured })
        })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        STACK.with_borrow_mut(|stack| {
            stack.truncate(self.depth);
            set_innermost(stack.last().map_or(0, |frame| frame.id));
        });
    }
}

/// Whether the innermost trace is that of `eval_shape`.
pub(crate) fn only_shapes_matter() -> bool {
    STACK.with_borrow(|stack| stack.last().is_some_and(|frame| frame.purpose == TracePurpose::Shapes))
}

/// The primitive and the operands that gave `array`, if an open trace recorded them.
pub(crate) fn producer(array: &NamedArray) -> Option<(Primitive, Vec<NamedArray>)> {
    let Data::Traced { trace, var, .. } = array.data else { return None };
    let (var, by_trace) = (var as usize, |frame: &&TraceFrame| frame.id == trace);
    STACK.with_borrow(|stack| {
        let frame = stack.iter().find(by_trace)?;
        let equations = &frame.graph.equations;
        let equation = equations
            .get(equations.partition_point(|equation| equation.results.end <= var))
            .filter(|equation| equation.results.contains(&var))?;
        // An operand from an outer trace is given as that trace knows it, so that it can be followed further.
        let operand = |&var: &usize| {
            frame
                .captured
                .iter()
                .find(|captured| captured.0 == var)
                .map_or_else(|| frame.tracer(var), |captured| captured.1.clone())
        };
        Some((equation.primitive.clone(), equation.args.iter().map(operand).collect()))
    })
}

/// Applies a primitive: records it in the innermost trace or, with none open, runs it.
pub(super) fn apply(primitive: Primitive, args: &[&NamedArray]) -> Result<Results> {
    let types = primitive.result_types(&args.iter().map(|arg| &arg.ty).collect::<SmallVec<[_; 4]>>())?;
    STACK.with_borrow_mut(|stack| match stack.split_last_mut() {
        Some((frame, outer)) => {
            let vars = args.iter().map(|arg| frame.var(arg, outer)).collect::<Result<_>>()?;
            Ok(frame.graph.add_equation(primitive, vars, types).map(|var| frame.tracer(var)).collect())
        }
        None => {
            let mut graph = Graph::default();
            let vars = args.iter().map(|arg| graph.add_input(arg.ty.clone())).collect();
            graph.outputs = graph.add_equation(primitive, vars, types).collect();
            eager::run(graph, args)
        }
    })
}

/// Computes the arrays that `work` returns in one program, unless a trace is open already.
pub(crate) fn fused<A: Arrays>(work: impl FnOnce() -> Result<A>) -> Result<A> {
    if is_tracing() {
        return work();
    }
    let trace = Trace::begin()?;
    let mut outputs = work()?;
    let Closure { graph, captured } = trace.finish(outputs.arrays().iter())?;
    let results: Results = eager::run(graph, &captured.iter().collect::<SmallVec<[_; 4]>>())?;
    outputs.arrays().iter_mut().zip(results).for_each(|(output, result)| *output = result);
    Ok(outputs)
}

/// One array or several.
pub trait Arrays {
    fn arrays(&mut self) -> &mut [NamedArray];
}

impl Arrays for NamedArray {
    fn arrays(&mut self) -> &mut [NamedArray] {
        std::slice::from_mut(self)
    }
}

impl Arrays for Vec<NamedArray> {
    fn arrays(&mut self) -> &mut [NamedArray] {
        self
    }
}

impl<const N: usize> Arrays for [NamedArray; N] {
    fn arrays(&mut self) -> &mut [NamedArray] {
        self
    }
}

/// The values of a graph's variables while it is replayed.
pub(super) struct ReplayValues(pub Vec<NamedArray>);

impl ReplayValues {
    /// Goes through `graph`, with `rule` in place of each step.
    pub fn replay<'a>(
        graph: &Graph,
        inputs: impl IntoIterator<Item = &'a NamedArray>,
        mut rule: impl FnMut(&Equation, &[&NamedArray]) -> Result<Results>,
    ) -> Result<Self> {
        let mut values: Vec<_> = graph.types.iter().cloned().map(NamedArray::hole).collect();
        graph.inputs.iter().zip(inputs).for_each(|(&var, input)| values[var] = input.clone());
        for equation in &graph.equations {
            let _origin = equation.origin.enter();
            let results = rule(equation, &equation.args.iter().map(|&var| &values[var]).collect::<SmallVec<[_; 4]>>())?;
            equation.results.clone().zip(results).for_each(|(var, result)| values[var] = result);
        }
        Ok(Self(values))
    }

    /// The outputs of `graph` for these inputs.
    pub fn call<'a>(graph: &Graph, inputs: impl IntoIterator<Item = &'a NamedArray>) -> Result<Vec<NamedArray>> {
        Ok(Self::replay(graph, inputs, |equation, args| apply(equation.primitive.clone(), args))?.of(&graph.outputs))
    }

    pub fn of(&self, vars: &[usize]) -> Vec<NamedArray> {
        vars.iter().map(|&var| self.0[var].clone()).collect()
    }
}
