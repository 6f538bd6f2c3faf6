//! The description of one tensor, or of one norm, in an axis map.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

use super::axis_rule::Filling;
use super::dimension::Factor;
use super::entry::read;
use super::formula::{Formula, Namespace};
use super::pattern::Pattern;
use crate::error::{Result, ensure, err};
use crate::store::text::{Plain, quoted};

/// A buffer that is not learned. It is recomputed at its new shape, instead of being filled.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FixedTensor {
    /// Ones on and below the diagonal of the last two dimensions.
    Causal,
    /// 0, 1, 2, … along the last dimension.
    Arange,
    Zeros,
    /// Values that can be copied into a new layer, but cannot be recomputed.
    Constant,
}

/// The tensor that another may be tied to. Tied tensors get the same new entries.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Tie {
    /// The tensor of the rule with this name.
    Rule(String),
    /// Any tensor of this shape. This is the assumption when there is no map.
    Shape(Vec<usize>),
}

/// An entry of `[tensors]`.
#[derive(Clone, Debug)]
pub(crate) struct TensorRule {
    /// The pattern as text. It starts with the component's qualifier, and does not include the map's prefixes.
    pub name: String,
    /// The prefix of its component's axis names, such as `vision.`.
    pub qualifier: String,
    pub pattern: Pattern,
    /// The factors of each dimension, in row-major order. A rule for a saved tree may omit them.
    pub dims: Option<Vec<Vec<Factor>>>,
    pub tied: Option<Tie>,
    pub buffer: Option<FixedTensor>,
    pub fills: BTreeMap<String, Filling>,
    /// When layers are added, the last layer's values move to the new last layer, and their old place is filled.
    pub stays_last: bool,
    /// The axis along which the tensor's output is added to the residual stream.
    pub writes: Option<String>,
    /// Rules that replace this one in the layers for which their conditions are true.
    pub cases: Vec<(Formula, Arc<TensorRule>)>,
}

/// An entry of `[tensors]` as it is written in TOML.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TensorRuleFields {
    axes: Option<Vec<String>>,
    tied: Option<String>,
    buffer: Option<FixedTensor>,
    fill: BTreeMap<String, Filling>,
    stays_last: bool,
    writes: Option<String>,
    cases: Vec<toml::Table>,
}

impl TensorRule {
    /// A rule that only names dimensions.
    pub fn plain(pattern: Pattern, dims: Vec<Vec<Factor>>) -> Self {
        Self {
            name: pattern.to_string(),
            qualifier: String::new(),
            pattern,
            dims: Some(dims),
            tied: None,
            buffer: None,
            fills: BTreeMap::new(),
            stays_last: false,
            writes: None,
            cases: Vec::new(),
        }
    }

    /// Whether the tensor has `axis`, in a dimension or as a stack.
    pub fn has(&self, axis: &str) -> bool {
        self.dims.iter().flatten().flatten().any(|factor| factor.has_axis(axis))
            || self.pattern.stack_axes().any(|stack| stack == axis)
    }

    /// The name of the rule whose tensor this one may be tied to.
    pub fn tied_rule(&self) -> Option<&str> {
        if let Some(Tie::Rule(name)) = &self.tied { Some(name) } else { None }
    }

