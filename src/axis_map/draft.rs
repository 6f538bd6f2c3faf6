//! A first version of an axis map, for a person to complete.

use std::collections::BTreeMap;

use super::axis_rule::Role;
use super::folding::{Folding, NameSegment, Stack};
use super::inspect::Summary;
use super::nearest::nearest;
use super::size_keys::{ModelPart, SizeKey, size_keys};
use super::source::FORMAT;
use crate::error::list;

/// `text` as a TOML string, whose escapes include JSON's.
fn literal(text: &str) -> String {
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
    serde_json::Value::from(text).to_string().chars().map(escape).collect()
}

fn place_of(name: &[NameSegment]) -> ModelPart {
    ModelPart::of(name.iter().filter_map(|part| if let NameSegment::Text(text) = part { Some(*text) } else { None }))
}

struct MapDraft {
    keys: Vec<SizeKey>,
    /// The line of each axis, after its name.
    axes: BTreeMap<String, String>,
}

impl Summary {
    /// An axis map in TOML for these tensors. A dimension or a stack is named only where one of the config's sizes
    /// fits it and nothing else does. Otherwise it is `"?"`, with the choices in a comment, and the map is refused
    /// until that is replaced.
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
            "# A draft, made from sizes and names alone. Check every name, and replace each \"?\". A number is never\n\
             # resized. No fills are given, so growing an axis will change the outputs until you add them.\n\
             {nearest}format = {FORMAT}\n\n[axes]\n{axes}\n[tensors]{tensors}"
        )
    }
}

impl MapDraft {
    fn declare(&mut self, key: usize) -> String {
        let SizeKey { key, axis, role, .. } = &self.keys[key];
        let mut fields = vec![format!("config = {}", literal(key))];
        fields.extend(role.filter(|role| role.name() != axis).map(|role| format!("role = \"{role}\"")));
        fields.extend((*role == Some(Role::Vocab)).then(|| "keeps_outputs = true".into()));
        self.axes.insert(axis.clone(), format!("{{ {} }}", list(fields)));
        axis.clone()
    }

    /// The keys that may be meant for something of this `size` in this `place`: those that suit it best.
    fn matching(&self, size: usize, place: ModelPart, is_wanted: impl Fn(&SizeKey) -> bool) -> Vec<usize> {
        let found = || (0..self.keys.len()).filter(|&key| self.keys[key].size == size && is_wanted(&self.keys[key]));
        let fit = |key: usize| place.fit(self.keys[key].place, &self.keys);
        let best = found().filter_map(fit).max();
        found().filter(|&key| best.is_some() && fit(key) == best).collect()
    }

    /// Declares an axis for each stack, and gives their names.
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
            // Two stacks of one length need not share a key.
            if let [only] = candidates[..]
                && keys.iter().filter(|others| others.contains(&only)).count() == 1
            {
                names.push(self.declare(only));
                continue;
            }
            let role = role_of(stack);
            let taken = |name: &str| self.axes.contains_key(name) || self.keys.iter().any(|key| key.axis == name);
            let name = place_of(&stack.path).axis_name(role.map_or("index", Role::name), taken);
            let doubt = match list(candidates.iter().map(|&key| &self.keys[key].key)) {
                keys if keys.is_empty() => "no key of the config is known to state it; if none does, write `fixed = \"why\"` in place of `config`".into(),
                keys => format!("the key may be {keys}"),
            };
            let role = role.map_or(String::new(), |role| format!(", role = \"{role}\""));
            self.axes.insert(
                name.clone(),
                format!("{{ config = \"?\"{role} }} # it has {} entries, and {doubt}", stack.len),
            );
            names.push(name);
        }
        names
    }

    /// The line for the tensors that have this folded `name`.
    fn tensor(&mut self, name: &[NameSegment], shapes: &[&[usize]], stacks: &[String]) -> String {
        let (mut dims, mut doubts) = (Vec::<String>::new(), Vec::new());
        for (position, &size) in shapes[0].iter().enumerate() {
            let dimension =
                match shapes.iter().all(|shape| shape.get(position) == Some(&size) && shape.len() == shapes[0].len()) {
                    true => self.dimension(size, name),
                    false => Err("the shape differs by layer, which `cases` or `_` can say".into()),
                };
            dims.push(match dimension {
                Ok(axis) if self.axes.contains_key(&axis) && dims.contains(&axis) => {
                    let second = format!("{axis}_{position}_again");
                    self.axes.insert(second.clone(), format!("{{ same_as = {} }}", literal(&axis)));
                    second
                }
                Ok(dimension) => dimension,
                Err(doubt) => {
                    doubts.push(doubt);
                    "?".into()
                }
            });
        }
        doubts.dedup();
        let segment = |part: &NameSegment| match part {
            NameSegment::Text(text) => text.replace('{', "{{").replace('}', "}}"),
            NameSegment::Stack(stack) => format!("{{{}}}", stacks[*stack]),
        };
        let name = name.iter().map(segment).collect::<Vec<_>>().join(".");
        let comment = if doubts.is_empty() { String::new() } else { format!(" # {}", doubts.join("; ")) };
        format!("\n{} = [{}]{comment}", literal(&name), list(dims.iter().map(|dim| literal(dim))))
    }

    /// The axis or the number for a dimension of the tensor `name`, or what it may be.
    fn dimension(&mut self, size: usize, name: &[NameSegment]) -> Result<String, String> {
        let is_classifier = name
            .iter()
            .any(|part| matches!(part, NameSegment::Text(text) if text.contains("classif") || *text == "score"));
        let is_dimension = |key: &SizeKey| {
            size > 1 && key.role != Some(Role::Layer) && (key.role != Some(Role::Label) || is_classifier)
        };
        let place = place_of(name);
        let suited = self.matching(size, place, is_dimension);
        // A projection between two parts has a size of each.
        let elsewhere =
            (0..self.keys.len()).filter(|&key| self.keys[key].size == size && is_dimension(&self.keys[key]));
        let keys = if suited.is_empty() { elsewhere.collect() } else { suited.clone() };
        let products = self.products(size, place, keys.is_empty());
        let is_in_stack = name.iter().any(|part| matches!(part, NameSegment::Stack(_)));
        // Layers hold no table of tokens or positions.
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
                Err(format!(
                    "{size} is {}{}",
                    choices.join(" or "),
                    if choices.len() == 1 { ", or only equal to it" } else { "" }
                ))
            }
        }
    }

    /// The doubt that is due if `size` is a few rows more than a table of tokens or positions has entries.
    fn padded(&mut self, size: usize) -> Option<String> {
        let is_near = |key: &SizeKey| {
            matches!(key.role, Some(Role::Vocab | Role::Position))
                && size > key.size
                && size - key.size <= (key.size / 100).max(2)
        };
        let key = self.keys.iter().position(is_near)?;
        let (rows, axis) = (size - self.keys[key].size, self.declare(key));
        Some(format!("{size} is {rows} + {axis} or {axis} + {rows}, or only equal to it"))
    }

    /// The usual ways in which sizes are fused that would give `size`: a number, and the keys that it multiplies.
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
            // An MLP is often four times the width, and then its own key says so.
            let mut numbers = (if keys.len() == 1 { 2 } else { 1 })..=(if is_unexplained { 4 } else { 3 });
            numbers.find(|number| one.saturating_mul(*number) == size).map(|number| (number, keys))
        };
        with_role(&[Role::Embed, Role::Mlp]).map(|key| vec![key]).chain(heads).filter_map(multiples).collect()
    }
}
