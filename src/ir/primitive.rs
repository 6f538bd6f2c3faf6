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

/// A straight-line program. Each variable is an index into `types`, and is assigned once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Graph {
    pub types: Vec<Type>,
    pub inputs: Vec<usize>,
    pub equations: Vec<Equation>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Equation {
    pub primitive: Primitive,
    pub args: SmallVec<[usize; 3]>,
    pub results: Range<usize>,
    pub origin: Origin,
}

/// One operation. Elementwise ones broadcast their operands by name to the union of their axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Primitive {
    /// A scalar, by its bits.
    Constant(DType, u64),
    Iota(Axis, DType),
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// `(condition, if true, if false)`.
    Select,
    Convert(DType),
    /// The same bits as another type of the same size.
    Bitcast(DType),
    /// Adds axes and reorders them, to give exactly these.
    Broadcast(AxisList),
    /// Renames all at once, from old to new.
    Rename(Vec<(Name, Name)>),
    /// Replaces axes, slowest first, by others of the same total size, where the earliest stood.
    Reshape {
        from: NameList,
        to: AxisList,
    },
    Reduce(Reduction, NameList),
    /// The i32 position of the first greatest or least element, or of the first NaN.
    ArgExtreme {
        axis: Name,
        greatest: bool,
    },
    Dot(Product),
    Linalg(Linalg, Matrix),
    /// `axis.size` entries from `start`, `step` apart.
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
    /// The i32 positions of the `axis.size` greatest entries, floats by their total order. Ties keep their order.
    TopK(Axis),
    /// The i32 positions that sort the operand stably, floats by their total order.
    Argsort(Name),
    /// `(x, index)`. The index is clamped; its axes that `x` also has are batched.
    Gather(Name),
    /// `(x, index, updates)`, the updates shaped like the gather. Those out of range are dropped.
    Scatter(Name, ScatterMode),
    /// `(x, one scalar start for each axis)`. The starts are clamped so that the window fits.
    DynamicSlice(AxisList),
    /// `(x, update, one start for each axis)`, clamped likewise. A start may vary along the other axes of `x`.
    DynamicUpdate(NameList),
    StopGradient,
    /// The identity, with the result spread over a mesh in this way.
    Shard(Arc<Constraint>),
    /// The identity on all operands, which XLA may not look through.
    Barrier,
    /// The identity, with the result written to memory of its own and not fused into its users.
    Materialize,
    /// A print or a check. It is rewritten into other primitives before lowering.
    Effect(Arc<Effect>),
    /// The only primitive that holds graphs.
    Control(Control),
}

impl Primitive {
    /// The graphs inside. Every walk over a program goes through here.
    pub fn subgraphs(&self) -> &[Arc<Graph>] {
        self.control().map_or(&[], Control::graphs)
    }

    /// Whether [`RematPolicy::KeepProducts`] keeps its results.
    pub fn is_product(&self) -> bool {
        let is_attention = |equation: &Equation| matches!(equation.primitive, Self::Control(Control::Attention(..)));
        match self {
            Self::Control(Control::CustomVjp(custom)) => custom.graphs[0].equations.iter().any(is_attention),
            other => matches!(other, Self::Dot(..) | Self::Convolution(_)),
        }
    }

    /// This primitive, if it holds graphs. A new primitive must be listed here, on one side or the other.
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

#[derive(Clone, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Control {
    /// `(carries, per-step inputs, constants)` to `(carries, per-step outputs)`.
    Scan(Scan),
    /// `(carries, constants)` to the carries, once the condition is false.
    While(While),
    /// `(index, operands)` to the outputs of that branch. The index is an i32 scalar, and is in range.
    Switch(Vec<Arc<Graph>>),
    /// Calls the graph. Its gradient computes again the values that it does not keep.
    Remat(Arc<Graph>, RematPolicy),
    /// `(inputs, constants)` to `(outputs, residuals)`, with a gradient that the user wrote.
    CustomVjp(CustomVjp),
    /// Calls the graph, which is the portable form of this attention, or a fused kernel in its place.
    Attention(Attend, Arc<Graph>),
    /// Calls the graph, which is the portable form of this operation, or a kernel in its place.
    Lists(ListOperation, Arc<Graph>),
}

/// Work on ragged lists. The operands are vectors, of which the last two are the lists' i32 starts and stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ListOperation {
    /// `(flags, starts, stops)` to the starts and the stops whose flags are true, followed by -1, and their number.
    Select,
    /// `(content, starts, stops)` to the sum of each list.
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

/// What a gradient keeps of the values inside a [`remat_with`](crate::remat_with), or inside the steps
/// of a loop. It computes the others again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RematPolicy {
    /// Only what goes in: the least memory, for a second forward pass.
    KeepNothing,
    /// The results of matrix products and convolutions too, which take most of the time.
    KeepProducts,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct While {
    /// The condition, which gives a boolean scalar, and the body. Both take all the operands.
    pub graphs: [Arc<Graph>; 2],
    pub carries: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CustomVjp {
    /// The forward pass, which takes the operands and gives the results; and the backward pass, from
    /// `(residuals, cotangents of the outputs, constants)` to the cotangents of the inputs.
    pub graphs: [Arc<Graph>; 2],
    pub inputs: usize,
    pub outputs: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scan {
    /// Takes and gives the scan's operands and results, the per-step ones without the axis.
    pub body: Arc<Graph>,
    pub over: ScanSettings,
    pub carries: usize,
    pub sliced: usize,
}

/// How a scan goes along its axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanSettings {
    pub axis: Axis,
    pub reverse: bool,
    /// How many steps are written out in each pass of XLA's loop: at least 1.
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
    /// Shifts zeros in, whatever the sign.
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
    /// `Max`, except that it may overlook a NaN, which spares a sharded softmax a second reduction.
    Peak,
}

impl Reduction {
    /// The result for no terms.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum ScatterMode {
    Add,
    /// Where an index repeats, the value and its gradient are unspecified: that place must be overwritten.
    Set,
    Min,
    Max,
}
