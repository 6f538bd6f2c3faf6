//! The stack of open traces on this thread, and [`apply`], which records or runs every operation.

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

/// The results of one equation. Most primitives have exactly one.
pub(super) type Results = SmallVec<[NamedArray; 1]>;

thread_local! {
    static STACK: RefCell<Vec<TraceFrame>> = const { RefCell::new(Vec::new()) };
    static NESTING: Cell<usize> = const { Cell::new(0) };
}

/// How the graph of a trace will be used.
#[derive(Clone, Copy, PartialEq)]
enum TracePurpose {
    /// It is run or replayed once, and traced again on the next call.
    RunOnce,
    /// It is compiled and cached, as by `jit`.
    Keep,
    /// Only its output types are needed, as by `eval_shape`.
    Shapes,
}

/// The state of one open trace.
struct TraceFrame {
    id: TraceId,
    purpose: TracePurpose,
    graph: Graph,
    /// Whether host scalars are embedded in the program as constants. Otherwise they become arguments, so that code
    /// that is traced on every call compiles only once for all their values.
    inlines_scalars: bool,
    /// The arrays from outside this trace that it uses, each with its variable.
    captured: Vec<(usize, NamedArray)>,
    /// The variables of the captured arrays, so that an array that is used twice is captured once.
    captured_vars: FxHashMap<Identity, usize>,
}

impl TraceFrame {
    fn tracer(&self, var: usize) -> NamedArray {
        NamedArray::new(
            self.graph.types[var].clone(),
            Data::Traced { trace: self.id, var: var as u32, made_at: Origin::current().location },
        )
    }

    /// The variable for `array`, which is captured if it comes from outside this trace. `outer` are the enclosing
    /// traces.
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
            let existing = *self.captured_vars.entry(identity).or_insert(var);
            if existing != var {
                return Ok(existing);
            }
        }
        self.graph.types.push(array.ty.clone());
        self.captured.push((var, array.clone()));
        Ok(var)
    }
}

/// A graph and the arrays that it captured, which it takes after its declared inputs.
pub(crate) struct Closure {
    pub graph: Graph,
    pub captured: Vec<NamedArray>,
}

/// A guard that counts one level of nested transforms. The depth is limited, because tracing, the transform rules and
/// XLA all recurse through the levels, and could overflow the stack.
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
            "transforms are nested more than {} levels deep, which is the limit; rewrite the recursion as a loop, \
             such as `scan` or `while_loop`",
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
    /// Begins a trace whose graph is run or replayed once.
    pub fn begin() -> Result<Self> {
        Self::open(TracePurpose::RunOnce)
    }

    /// Begins a trace whose program will be cached, so host scalars can be embedded as constants.
    pub fn begin_inlining_scalars() -> Result<Self> {
        Self::open(TracePurpose::Keep)
    }

    /// Begins a trace that only infers types, and is never run.
    pub fn begin_for_shapes() -> Result<Self> {
        Self::open(TracePurpose::Shapes)
    }

    fn open(purpose: TracePurpose) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let nesting = Nesting::enter()?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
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

    /// Declares the next input, and returns its tracer.
    pub fn input(&self, ty: Type) -> NamedArray {
        STACK.with_borrow_mut(|stack| {
            let frame = &mut stack[self.depth];
            let var = frame.graph.add_input(ty);
            frame.tracer(var)
        })
    }

    /// Closes the trace, and drops the equations and captured arrays that `outputs` and the effects do not need.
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

/// Whether the innermost trace belongs to `eval_shape`.
pub(crate) fn only_shapes_matter() -> bool {
    STACK.with_borrow(|stack| stack.last().is_some_and(|frame| frame.purpose == TracePurpose::Shapes))
}

/// The primitive and operands of the equation that produced `array`, if it is a tracer of an open trace.
pub(crate) fn producer(array: &NamedArray) -> Option<(Primitive, Vec<NamedArray>)> {
    let Data::Traced { trace, var, .. } = array.data else { return None };
    let var = var as usize;
    STACK.with_borrow(|stack| {
        let frame = stack.iter().find(|frame| frame.id == trace)?;
        // Variables are numbered in order, so the equations are sorted by their results.
        let equations = &frame.graph.equations;
        let index = equations.partition_point(|equation| equation.results.end <= var);
        let equation = equations.get(index).filter(|equation| equation.results.contains(&var))?;
        // A captured operand is returned as the original array, so that its producer can be looked up in turn.
        let operand = |&var: &usize| match frame.captured.iter().find(|(captured_var, _)| *captured_var == var) {
            Some((_, array)) => array.clone(),
            None => frame.tracer(var),
        };
        Some((equation.primitive.clone(), equation.args.iter().map(operand).collect()))
    })
}

/// Applies a primitive. It is recorded in the innermost trace, or run immediately if no trace is open.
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

/// Traces `work` and runs it as a single program. If a trace is already open, `work` is simply recorded there.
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

/// A single array or a list of arrays, viewed as a slice.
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
pub(super) struct ReplayValues {
    pub by_var: Vec<NamedArray>,
}

impl ReplayValues {
    /// Interprets `graph`, calling `rule` to compute the results of each equation from its operands.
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
        Ok(Self { by_var: values })
    }

    /// Replays `graph` with every equation unchanged.
    pub fn evaluate<'a>(graph: &Graph, inputs: impl IntoIterator<Item = &'a NamedArray>) -> Result<Self> {
        Self::replay(graph, inputs, |equation, args| apply(equation.primitive.clone(), args))
    }

    /// Like [`Self::evaluate`], but returns only the outputs.
    pub fn call<'a>(graph: &Graph, inputs: impl IntoIterator<Item = &'a NamedArray>) -> Result<Vec<NamedArray>> {
        Ok(Self::evaluate(graph, inputs)?.of(&graph.outputs))
    }

    /// The values of `vars`.
    pub fn of(&self, vars: &[usize]) -> Vec<NamedArray> {
        vars.iter().map(|&var| self.by_var[var].clone()).collect()
    }
}