    /// This rule and those of its cases.
    pub fn with_cases(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.cases.iter().map(|(_, rule)| &**rule))
    }

    /// Parses one `[tensors]` entry of the map that is mounted in `namespace`. `rename` qualifies its axis names.
    pub(super) fn parse(
        name: &str,
        value: &toml::Value,
        namespace: &Namespace,
        rename: &impl Fn(&mut String),
    ) -> Result<Self> {
        let mut fields: TensorRuleFields = match value {
            toml::Value::Array(_) => {
                TensorRuleFields { axes: Some(read(value.clone())?), ..TensorRuleFields::default() }
            }
            _ => read(value.clone()).map_err(|error| match name.contains('.') {
                true => error,
                false => err!(Checkpoint, "{error}; note that a tensor name with dots needs quotes"),
            })?,
        };
        let mut dims: Option<Vec<_>> =
            fields.axes.map(|axes| axes.iter().map(|text| Factor::parse(text)).collect()).transpose()?;
        dims.iter_mut().flatten().flatten().for_each(|factor| factor.rename(rename));
        let min_rank = match fields.buffer {
            Some(FixedTensor::Causal) => 2,
            Some(FixedTensor::Arange) => 1,
            _ => 0,
        };
        ensure!(
            dims.as_ref().map_or(0, Vec::len) >= min_rank,
            Checkpoint,
            "this kind of buffer needs at least {min_rank} dimensions in `axes`"
        );
        let case = |mut case: toml::Table| {
            let when = case
                .remove("when")
                .ok_or_else(|| err!(Checkpoint, "each entry of `cases` needs a `when` condition"))?;
            let mut when: Formula = read(when)?;
            when.namespace = namespace.clone();
            let mut whole = value.as_table().cloned().unwrap_or_default();
            whole.extend(case);
            whole.remove("cases");
            Ok((when, Arc::new(Self::parse(name, &whole.into(), namespace, rename)?)))
        };
        let renamed = |(mut axis, fill)| {
            rename(&mut axis);
            (axis, fill)
        };
        fields.writes.iter_mut().for_each(rename);
        Ok(Self {
            name: namespace.axis(name),
            qualifier: namespace.qualifier.clone(),
            pattern: Pattern::parse(name)?.renamed(rename),
            dims,
            tied: fields.tied.map(|tied| Tie::Rule(namespace.axis(&tied))),
            buffer: fields.buffer,
            fills: fields.fill.into_iter().map(renamed).collect(),
            stays_last: fields.stays_last,
            writes: fields.writes,
            cases: fields.cases.into_iter().map(case).collect::<Result<_>>()?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum NormKind {
    Rms,
    Layer,
}

/// The position of a norm in its block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum NormPlace {
    /// Pre-norm: a branch or the output head reads the residual stream through it.
    #[default]
    Before,
    /// Post-norm: its output replaces the residual stream.
    After,
    /// It normalizes a branch's output, before that is added to the stream.
    Branch,
    /// It is inside a branch, as with QK-norm.
    Inner,
}

/// Where a norm's epsilon comes from.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "`epsilon` is a config key or a number")]
pub(crate) enum Epsilon {
    Key(String),
    /// The value is hard-coded in the model.
    Fixed(f64),
}

/// An entry of `[norms]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Norm {
    /// The module's name, starting with its component's qualifier.
    #[serde(skip)]
    pub name: String,
    pub kind: NormKind,
    pub epsilon: Epsilon,
    /// The scale is this plus the stored weight.
    #[serde(default)]
    pub offset: f64,
    #[serde(default)]
    pub place: NormPlace,
    /// The dimensions of its weight and bias, if they are not the width.
    pub axes: Option<Vec<String>>,
}

impl Norm {
    /// If this norm means that the stream can only be widened by repeating it, returns the reason.
    pub fn why_repeats(&self) -> Option<&'static str> {
        let joins_stream = matches!(self.place, NormPlace::After | NormPlace::Branch);
        (self.kind == NormKind::Layer && joins_stream)
            .then_some("the output of a LayerNorm is part of the residual stream")
    }
}

impl fmt::Display for Norm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            NormKind::Rms => "RMSNorm",
            NormKind::Layer => "LayerNorm",
        };
        let place = match self.place {
            NormPlace::Before => "before a branch",
            NormPlace::After => "on the residual stream",
            NormPlace::Branch => "after a branch",
            NormPlace::Inner => "inside a branch",
        };
        write!(f, "{}: {kind} {place}, epsilon ", Plain(&self.name))?;
        match &self.epsilon {
            Epsilon::Key(key) => f.write_str(&quoted(key))?,
            Epsilon::Fixed(number) => write!(f, "{number:e}")?,
        }
        if self.offset == 0.0 { Ok(()) } else { write!(f, ", scale {} + weight", self.offset) }
    }
}
