//! Widening the residual stream so that the outputs stay.
//!
//! There are two ways. A stream can be *padded* to any size, with entries that its norms turn into zeros: zeros for
//! RMSNorm, and the mean for LayerNorm. The padding lowers the variance by the ratio of the widths, which the norms'
//! scales and epsilon make up for. Where a LayerNorm's output joins the stream, no padding survives it. Such a stream
//! is *repeated* a whole number of times, and the weights that read the copies sum to the old ones.

use std::collections::BTreeSet;

use super::impact::{Certainty, Impact, Severity};
use super::step::Gain;
use crate::axis_map::model::{Model, Tensor};
use crate::axis_map::{AxisRule, Epsilon, Filling, Norm, NormKind, NormPlace};
use crate::dtype::DType;
use crate::store::header::array_type;
use crate::store::text::quoted;

/// A factor, as a power of the square root of the ratio of the widths.
type Roots = i32;

/// How the tensors change when a width grows.
#[derive(Debug)]
pub(super) struct Widening {
    axis: String,
    old: usize,
    new: usize,
    method: Method,
    /// By how much the stream's values grow. At 1 their variance stays, and so epsilon does.
    stream: Roots,
    /// Whether the layers read the stream itself, as in models whose norms all come after the branches.
    layers_read_stream: bool,
    head: Option<TiedHead>,
    /// The config's keys for epsilon, with their new values.
    pub epsilons: Vec<(String, f64)>,
    /// Why the outputs change all the same.
    obstacle: Option<Impact>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    PadWithZeros,
    PadWithMean,
    Repeat,
}

/// An output head that is the embedding, and so cannot be filled or scaled as other readers are.
#[derive(Debug)]
struct TiedHead {
    /// By how much its logits would grow.
    excess: Roots,
    /// The norms that it reads, which make up for that.
    norms: Vec<String>,
}

/// What a tensor does along one of its axes.
enum AxisUse<'a> {
    Scale(&'a Norm),
    Shift(&'a Norm),
    Writer,
    /// It gives values that are as wide as the stream and are not added to it, as a pooler does.
    Inner,
    /// It multiplies entry by entry, as a layer scale does.
    Multiplier,
    Reader,
}

/// What the new entries of a tensor hold.
#[derive(Clone, Copy)]
pub(super) enum Extension {
    Fill(Filling),
    /// Noise that sums to zero over the copies of the stream.
    Cancelling,
}

fn norm_of<'a>(model: &'a Model, tensor: &Tensor) -> Option<&'a Norm> {
    let (module, _) = tensor.rule.name.rsplit_once('.')?;
    model.map.norms.iter().find(|norm| norm.name == module)
}

/// Whether a tensor that may equal the embedding is an output head, and not the embedding of another stack.
fn is_head(tensor: &Tensor) -> bool {
    tensor.rule.tied.is_some() && tensor.rule.writes.is_none()
}

/// Whether the config says that the head is not the embedding.
fn is_untied(model: &Model) -> bool {
    let stated =
        model.map.main_scope.outward().filter_map(|scope| model.settings.stated(&scope.key("tie_word_embeddings")));
    stated.map(|value| value.as_bool() == Some(false)).reduce(|inner, outer| inner && outer).unwrap_or(false)
}

/// Whether the model's class gives logits for tokens, as far as the config tells.
fn predicts_tokens(model: &Model) -> bool {
    let classes = model.settings.stated("architectures").and_then(|classes| classes.as_array());
    let predicts =
        |class: &str| ["LM", "Generation", "PreTraining", "DoubleHeads"].iter().any(|word| class.contains(word));
    classes.is_none_or(|classes| classes.iter().filter_map(|class| class.as_str()).any(predicts))
}

