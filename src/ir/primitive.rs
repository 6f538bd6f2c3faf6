//! The primitives, and the graphs that they form.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use strum::{IntoStaticStr, VariantNames};

use super::attention::Attend;
use super::effect::Effect;
use super::linalg::{Linalg, Matrix};
use super::product::Product;
use super::window::{Convolution, Margin, PoolWindow, Pooling};
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::{DType, Number};
use crate::origin::Origin;
use crate::runtime::Constraint;

/// A straight-line program in SSA form, like a jaxpr. A variable is an index into `types`, and is assigned once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Graph {
    pub types: Vec<Type>,
    pub inputs: Vec<usize>,
    pub equations: Vec<Equation>,
    pub outputs: Vec<usize>,
}

/// One application of a primitive. `args` and `results` are variables of the enclosing graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Equation {
    pub primitive: Primitive,
    pub args: SmallVec<[usize; 3]>,
    pub results: Range<usize>,
    pub origin: Origin,
}

/// An operation of the IR. Elementwise primitives broadcast their operands by name, to the union of their axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Primitive {
    /// A scalar, given by its bits.
    Constant(DType, u64),
    Iota(Axis, DType),
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Takes `(condition, if true, if false)`.
    Select,
    Convert(DType),
    /// Reinterprets the bits as another dtype of the same size.
    Bitcast(DType),
    /// Broadcasts and transposes the operand, so that it has exactly these axes.
    Broadcast(AxisList),
    /// Applies these `(old, new)` renamings simultaneously.
    Rename(Vec<(Name, Name)>),
    /// Replaces the axes `from` (major to minor) by the axes `to`, which have the same total size. The new axes go
    /// where the first replaced axis of the operand was.
    Reshape {
        from: NameList,
        to: AxisList,
    },
    Reduce(Reduction, NameList),
    /// The i32 index of the first maximum or minimum, or of the first NaN if there is one.
    ArgExtreme {
        axis: Name,
        greatest: bool,
    },
    Dot(Product),
    Linalg(Linalg, Matrix),
    /// Takes `axis.size` entries, beginning at `start`, with a stride of `step`.
    Slice {
        axis: Axis,
        start: usize,
        step: usize,
    },
    /// Pads with the value that has these bits.
    Pad(Vec<Margin>, u64),
    Convolution(Convolution),
    Pool(Pooling, Vec<PoolWindow>),
    Concatenate(Name),
    Reverse(Name),
    CumulativeSum {
        axis: Name,
        reverse: bool,
    },
    CumulativeMax(Name),
    /// The i32 indices of the `axis.size` largest entries. Floats are compared by total order, and ties keep their
    /// order.
    TopK(Axis),
    /// The i32 indices that sort the operand stably. Floats are compared by total order.
    Argsort(Name),
    /// Takes `(x, index)`. Indices are clamped. Axes that `index` shares with `x` are batch axes.
    Gather(Name),
    /// Takes `(x, index, updates)`, where `updates` is shaped like the matching gather. Out-of-range updates are
    /// dropped.
    Scatter(Name, ScatterMode),
    /// Takes `(x, one scalar start for each axis)`. The starts are clamped so that the slice fits.
    DynamicSlice(AxisList),
    /// Takes `(x, update, one start for each axis)`. The starts are clamped, and may vary along the other axes of `x`.
    DynamicUpdate(NameList),
    StopGradient,
    /// The identity, with a sharding constraint on the result.
    Shard(Arc<Constraint>),
    /// An optimization barrier: the identity on all operands, which XLA may not optimize across.
    Barrier,
    /// The identity, with the result written to a buffer instead of being fused into its consumers.
    Materialize,
    /// A print or a check. It is rewritten into other primitives before lowering.
    Effect(Arc<Effect>),
    /// Control flow and calls. This is the only primitive that contains subgraphs.
    Control(Control),
}

