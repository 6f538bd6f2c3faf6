//! Widens the residual stream without changing the model's outputs.
//!
//! There are two methods. The stream can be *padded* to any size, with values that its norms map to zero: zeros for
//! RMSNorm, and the mean for LayerNorm. Padding lowers the variance by the ratio of the widths, so the norms' scales
//! and epsilon are adjusted to compensate.
//!
//! Padding does not work if a LayerNorm's output becomes part of the stream, as in BERT. Such a stream is *repeated* a
//! whole number of times, and the weights that read the copies sum to the old weights.

use std::collections::BTreeSet;

use super::impact::{Certainty, Impact, Severity};
use super::step::Gain;
use crate::axis_map::model::{Model, Tensor};
use crate::axis_map::{AxisRule, Epsilon, Filling, Norm, NormKind, NormPlace};
use crate::dtype::DType;
use crate::store::header::array_type;
use crate::store::text::quoted;

/// An exponent `n` that stands for the factor `sqrt(new_width / old_width)^n`.
type SqrtPower = i32;

/// How the tensors change when a width grows.
#[derive(Debug)]
pub(super) struct Widening {
    axis: String,
    old: usize,
    new: usize,
    method: WideningMethod,
    /// The factor by which the stream's values grow. At exponent 1 their variance is unchanged, so epsilon can stay.
    stream: SqrtPower,
    /// Whether the layers read the stream with no norm in between, as in post-norm models.
    layers_read_stream: bool,
    head: Option<TiedHead>,
    /// The config's keys for epsilon, with their new values.
    pub epsilons: Vec<(String, f64)>,
    /// The warning to give if the outputs cannot be kept.
    obstacle: Option<Impact>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum WideningMethod {
    PadWithZeros,
    PadWithMean,
    Repeat,
}

/// An output head that is tied to the embedding, so it cannot be filled or scaled like other tensors that read the
/// stream.
#[derive(Debug)]
struct TiedHead {
    /// The factor by which its logits would grow without a correction.
    excess: SqrtPower,
    /// The norms that feed the head. They are scaled down to cancel that factor.
    norms: Vec<String>,
}

/// How a tensor uses the residual stream along one of its axes.
enum AxisUse<'a> {
    /// It is a norm's weight.
    Scale(&'a Norm),
    /// It is a norm's bias.
    Shift(&'a Norm),
    /// Its output is added to the stream, as for an embedding or an output projection.
    Writer,
    /// Its output is as wide as the stream but is not added to it, as for a pooler.
    Inner,
    /// It multiplies elementwise, as LayerScale does.
    Multiplier,
    /// It takes the stream as its input.
    Reader,
}

/// How to initialize a tensor's new entries along the width.
#[derive(Clone, Copy)]
pub(super) enum Extension {
    Fill(Filling),
    /// Noise that sums to zero over the copies of the stream.
    Cancelling,
}

/// The norm that `tensor` is the weight or bias of, if any.
fn norm_of<'a>(model: &'a Model, tensor: &Tensor) -> Option<&'a Norm> {
    let (module, _) = tensor.rule.name.rsplit_once('.')?;
    model.map.norms.iter().find(|norm| norm.name == module)
}

/// Whether a tensor is a tied output head, as opposed to a tied embedding of another stack.
fn is_head(tensor: &Tensor) -> bool {
    tensor.rule.tied.is_some() && tensor.rule.writes.is_none()
}

/// Whether the config sets `tie_word_embeddings` to false.
fn is_untied(model: &Model) -> bool {
    let stated =
        model.map.main_scope.outward().filter_map(|scope| model.settings.stated(&scope.key("tie_word_embeddings")));
    stated.map(|value| value.as_bool() == Some(false)).reduce(|inner, outer| inner && outer).unwrap_or(false)
}

/// Whether the model has a language-modelling head, judging by the config's `architectures`.
fn predicts_tokens(model: &Model) -> bool {
    let classes = model.settings.stated("architectures").and_then(|classes| classes.as_array());
    let predicts =
        |class: &str| ["LM", "Generation", "PreTraining", "DoubleHeads"].iter().any(|word| class.contains(word));
    classes.is_none_or(|classes| classes.iter().filter_map(|class| class.as_str()).any(predicts))
}