impl Widening {
    /// The way to grow `axis` from `old` to `new`, unless the map does not tell its norms and what writes it.
    pub fn of(model: &Model, axis: &str, old: usize, new: usize) -> Option<Self> {
        let rule = model.map.axis(axis)?;
        let mut widening = Self {
            axis: axis.into(),
            old,
            new,
            method: Method::PadWithZeros,
            stream: 0,
            layers_read_stream: false,
            head: None,
            epsilons: Vec::new(),
            obstacle: None,
        };
        let parts: Vec<(&Tensor, AxisUse)> =
            widening.tensors(model).map(|tensor| (tensor, widening.main_part(model, tensor))).collect();
        let scales = parts
            .iter()
            .filter_map(|(tensor, part)| if let AxisUse::Scale(norm) = part { Some((*tensor, *norm)) } else { None });
        let scales: Vec<(&Tensor, &Norm)> = scales.collect();
        let on_stream = || scales.iter().map(|(_, norm)| *norm).filter(|norm| norm.place != NormPlace::Inner);
        if on_stream().next().is_none() || !parts.iter().any(|(_, part)| matches!(part, AxisUse::Writer)) {
            return None;
        }

        let centres = on_stream().any(|norm| norm.kind == NormKind::Layer);
        let repeats = rule.repeats.as_deref().or_else(|| match centres {
            true if on_stream().any(|norm| norm.kind == NormKind::Rms) => Some("it has both LayerNorm and RMSNorm"),
            true if parts.iter().any(|(_, part)| matches!(part, AxisUse::Multiplier)) => {
                Some("its branches are scaled entry by entry")
            }
            _ => on_stream().find_map(Norm::why_repeats),
        });
        widening.method = match repeats {
            Some(_) if new.is_multiple_of(old) => Method::Repeat,
            _ if centres => Method::PadWithMean,
            _ => Method::PadWithZeros,
        };
        if widening.method != Method::Repeat {
            // Where the code scales the embedding by the root of the width, the stream grows by itself.
            let is_scaled = rule.scaled.keys().any(|name| widening.scaled(model, name) != 0);
            match widening.new_epsilons(model, &scales).filter(|_| !is_scaled) {
                Some(epsilons) => widening.epsilons = epsilons,
                None => widening.stream = 1,
            }
        }
        let before = || scales.iter().filter(|(_, norm)| norm.place == NormPlace::Before);
        widening.layers_read_stream = before().all(|(tensor, _)| tensor.stacks.is_empty());
        let last_norms: BTreeSet<&String> = match &rule.head_norm[..] {
            [] => before().filter(|(tensor, _)| tensor.stacks.is_empty()).map(|(_, norm)| &norm.name).collect(),
            named => scales.iter().map(|(_, norm)| &norm.name).filter(|name| named.contains(name)).collect(),
        };
        let is_known = last_norms.len() == 1 || (!last_norms.is_empty() && !rule.head_norm.is_empty());
        let excess = widening.head_excess(model);
        let is_head_off = excess.is_some_and(|excess| excess != 0 || widening.method == Method::Repeat);
        let is_output_off = widening.stream != 0 && last_norms.is_empty();
        widening.head = excess
            .filter(|_| is_known)
            .map(|excess| TiedHead { excess, norms: last_norms.into_iter().cloned().collect() });
        widening.obstacle = match repeats.filter(|_| widening.method != Method::Repeat) {
            Some(reason) => Some(widening.not_a_multiple(reason)),
            None if (is_head_off && !is_known) || is_output_off => Some(Impact::unknown(format!(
                "growing {} changes the model's outputs by a factor, since the axis map does not say which norm the output \
                 head reads",
                quoted(axis)
            ))),
            None => None,
        };
        Some(widening)
    }

    fn not_a_multiple(&self, reason: &str) -> Impact {
        let next = self.new.next_multiple_of(self.old);
        let warning = format!(
            "growing {} to {} changes the model's outputs: {reason}, so only a whole multiple of {} keeps them, such as \
             {next} or {}",
            quoted(&self.axis),
            self.new,
            self.old,
            next + self.old
        );
        Impact::new(Severity::Small, Certainty::Typical, warning)
    }

