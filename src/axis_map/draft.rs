//! Drafts an axis map for a checkpoint, for a person to complete.

use std::collections::BTreeMap;

use super::axis_rule::Role;
use super::folding::{Folding, NameSegment, Stack};
use super::inspect::Summary;
use super::nearest::nearest;
use super::size_keys::{ModelPart, SizeKey, size_keys};
use super::source::FORMAT;
use crate::error::list;

/// Formats `text` as a TOML string. JSON's escapes are valid in TOML too.
fn literal(text: &str) -> String {
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
    serde_json::Value::from(text).to_string().chars().map(escape).collect()
}

/// The part of the model that a tensor's name suggests, such as the vision tower.
fn place_of(name: &[NameSegment]) -> ModelPart {
    ModelPart::of(name.iter().filter_map(|part| if let NameSegment::Text(text) = part { Some(*text) } else { None }))
}

/// The state of a draft while it is being written.
struct MapDraft {
    keys: Vec<SizeKey>,
    /// The axes that are declared so far: each name, and the TOML that follows it.
    axes: BTreeMap<String, String>,
}

impl Summary {
    /// Drafts an axis map for these tensors, as TOML.
    ///
    /// A dimension or a stack of layers gets an axis name only if exactly one size in the config matches it. If it is
    /// ambiguous, it becomes `"?"`, with the candidates in a comment. The map cannot be used until every `"?"` is
    /// replaced. A dimension that matches nothing stays a number. See the example of
    /// [`AxisMap`](crate::checkpoint::AxisMap).
    pub fn draft_map(&self) -> String {
        let folding = Folding::of(self.tensors.iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])));
        let mut draft = MapDraft { keys: size_keys(&self.settings), axes: BTreeMap::new() };
        let stacks = draft.stacks(&folding.stacks);
        let mut shapes: BTreeMap<&[NameSegment], Vec<&[usize]>> = BTreeMap::new();
        for (name, tensor) in folding.names.iter().zip(&self.tensors) {
            shapes.entry(name).or_default().push(&tensor.shape);
        }
        let tensors: String = shapes.into_iter().map(|(name, shapes)| draft.tensor(name, &shapes, &stacks)).collect();
        let axes: String = draft.axes.iter().map(|(name, line)| format!("{name} = {line}\n")).collect();
        let ranks = self.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.shape.len()));
        let nearest = nearest(ranks, &self.settings)
            .filter(|nearest| 2 * nearest.known >= nearest.tensors)
            .map_or(String::new(), |nearest| format!("# {nearest}.\n"));
        format!(
            "# A draft, guessed from sizes and names. Check every axis name, and replace each \"?\". A number is\n\
             # never resized. There are no fills yet, so growing an axis changes the outputs until you add them.\n\
             {nearest}format = {FORMAT}\n\n[axes]\n{axes}\n[tensors]{tensors}"
        )
    }
}

impl MapDraft {
    /// Declares the axis for the size key at this index, and returns its name.
    fn declare(&mut self, key: usize) -> String {
        let SizeKey { key, axis, role, .. } = &self.keys[key];
        let mut fields = vec![format!("config = {}", literal(key))];
        fields.extend(role.filter(|role| role.name() != axis).map(|role| format!("role = \"{role}\"")));
        fields.extend((*role == Some(Role::Vocab)).then(|| "keeps_outputs = true".into()));
        self.axes.insert(axis.clone(), format!("{{ {} }}", list(fields)));
        axis.clone()
    }

    /// The indices of the keys that have this `size` and that best match the part of the model `place`.
    fn matching(&self, size: usize, place: ModelPart, is_wanted: impl Fn(&SizeKey) -> bool) -> Vec<usize> {
        let candidates =
            || (0..self.keys.len()).filter(|&key| self.keys[key].size == size && is_wanted(&self.keys[key]));
        let fit = |key: usize| place.fit(self.keys[key].place, &self.keys);
        let best = candidates().filter_map(fit).max();
        candidates().filter(|&key| best.is_some() && fit(key) == best).collect()
    }

    /// Declares an axis for each stack, and returns their names.
    fn stacks(&mut self, stacks: &[Stack]) -> Vec<String> {
        let role_of = |stack: &Stack| {
            if stack.is_of_experts() { Some(Role::Expert) } else { (!stack.is_nested()).then_some(Role::Layer) }
        };
        let keys_of = |stack: &Stack| {
            self.matching(stack.len, place_of(&stack.path), |key| key.role.is_some() && key.role == role_of(stack))
        };
        let keys: Vec<Vec<usize>> = stacks.iter().map(keys_of).collect();
        let mut names = Vec::new();
        for (stack, candidates) in stacks.iter().zip(&keys) {
            // Use a key only if no other stack matches it: two stacks of equal length may have separate keys.
            if let [only] = candidates[..]
                && keys.iter().filter(|others| others.contains(&only)).count() == 1
            {
                names.push(self.declare(only));
                continue;
            }
            let role = role_of(stack);
            let taken = |name: &str| self.axes.contains_key(name) || self.keys.iter().any(|key| key.axis == name);
            let name = place_of(&stack.path).axis_name(role.map_or("index", Role::name), taken);
            let hint = match list(candidates.iter().map(|&key| &self.keys[key].key)) {
                keys if keys.is_empty() => "no known config key holds that number; if none does, replace `config` \
                                            with `fixed = \"the reason\"`"
                    .into(),
                keys => format!("the key may be {keys}"),
            };
            let role = role.map_or(String::new(), |role| format!(", role = \"{role}\""));
            self.axes
                .insert(name.clone(), format!("{{ config = \"?\"{role} }} # it has {} entries, and {hint}", stack.len));
            names.push(name);
        }
        names
    }