impl Widening {
    /// Works out how to grow `axis` from `old` to `new`. Returns `None` if the map does not declare the stream's norms
    /// and the tensors that write to it.
    pub fn of(model: &Model, axis: &str, old: usize, new: usize) -> Option<Self> {
        let rule = model.map.axis(axis)?;
        let mut widening = Self {
            axis: axis.into(),
            old,
            new,
            method: WideningMethod::PadWithZeros,
            stream: 0,
            layers_read_stream: false,
            head: None,
            epsilons: Vec::new(),
            obstacle: None,
        };
        let uses: Vec<(&Tensor, AxisUse)> =
            widening.tensors(model).map(|tensor| (tensor, widening.main_usage(model, tensor))).collect();
        let scales = uses
            .iter()
            .filter_map(|(tensor, usage)| if let AxisUse::Scale(norm) = usage { Some((*tensor, *norm)) } else { None });
        let scales: Vec<(&Tensor, &Norm)> = scales.collect();
        let on_stream = || scales.iter().map(|(_, norm)| *norm).filter(|norm| norm.place != NormPlace::Inner);
        if on_stream().next().is_none() || !uses.iter().any(|(_, usage)| matches!(usage, AxisUse::Writer)) {
            return None;
        }

        // Choose the method. `repeats` is the reason why padding would change the outputs, if there is one.
        let has_layer_norm = on_stream().any(|norm| norm.kind == NormKind::Layer);
        let repeats = rule.repeats.as_deref().or_else(|| match has_layer_norm {
            true if on_stream().any(|norm| norm.kind == NormKind::Rms) => {
                Some("the model has both LayerNorm and RMSNorm")
            }
            true if uses.iter().any(|(_, usage)| matches!(usage, AxisUse::Multiplier)) => {
                Some("the model's branches are scaled elementwise")
            }
            _ => on_stream().find_map(Norm::why_repeats),
        });
        widening.method = match repeats {
            Some(_) if new.is_multiple_of(old) => WideningMethod::Repeat,
            _ if has_layer_norm => WideningMethod::PadWithMean,
            _ => WideningMethod::PadWithZeros,
        };
        if widening.method != WideningMethod::Repeat {
            // If the model's code multiplies the embedding by sqrt(width), the stream's values grow in any case.
            let is_scaled = rule.scaled.keys().any(|name| widening.scaled(model, name) != 0);
            match widening.new_epsilons(model, &scales).filter(|_| !is_scaled) {
                Some(epsilons) => widening.epsilons = epsilons,
                None => widening.stream = 1,
            }
        }

        // Find the norms that feed the output head, which must cancel any growth of the logits.
        let before = || scales.iter().filter(|(_, norm)| norm.place == NormPlace::Before);
        widening.layers_read_stream = before().all(|(tensor, _)| tensor.stacks.is_empty());
        let last_norms: BTreeSet<&String> = match &rule.head_norm[..] {
            [] => before().filter(|(tensor, _)| tensor.stacks.is_empty()).map(|(_, norm)| &norm.name).collect(),
            named => scales.iter().map(|(_, norm)| &norm.name).filter(|name| named.contains(name)).collect(),
        };
        let knows_head_norm = last_norms.len() == 1 || (!last_norms.is_empty() && !rule.head_norm.is_empty());
        let excess = widening.head_excess(model);
        let head_needs_correction =
            excess.is_some_and(|excess| excess != 0 || widening.method == WideningMethod::Repeat);
        let output_is_scaled = widening.stream != 0 && last_norms.is_empty();
        widening.head = excess
            .filter(|_| knows_head_norm)
            .map(|excess| TiedHead { excess, norms: last_norms.into_iter().cloned().collect() });

        widening.obstacle = match repeats.filter(|_| widening.method != WideningMethod::Repeat) {
            Some(reason) => Some(widening.not_a_multiple(reason)),
            None if (head_needs_correction && !knows_head_norm) || output_is_scaled => Some(Impact::unknown(format!(
                "growing {} scales the model's outputs by a constant factor, because the axis map does not say which \
                 norm feeds the output head; add `head_norm` to the map",
                quoted(axis)
            ))),
            None => None,
        };
        Some(widening)
    }