impl Primitive {
    /// The subgraphs of this primitive. Every recursive walk over a program uses this method.
    pub fn subgraphs(&self) -> &[Arc<Graph>] {
        self.control().map_or(&[], Control::graphs)
    }

    /// Whether [`RematPolicy::KeepProducts`] saves the results of this primitive as residuals.
    pub fn is_product(&self) -> bool {
        let is_attention = |equation: &Equation| matches!(equation.primitive, Self::Control(Control::Attention(..)));
        match self {
            Self::Control(Control::CustomVjp(custom)) => custom.forward().equations.iter().any(is_attention),
            other => matches!(other, Self::Dot(..) | Self::Convolution(_)),
        }
    }

    /// The control-flow operation, if this is one. The match is exhaustive, so that each new primitive must be
    /// classified.
    pub fn control(&self) -> Option<&Control> {
        match self {
            Self::Control(control) => Some(control),
            Self::Constant(..)
            | Self::Iota(..)
            | Self::Unary(_)
            | Self::Binary(_)
            | Self::Compare(_)
            | Self::Select
            | Self::Convert(_)
            | Self::Bitcast(_)
            | Self::Broadcast(_)
            | Self::Rename(_)
            | Self::Reshape { .. }
            | Self::Reduce(..)
            | Self::Dot(_)
            | Self::Linalg(..)
            | Self::Slice { .. }
            | Self::Pad(..)
            | Self::Convolution(_)
            | Self::Pool(..)
            | Self::CumulativeMax(_)
            | Self::TopK(_)
            | Self::Concatenate(_)
            | Self::Reverse(_)
            | Self::CumulativeSum { .. }
            | Self::ArgExtreme { .. }
            | Self::Argsort(_)
            | Self::Gather(_)
            | Self::Scatter(..)
            | Self::DynamicSlice(_)
            | Self::DynamicUpdate(_)
            | Self::StopGradient
            | Self::Shard(_)
            | Self::Barrier
            | Self::Effect(_)
            | Self::Materialize => None,
        }
    }
}

/// The primitives that contain subgraphs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Control {
    /// Maps `(carries, scanned inputs, constants)` to `(carries, stacked outputs)`.
    Scan(Scan),
    /// Maps `(carries, constants)` to the final carries, iterating until the condition is false.
    While(While),
    /// Maps `(index, operands)` to the outputs of the chosen branch. The index is an i32 scalar, and must be in range.
    Switch(Vec<Arc<Graph>>),
    /// Calls the graph. The backward pass rematerializes the values that the policy does not save.
    Remat(Arc<Graph>, RematPolicy),
    /// Maps `(inputs, constants)` to `(outputs, residuals)`, and has a user-defined backward pass.
    CustomVjp(CustomVjp),
    /// Attention, lowered to a fused kernel where there is one. The graph is the portable implementation.
    Attention(Attend, Arc<Graph>),
    /// An operation on ragged lists, lowered to a kernel where there is one. The graph is the portable implementation.
    Lists(ListOperation, Arc<Graph>),
}

/// An operation on ragged lists. All operands are vectors, and the last two are the lists' i32 starts and stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ListOperation {
    /// Takes `(flags, starts, stops)`. Returns the starts and stops of the flagged lists, padded with -1, and their
    /// count.
    Select,
    /// Takes `(content, starts, stops)`, and returns the sum of each list.
    Sum,
}

impl Control {
    fn graphs(&self) -> &[Arc<Graph>] {
        match self {
            Self::Scan(Scan { body, .. }) | Self::Remat(body, _) | Self::Attention(_, body) | Self::Lists(_, body) => {
                std::slice::from_ref(body)
            }
            Self::While(While { graphs, .. }) | Self::CustomVjp(CustomVjp { graphs, .. }) => graphs,
            Self::Switch(branches) => branches,
        }
    }