    /// The TOML line for the tensors whose folded name is `name`.
    fn tensor(&mut self, name: &[NameSegment], shapes: &[&[usize]], stacks: &[String]) -> String {
        let (mut dims, mut hints) = (Vec::<String>::new(), Vec::new());
        for (position, &size) in shapes[0].iter().enumerate() {
            let dimension =
                match shapes.iter().all(|shape| shape.get(position) == Some(&size) && shape.len() == shapes[0].len()) {
                    true => self.dimension(size, name),
                    false => Err("the shape differs by layer; describe that with `cases` or `_`".into()),
                };
            dims.push(match dimension {
                Ok(axis) if self.axes.contains_key(&axis) && dims.contains(&axis) => {
                    let second = format!("{axis}_{position}_again");
                    self.axes.insert(second.clone(), format!("{{ same_as = {} }}", literal(&axis)));
                    second
                }
                Ok(dimension) => dimension,
                Err(hint) => {
                    hints.push(hint);
                    "?".into()
                }
            });
        }
        hints.dedup();
        let segment = |part: &NameSegment| match part {
            NameSegment::Text(text) => text.replace('{', "{{").replace('}', "}}"),
            NameSegment::Stack(stack) => format!("{{{}}}", stacks[*stack]),
        };
        let name = name.iter().map(segment).collect::<Vec<_>>().join(".");
        let comment = if hints.is_empty() { String::new() } else { format!(" # {}", hints.join("; ")) };
        format!("\n{} = [{}]{comment}", literal(&name), list(dims.iter().map(|dim| literal(dim))))
    }

    /// The axis name or number for one dimension of the tensor `name`. If it is ambiguous, the error lists the
    /// candidates.
    fn dimension(&mut self, size: usize, name: &[NameSegment]) -> Result<String, String> {
        let is_classifier = name
            .iter()
            .any(|part| matches!(part, NameSegment::Text(text) if text.contains("classif") || *text == "score"));
        let is_dimension = |key: &SizeKey| {
            size > 1 && key.role != Some(Role::Layer) && (key.role != Some(Role::Label) || is_classifier)
        };
        let place = place_of(name);
        let suited = self.matching(size, place, is_dimension);
        // Fall back on keys of other parts, since a projection between two parts has a size from each.
        let elsewhere =
            (0..self.keys.len()).filter(|&key| self.keys[key].size == size && is_dimension(&self.keys[key]));
        let keys = if suited.is_empty() { elsewhere.collect() } else { suited.clone() };
        let products = self.products(size, place, keys.is_empty());
        let is_in_stack = name.iter().any(|part| matches!(part, NameSegment::Stack(_)));
        // A tensor inside a layer is unlikely to have a vocabulary, position or label axis.
        let is_plausible = |key: &SizeKey| key.is_size && !(is_in_stack && key.role.is_some_and(Role::is_table));
        match suited[..] {
            [] if keys.is_empty() && products.is_empty() => {
                (!is_in_stack).then(|| self.padded(size)).flatten().map_or_else(|| Ok(size.to_string()), Err)
            }
            [only] if products.is_empty() && is_plausible(&self.keys[only]) => Ok(self.declare(only)),
            _ => {
                let mut choices: Vec<String> = keys.into_iter().map(|key| self.declare(key)).collect();
                for (number, keys) in products {
                    let factors = (number > 1)
                        .then(|| number.to_string())
                        .into_iter()
                        .chain(keys.into_iter().map(|key| self.declare(key)));
                    choices.push(factors.collect::<Vec<_>>().join(" * "));
                }
                let caveat = if choices.len() == 1 { ", unless that is a coincidence" } else { "" };
                Err(format!("{size} is {}{caveat}", choices.join(" or ")))
            }
        }
    }

    /// The comment to write if `size` is only a few rows more than the number of tokens or positions.
    fn padded(&mut self, size: usize) -> Option<String> {
        let is_near = |key: &SizeKey| {
            matches!(key.role, Some(Role::Vocab | Role::Position))
                && size > key.size
                && size - key.size <= (key.size / 100).max(2)
        };
        let key = self.keys.iter().position(is_near)?;
        let (rows, axis) = (size - self.keys[key].size, self.declare(key));
        Some(format!("{size} is {rows} + {axis} or {axis} + {rows}, unless that is a coincidence"))
    }

    /// The common fused dimensions that would have this `size`. Each is a multiplier, and the keys that it multiplies.
    fn products(&self, size: usize, place: ModelPart, is_unexplained: bool) -> Vec<(usize, Vec<usize>)> {
        let with_role = |roles: &'static [Role]| {
            let suits = move |key: &SizeKey| {
                key.role.is_some_and(|role| roles.contains(&role)) && place.fit(key.place, &self.keys).is_some()
            };
            (0..self.keys.len()).filter(move |&key| suits(&self.keys[key]))
        };
        let heads = with_role(&[Role::Head, Role::KvHead])
            .flat_map(|head| with_role(&[Role::HeadDim]).map(move |dim| vec![head, dim]));
        let multiples = |keys: Vec<usize>| {
            let one = keys.iter().map(|&key| self.keys[key].size).fold(1, usize::saturating_mul);
            // Try a multiplier of 4 only if nothing else matches: an MLP is often four times the width, but has its own
            // key.
            let mut numbers = (if keys.len() == 1 { 2 } else { 1 })..=(if is_unexplained { 4 } else { 3 });
            numbers.find(|number| one.saturating_mul(*number) == size).map(|number| (number, keys))
        };
        with_role(&[Role::Embed, Role::Mlp]).map(|key| vec![key]).chain(heads).filter_map(multiples).collect()
    }
}