    /// The warning for a stream that must be repeated, when the new width is not a multiple of the old one.
    fn not_a_multiple(&self, reason: &str) -> Impact {
        let next = self.new.next_multiple_of(self.old);
        let warning = format!(
            "growing {} to {} changes the model's outputs: {reason}, so only a whole multiple of {} keeps them \
             unchanged, such as {next} or {}",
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

    /// The axes of `tensor` that are the width, or a `same_as` alias of it.
    fn names_in<'a>(&'a self, model: &'a Model, tensor: &'a Tensor) -> impl Iterator<Item = &'static str> + 'a {
        let is_width = |name: &&str| {
            *name == self.axis || model.map.axis(name).is_some_and(|rule| rule.same_as.as_ref() == Some(&self.axis))
        };
        tensor.axes().map(|axis| axis.name()).filter(is_width)
    }

    fn tensors<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Tensor> {
        model.tensors.iter().filter(move |tensor| self.names_in(model, tensor).next().is_some())
    }

    fn usage<'a>(&self, model: &'a Model, tensor: &Tensor, axis: &str) -> AxisUse<'a> {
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

    /// The use that decides a tensor's gain. A square matrix has two uses, one for each dimension.
    fn main_usage<'a>(&self, model: &'a Model, tensor: &Tensor) -> AxisUse<'a> {
        let uses = self.names_in(model, tensor).map(|axis| self.usage(model, tensor, axis));
        let rank = |usage: &AxisUse| match usage {
            AxisUse::Inner => 0,
            AxisUse::Reader => 1,
            _ => 2,
        };
        uses.max_by_key(rank).unwrap_or(AxisUse::Inner)
    }

    /// The factor by which the model's code multiplies the output of the tensor rule `name`.
    fn scaled(&self, model: &Model, name: &str) -> SqrtPower {
        let value = self.rule(model).and_then(|rule| model.formula_inputs().value(rule.scaled.get(name)?));
        value.and_then(|value| value.as_i64()?.try_into().ok()).map_or(0, |roots: i8| roots.into())
    }

    /// The new epsilon for each config key. Returns `None` if some norm on the width has a hard-coded epsilon, or
    /// shares its key with a norm that is not on the width.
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
            let epsilon = model.formula_inputs().setting(&key)?.as_f64()? * self.old as f64 / self.new as f64;
            // Round to twelve digits, to avoid writing a value such as 8.000000000000001e-6.
            Some((key, format!("{epsilon:.11e}").parse().ok()?))
        };
        keys.into_iter().map(scaled).collect()
    }

    /// The factor by which a tied head's logits would grow, or `None` if the model has no tied head.
    fn head_excess(&self, model: &Model) -> Option<SqrtPower> {
        let is_stored = |name: &str| model.tensors.iter().any(|tensor| tensor.rule.name == name);
        // A map may list the embedding under several names, so it is recognized by its axes instead.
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

    /// The tied head, if it reads the output of `norm`. For a norm inside a stack, only the last layer's counts.
    fn feeds_head(&self, norm: &Norm, is_last: bool) -> Option<&TiedHead> {
        self.head.as_ref().filter(|head| is_last && head.norms.contains(&norm.name))
    }

    /// The gain to apply to the old values of `tensor`, if any. `is_last` is true for a tensor in the last layer of its
    /// stack, or in no stack.
    pub fn gain(&self, model: &Model, tensor: &Tensor, is_last: bool) -> Option<Gain> {
        self.names_in(model, tensor).next()?;
        let name = &tensor.rule.name;
        let output = |norm: &Norm| match (self.feeds_head(norm, is_last), norm.place) {
            (Some(head), _) => -head.excess,
            (None, NormPlace::After | NormPlace::Branch) => self.stream,
            (None, NormPlace::Before | NormPlace::Inner) => 0,
        };
        let (roots, offset) = match self.main_usage(model, tensor) {
            AxisUse::Scale(norm) => {
                (output(norm) - SqrtPower::from(self.method != WideningMethod::Repeat), norm.offset)
            }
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

    /// How to fill the new entries of `tensor` along `axis`, which is the width or an alias of it.
    pub fn extension(&self, model: &Model, tensor: &Tensor, axis: &str, is_last: bool) -> Extension {
        let zeros = Filling::Constant(0.0);
        Extension::Fill(match (self.method, self.usage(model, tensor, axis)) {
            // A tied head would sum over all copies, so the norm before it zeroes every copy but the first.
            (WideningMethod::Repeat, AxisUse::Scale(norm)) if self.feeds_head(norm, is_last).is_some() => {
                Filling::Constant(0.0 - norm.offset)
            }
            (WideningMethod::Repeat, AxisUse::Shift(norm)) if self.feeds_head(norm, is_last).is_some() => zeros,
            (WideningMethod::Repeat, AxisUse::Reader) => return Extension::Cancelling,
            (WideningMethod::Repeat, _) => Filling::Copy,
            _ if let Some(&fill) = tensor.rule.fills.get(axis) => fill,
            (_, AxisUse::Scale(_) | AxisUse::Multiplier) | (WideningMethod::PadWithMean, AxisUse::Writer) => {
                Filling::Mean
            }
            (_, AxisUse::Shift(_) | AxisUse::Inner | AxisUse::Writer) => zeros,
            // Without noise here, no gradient would reach the new entries of the stream.
            (_, AxisUse::Reader) => Filling::Normal,
        })
    }

    /// The warning to give, unless the outputs are known to stay the same.
    pub fn impact(&self, model: &Model) -> Option<Impact> {
        let is_proved = self.rule(model).is_some_and(AxisRule::is_proved_to_widen);
        self.obstacle.clone().or_else(|| {
            (!is_proved).then(|| {
                Impact::unknown(format!(
                    "growing {} relies on the norms declared in the axis map ({}), and that method has not been \
                     proved for this model type; check whether it changes the model's outputs",
                    quoted(&self.axis),
                    model.map.name
                ))
            })
        })
    }

    /// The warning for multi-token prediction layers, if the checkpoint has any.
    pub fn impact_on_prediction_layers(&self, model: &Model) -> Option<Impact> {
        let is_in_one = |tensor: &Tensor| {
            let is_trailing = tensor.stacks.iter().zip(&tensor.layers).any(|(stack, &layer)| layer >= stack.size);
            is_trailing || tensor.name().split('.').any(|segment| segment == "mtp")
        };
        self.tensors(model).any(is_in_one).then(|| {
            Impact::unknown(format!(
                "growing {} changes the outputs of the multi-token prediction layers; retrain them, or run the model \
                 without them",
                quoted(&self.axis)
            ))
        })
    }

    /// The notes for the report: how much the stored dtype rounds rescaled values, and whether the last hidden state is
    /// scaled.
    pub fn notes(&self, model: &Model) -> Vec<String> {
        let is_rounded = |tensor: &&Tensor| {
            let has_means =
                self.method == WideningMethod::PadWithMean && matches!(self.main_usage(model, tensor), AxisUse::Writer);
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
                let exact = match self.method == WideningMethod::PadWithZeros && !has_offset && dtype.size() < 4 {
                    true => format!("; at four times the width, {}, nothing would be rounded", 4 * self.old),
                    false => String::new(),
                };
                format!(
                    "widening {axis} computes new values in {} tensors, and storing them as {dtype} rounds each by up \
                     to 1 part in {}, like any arithmetic in {dtype}{exact}",
                    dtypes.len(),
                    1u64 << significant_bits(dtype)
                )
            }
        }];
        if let Some(head) = self.head.as_ref().filter(|head| head.excess != 0) {
            let factor = (self.old as f64 / self.new as f64).powf(f64::from(head.excess) / 2.0);
            notes.push(format!(
                "the output head is tied to the embedding, so the last hidden state is scaled by {factor:.4} to keep \
                 the logits unchanged"
            ));
        }
        notes
    }
}

/// The precision of a float dtype in bits, including the implicit leading bit.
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