    fn rule<'a>(&self, model: &'a Model) -> Option<&'a AxisRule> {
        model.map.axis(&self.axis)
    }

    /// The names under which `tensor` has the width.
    fn names_in<'a>(&'a self, model: &'a Model, tensor: &'a Tensor) -> impl Iterator<Item = &'static str> + 'a {
        let is_width = |name: &&str| {
            *name == self.axis || model.map.axis(name).is_some_and(|rule| rule.same_as.as_ref() == Some(&self.axis))
        };
        tensor.axes().map(|axis| axis.name()).filter(is_width)
    }

    fn tensors<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Tensor> {
        model.tensors.iter().filter(move |tensor| self.names_in(model, tensor).next().is_some())
    }

    fn part<'a>(&self, model: &'a Model, tensor: &Tensor, axis: &str) -> AxisUse<'a> {
        let is_bias = tensor.rule.name.ends_with("bias");
        let source = tensor.rule.tied_rule().and_then(|tied| model.map.rule(tied)).unwrap_or(&tensor.rule);
        match norm_of(model, tensor) {
            Some(norm) if is_bias => AxisUse::Shift(norm),
            Some(norm) => AxisUse::Scale(norm),
            None if is_head(tensor) && is_untied(model) => AxisUse::Reader,
            None if source.writes.as_deref() == Some(axis) => AxisUse::Writer,
            None if axis != self.axis || is_bias => AxisUse::Inner,
            None if tensor.dims().len() == 1 => AxisUse::Multiplier,
            None => AxisUse::Reader,
        }
    }

    /// The part that decides a tensor's factor, of the two that a square one has.
    fn main_part<'a>(&self, model: &'a Model, tensor: &Tensor) -> AxisUse<'a> {
        let parts = self.names_in(model, tensor).map(|axis| self.part(model, tensor, axis));
        let rank = |part: &AxisUse| match part {
            AxisUse::Inner => 0,
            AxisUse::Reader => 1,
            _ => 2,
        };
        parts.max_by_key(rank).unwrap_or(AxisUse::Inner)
    }

    /// By how much the model's code scales what the tensors of a rule give.
    fn scaled(&self, model: &Model, name: &str) -> Roots {
        let value = self.rule(model).and_then(|rule| model.facts().value(rule.scaled.get(name)?));
        value.and_then(|value| value.as_i64()?.try_into().ok()).map_or(0, |roots: i8| roots.into())
    }

    /// The new epsilon for each key, if the config states that of every norm on the width, and no other norm has it.
    fn new_epsilons(&self, model: &Model, scales: &[(&Tensor, &Norm)]) -> Option<Vec<(String, f64)>> {
        let key = |norm: &Norm| if let Epsilon::Key(key) = &norm.epsilon { Some(key.clone()) } else { None };
        let keys: BTreeSet<String> = scales.iter().map(|(_, norm)| key(norm)).collect::<Option<_>>()?;
        let stored = model.tensors.iter().filter(|tensor| self.names_in(model, tensor).next().is_none());
        let weightless = model.map.norms.iter().filter(|norm| norm.axes.as_ref().is_some_and(Vec::is_empty));
        let mut others = stored.filter_map(|tensor| norm_of(model, tensor)).chain(weightless);
        if others.any(|norm| key(norm).is_some_and(|key| keys.contains(&key))) {
            return None;
        }
        let scaled = |key: String| {
            let epsilon = model.facts().setting(&key)?.as_f64()? * self.old as f64 / self.new as f64;
            // Twelve digits are plenty, and spare the config a tail such as 8.000000000000001e-6.
            Some((key, format!("{epsilon:.11e}").parse().ok()?))
        };
        keys.into_iter().map(scaled).collect()
    }

    /// By how much the logits of a tied head would grow, if the model has one.
    fn head_excess(&self, model: &Model) -> Option<Roots> {
        let is_stored = |name: &str| model.tensors.iter().any(|tensor| tensor.rule.name == name);
        // A map may list the embedding under several names, so it is known by its axes.
        let has_table = |dims: &Option<_>| {
            model.tensors.iter().any(|tensor| tensor.rule.writes.is_some() && tensor.rule.dims == *dims)
        };
        let heads = model.map.tensors().filter(|rule| rule.has(&self.axis) && rule.writes.is_none());
        let heads = heads.filter(|rule| rule.pattern.stack_axes().next().is_none());
        let heads: Vec<_> = heads.filter_map(|rule| Some((rule, rule.tied_rule()?))).collect();
        let stored = heads.iter().find(|(head, _)| is_stored(&head.name));
        let (head, embedding) = match stored {
            Some(_) if is_untied(model) => return None,
            Some(stored) => stored,
            None => heads.iter().find(|(head, _)| has_table(&head.dims) && predicts_tokens(model))?,
        };
        Some(self.stream - self.scaled(model, embedding) + self.scaled(model, &head.name))
    }

    /// Whether a tied head reads the output of `norm`. Of a norm in a stack, it reads the last layer's.
    fn feeds_head(&self, norm: &Norm, is_last: bool) -> Option<&TiedHead> {
        self.head.as_ref().filter(|head| is_last && head.norms.contains(&norm.name))
    }

    /// The change to the old values of `tensor`, if any. `is_last` is false in each layer but a stack's last.
    pub fn gain(&self, model: &Model, tensor: &Tensor, is_last: bool) -> Option<Gain> {
        self.names_in(model, tensor).next()?;
        let name = &tensor.rule.name;
        let output = |norm: &Norm| match (self.feeds_head(norm, is_last), norm.place) {
            (Some(head), _) => -head.excess,
            (None, NormPlace::After | NormPlace::Branch) => self.stream,
            (None, NormPlace::Before | NormPlace::Inner) => 0,
        };
        let (roots, offset) = match self.main_part(model, tensor) {
            AxisUse::Scale(norm) => (output(norm) - Roots::from(self.method != Method::Repeat), norm.offset),
            AxisUse::Shift(norm) => (output(norm), 0.0),
            AxisUse::Writer => (self.stream - self.scaled(model, tensor.rule.tied_rule().unwrap_or(name)), 0.0),
            AxisUse::Inner | AxisUse::Multiplier => (-self.scaled(model, name), 0.0),
            AxisUse::Reader => {
                let is_unnormed = self.rule(model).is_some_and(|rule| rule.unnormed.contains(name));
                let input = match tensor.stacks.is_empty() {
                    _ if is_unnormed => self.stream,
                    true => self.head.as_ref().map_or(0, |head| -head.excess),
                    false if self.layers_read_stream => self.stream,
                    false => 0,
                };
                (-input - self.scaled(model, name), 0.0)
            }
        };
        (roots != 0).then(|| Gain { factor: (self.new as f64 / self.old as f64).powf(f64::from(roots) / 2.0), offset })
    }

    /// The new entries of `tensor` along `axis`, which is the width or a second name for it.
    pub fn extension(&self, model: &Model, tensor: &Tensor, axis: &str, is_last: bool) -> Extension {
        let zeros = Filling::Constant(0.0);
        Extension::Fill(match (self.method, self.part(model, tensor, axis)) {
            // The head would sum over all copies, so it is shown only the first.
            (Method::Repeat, AxisUse::Scale(norm)) if self.feeds_head(norm, is_last).is_some() => {
                Filling::Constant(0.0 - norm.offset)
            }
            (Method::Repeat, AxisUse::Shift(norm)) if self.feeds_head(norm, is_last).is_some() => zeros,
            (Method::Repeat, AxisUse::Reader) => return Extension::Cancelling,
            (Method::Repeat, _) => Filling::Copy,
            _ if let Some(&fill) = tensor.rule.fills.get(axis) => fill,
            (_, AxisUse::Scale(_) | AxisUse::Multiplier) | (Method::PadWithMean, AxisUse::Writer) => Filling::Mean,
            (_, AxisUse::Shift(_) | AxisUse::Inner | AxisUse::Writer) => zeros,
            // Without noise here, no gradient would reach the new entries of the stream.
            (_, AxisUse::Reader) => Filling::Normal,
        })
    }

    /// The warning that is due, if the outputs are not known to stay.
    pub fn impact(&self, model: &Model) -> Option<Impact> {
        let is_proved = self.rule(model).is_some_and(AxisRule::is_proved_to_widen);
        self.obstacle.clone().or_else(|| {
            (!is_proved).then(|| {
                Impact::unknown(format!(
                    "growing {} goes by the norms in the axis map ({}), and that has not been proved for this model type; \
                     check whether it changes the model's outputs",
                    quoted(&self.axis),
                    model.map.name
                ))
            })
        })
    }

    /// The warning for layers that predict further tokens, if the checkpoint has any.
    pub fn impact_on_prediction_layers(&self, model: &Model) -> Option<Impact> {
        let is_in_one = |tensor: &Tensor| {
            let is_trailing = tensor.stacks.iter().zip(&tensor.layers).any(|(stack, &layer)| layer >= stack.size);
            is_trailing || tensor.name().split('.').any(|segment| segment == "mtp")
        };
        self.tensors(model).any(is_in_one).then(|| {
            Impact::unknown(format!(
                "growing {} changes the outputs of the layers for multi-token prediction; train them again, or run the \
                 model without them",
                quoted(&self.axis)
            ))
        })
    }

    /// What the stored dtype rounds, and what else a user should know.
    pub fn notes(&self, model: &Model) -> Vec<String> {
        let is_rounded = |tensor: &&Tensor| {
            let has_means =
                self.method == Method::PadWithMean && matches!(self.main_part(model, tensor), AxisUse::Writer);
            has_means || self.gain(model, tensor, true).is_some_and(|gain| !gain.is_exact())
        };
        let dtypes: Vec<DType> =
            self.tensors(model).filter(is_rounded).filter_map(|tensor| array_type(tensor.stored.entry.dtype)).collect();
        let axis = quoted(&self.axis);
        let mut notes = vec![match dtypes.iter().copied().min_by_key(|&dtype| significant_bits(dtype)) {
            None => format!("widening {axis} rounds no stored value"),
            Some(dtype) => {
                let has_offset =
                    model.tensors.iter().any(|tensor| norm_of(model, tensor).is_some_and(|norm| norm.offset != 0.0));
                let exact = match self.method == Method::PadWithZeros && !has_offset && dtype.size() < 4 {
                    true => format!("; at four times the width, {}, nothing is rounded", 4 * self.old),
                    false => String::new(),
                };
                format!(
                    "widening {axis} computes values in {} tensors, and storing them as {dtype} rounds each by up to 1 part \
                     in {}, as every step of computing in {dtype} does{exact}",
                    dtypes.len(),
                    1u64 << significant_bits(dtype)
                )
            }
        }];
        if let Some(head) = self.head.as_ref().filter(|head| head.excess != 0) {
            let factor = (self.old as f64 / self.new as f64).powf(f64::from(head.excess) / 2.0);
            notes.push(format!("the output head is tied to the embedding, so to keep the logits, the last hidden state is scaled by {factor:.4}"));
        }
        notes
    }
}

fn significant_bits(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => f64::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F8E4M3FN => 4,
        _ => 3,
    }
}
