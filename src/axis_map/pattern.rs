//! Tensor names with placeholders for layers: `blocks.{layer}.attn.weight`.

use std::fmt;

use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::tree::Path;

/// A tensor name in which whole segments can be placeholders for a layer number. In text, literal braces are doubled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pattern(Vec<PatternSegment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum PatternSegment {
    Text(String),
    Layer(String),
}

/// Parses a name segment as a layer number. Only the canonical spelling counts, so `01` and `+1` do not.
pub(crate) fn layer_number(segment: &str) -> Option<usize> {
    let canonical = segment.bytes().all(|byte| byte.is_ascii_digit()) && (segment == "0" || !segment.starts_with('0'));
    segment.parse().ok().filter(|_| canonical)
}

/// Whether any segment of a name is a number.
pub(crate) fn is_in_layer(name: &str) -> bool {
    name.split('.').any(|segment| layer_number(segment).is_some())
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self> {
        let segment = |part: &str| {
            let axis = part.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
            if let Some(axis) = axis.filter(|axis| !axis.is_empty() && !axis.contains(['{', '}'])) {
                return Ok(PatternSegment::Layer(axis.into()));
            }
            let paired = !part.replace("{{", "").replace("}}", "").contains(['{', '}']);
            ensure!(
                paired,
                Checkpoint,
                "in {}, a placeholder must be a whole segment between dots, as in `h.{{layer}}.w`",
                quoted(text)
            );
            Ok(PatternSegment::Text(part.replace("{{", "{").replace("}}", "}")))
        };
        text.split('.').map(segment).collect::<Result<_>>().map(Self)
    }

    /// The pattern that matches exactly `name`, with no placeholders.
    pub fn literal(name: &str) -> Self {
        Self(name.split('.').map(|part| PatternSegment::Text(part.into())).collect())
    }

    /// The pattern for a pytree path, with a placeholder for each stack that the path passes through.
    pub fn of_path(path: &Path) -> Result<Self> {
        let axes: Vec<_> = path.stack_axes().collect();
        // Format the path with all layer numbers 0, and with all 1. The segments that differ are the placeholders.
        let [zeros, ones] = [0, 1].map(|number| path.with_layers(&vec![number; axes.len()]));
        let mut axes = axes.iter().map(|axis| axis.name());
        let segment = |(zero, one): (&str, &str)| match if zero == one { None } else { axes.next() } {
            None => Ok(PatternSegment::Text(zero.into())),
            Some(axis) => {
                ensure!(
                    !axis.contains(['.', '{', '}']),
                    Axis,
                    "cannot save a stack along the axis `{axis}`: its name contains a dot or a brace; rename the axis"
                );
                Ok(PatternSegment::Layer(axis.into()))
            }
        };
        zeros.split('.').zip(ones.split('.')).map(segment).collect::<Result<_>>().map(Self)
    }

    /// Applies `rename` to the axis of each placeholder.
    pub fn renamed(mut self, rename: impl Fn(&mut String)) -> Self {
        for segment in &mut self.0 {
            if let PatternSegment::Layer(axis) = segment {
                rename(axis);
            }
        }
        self
    }

    /// The axes of the placeholders, from left to right.
    pub fn stack_axes(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter_map(|segment| if let PatternSegment::Layer(axis) = segment { Some(axis.as_str()) } else { None })
    }

    /// For each placeholder, the number of segments that come after it.
    pub fn placeholders_from_end(&self) -> impl Iterator<Item = usize> + '_ {
        let from_end = (0..self.0.len()).rev().zip(&self.0);
        from_end.filter(|(_, segment)| matches!(segment, PatternSegment::Layer(_))).map(|(after, _)| after)
    }

    /// The part of the pattern before placeholder number `depth`, which names the stack that the placeholder indexes.
    pub fn stack_at(&self, depth: usize) -> Self {
        let mut placeholders = (0..self.0.len()).filter(|&index| matches!(self.0[index], PatternSegment::Layer(_)));
        Self(self.0[..placeholders.nth(depth).unwrap_or(self.0.len())].to_vec())
    }

    /// Substitutes `layers` for the placeholders.
    pub fn name(&self, layers: &[usize]) -> String {
        let mut layers = layers.iter();
        let text = |segment: &PatternSegment| match segment {
            PatternSegment::Text(text) => text.clone(),
            PatternSegment::Layer(axis) => layers.next().map_or_else(|| format!("{{{axis}}}"), usize::to_string),
        };
        self.0.iter().map(text).collect::<Vec<_>>().join(".")
    }

    /// If `name` matches the pattern, returns the number that it has for each placeholder.
    pub fn matches(&self, name: &str) -> Option<Vec<usize>> {
        let (mut parts, mut layers) = (name.split('.'), Vec::new());
        for segment in &self.0 {
            match (segment, parts.next()?) {
                (PatternSegment::Text(text), part) if text == part => {}
                (PatternSegment::Layer(_), part) => layers.push(layer_number(part)?),
                _ => return None,
            }
        }
        parts.next().is_none().then_some(layers)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |segment: &PatternSegment| match segment {
            PatternSegment::Text(text) => text.replace('{', "{{").replace('}', "}}"),
            PatternSegment::Layer(axis) => format!("{{{axis}}}"),
        };
        f.write_str(&self.0.iter().map(text).collect::<Vec<_>>().join("."))
    }
}

/// Every combination of one index from each stack with these `sizes`, in row-major order.
pub(crate) fn all_layers(sizes: &[usize]) -> impl Iterator<Item = Vec<usize>> + '_ {
    (0..sizes.iter().product()).map(move |mut position: usize| {
        let mut layers = vec![0; sizes.len()];
        for (layer, size) in layers.iter_mut().zip(sizes).rev() {
            (*layer, position) = (position % size, position / size);
        }
        layers
    })
}