    pub(super) fn graphs_mut(&mut self) -> &mut [Arc<Graph>] {
        match self {
            Self::Scan(Scan { body, .. }) | Self::Remat(body, _) | Self::Attention(_, body) | Self::Lists(_, body) => {
                std::slice::from_mut(body)
            }
            Self::While(While { graphs, .. }) | Self::CustomVjp(CustomVjp { graphs, .. }) => graphs,
            Self::Switch(branches) => branches,
        }
    }
}

/// Which values are saved as residuals for the backward pass, inside a [`remat_with`](crate::remat_with) or a loop
/// body. All other values are rematerialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RematPolicy {
    /// Saves only the inputs. This uses the least memory, and costs a second forward pass.
    KeepNothing,
    /// Also saves the results of matrix products and convolutions, which are the most expensive to recompute.
    KeepProducts,
}

/// A while loop. Its first `carries` operands are the loop state, and the remaining ones are constants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct While {
    /// The condition, which returns a boolean scalar, and the body. Both take all the operands.
    pub graphs: [Arc<Graph>; 2],
    pub carries: usize,
}

/// A function with a user-defined backward pass, as in `jax.custom_vjp`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CustomVjp {
    /// The forward pass, which maps the operands to `(outputs, residuals)`, and the backward pass, which maps
    /// `(residuals, cotangents of the outputs, constants)` to the cotangents of the inputs.
    pub graphs: [Arc<Graph>; 2],
    /// The number of operands that are inputs. The remaining operands are captured constants.
    pub inputs: usize,
    /// The number of results that are outputs. The remaining results are residuals.
    pub outputs: usize,
}

impl CustomVjp {
    pub fn forward(&self) -> &Arc<Graph> {
        &self.graphs[0]
    }
}

/// A loop along an axis, as in `jax.lax.scan`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scan {
    /// One iteration. It has the scan's operands and results, except that scanned inputs and stacked outputs lack the
    /// axis.
    pub body: Arc<Graph>,
    pub over: ScanSettings,
    /// The number of carries, which come first among both the operands and the results.
    pub carries: usize,
    /// The number of scanned inputs, which follow the carries. Each iteration gets one slice of each.
    pub sliced: usize,
}

/// The axis of a scan, and how to iterate along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanSettings {
    pub axis: Axis,
    pub reverse: bool,
    /// How many iterations are unrolled into the body of XLA's loop. At least 1.
    pub unroll: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Unary {
    Neg,
    Abs,
    Sign,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Rsqrt,
    Tanh,
    Sin,
    Cos,
    Tan,
    Sigmoid,
    Erf,
    ErfInv,
    Floor,
    Ceil,
    Round,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Pow,
    Atan2,
    Max,
    Min,
    And,
    Or,
    Xor,
    ShiftLeft,
    /// A logical shift: it shifts in zeros, even for negative numbers.
    ShiftRight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// On booleans, `Max` is "any" and `Min` is "all".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    /// Like `Max`, but allowed to miss a NaN. This saves a second reduction in a sharded softmax.
    Peak,
}

impl Reduction {
    /// The identity element, which is the result of an empty reduction.
    pub fn identity(self, dtype: DType) -> Number {
        match self {
            Self::Sum => Number::Integer(0),
            Self::Product => Number::Integer(1),
            Self::Max | Self::Peak => dtype.extremes().0,
            Self::Min => dtype.extremes().1,
        }
    }

    /// The dtype in which terms of `dtype` are combined.
    pub fn accumulator(self, dtype: DType) -> DType {
        match self {
            Self::Sum | Self::Product => dtype.accumulator(),
            Self::Max | Self::Peak | Self::Min => dtype,
        }
    }
}

/// How a scatter combines an update with the existing entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum ScatterMode {
    Add,
    /// Overwrites the entry. Where an index repeats, the value and its gradient are unspecified, so the caller must
    /// overwrite that entry afterwards.
    Set,
    Min,
    Max,
}
