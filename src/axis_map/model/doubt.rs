//! What can and cannot be told about tensors that no map describes.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::{Model, Naming, Tensor};
use crate::axis::Axis;
use crate::axis_map::pattern::{Pattern, layer_number};
use crate::axis_map::{AxisRule, Factor, Rule};
use crate::error::{Result, ensure};
use crate::store::header::{Entry, array_type};
use crate::store::text::{quoted, some};

const VOCAB_KEY: &str = "vocab_size";
const OFFER: &str =
    "`axtree inspect SRC --draft-map` prints a draft of an axis map: complete it, and pass it with --map";

fn is_in_layer(name: &str) -> bool {
    name.split('.').any(|segment| layer_number(segment).is_some())
}

fn described(entry: &Entry) -> String {
    format!("{} {:?}", quoted(&entry.name), entry.shape)
}

impl Model {
    /// With no map, takes the dimensions of the config's vocabulary size for `vocab`.
    pub(super) fn name_by_size(&mut self) -> Result<()> {
        let Some(size) = self.stated(VOCAB_KEY) else { return Ok(()) };
        let rule = AxisRule { config: Some(VOCAB_KEY.into()), keeps_outputs: true, ..AxisRule::default() };
        self.map.axes.push(("vocab".into(), rule));
        self.sizes.insert("vocab".into(), size);
        if !self.rivals(size).is_empty() {
            return Ok(());
        }
        for stored in std::mem::take(&mut self.unknown) {
            let Entry { name, dtype, shape } = &stored.entry;
            // A vocabulary is not repeated layer by layer, so there the size is another axis's.
            let is_clear = shape.iter().filter(|&&own| own == size).count() == 1 && !is_in_layer(name);
            if !is_clear || !array_type(*dtype).is_some_and(|dtype| dtype.is_float()) {
                self.unknown.push(stored);
                continue;
            }
            let factor =
                |&own: &usize| vec![if own == size { Factor::Axis("vocab".into()) } else { Factor::Number(own) }];
            let mut rule = Rule::plain(Pattern::literal(name), shape.iter().map(factor).collect());
            // Any two of one shape may be tied, and then need the same noise.
            rule.tied = Some(format!("{shape:?}"));
            let dims = shape.iter().map(|&own| vec![Axis::new(if own == size { "vocab" } else { "" }, own)]).collect();
            let (stacks, layers) = (Vec::new(), Vec::new());
            self.tensors.push(Tensor { stored, rule: Arc::new(rule), stacks, layers, dims: Some(dims) });
        }
        Ok(())
    }

    /// The config's other keys that state the same size as the vocabulary's.
    fn rivals(&self, size: usize) -> Vec<String> {
        fn search(path: String, value: &Value, size: usize, found: &mut Vec<String>) {
            match value {
                Value::Object(table) => {
                    table.iter().for_each(|(key, value)| search(format!("{path}.{key}"), value, size, found));
                }
                Value::Array(items) => items.iter().for_each(|item| search(path.clone(), item, size, found)),
                _ if value.as_u64() == Some(size as u64) && path[1..] != *VOCAB_KEY => found.push(quoted(&path[1..])),
                _ => {}
            }
        }
        let mut found = Vec::new();
        if let Some(config) = self.config.as_ref().and_then(|config| config.get::<Value>(&[])) {
            search(String::new(), &config, size, &mut found);
        }
        found
    }

    /// Why a checkpoint with no map cannot have `axis` resized.
    pub(super) fn why_unnamed(&self, axis: &str) -> String {
        if self.folder().join("adapter_config.json").exists() && self.config.is_none() {
            let tensors =
                some(self.unknown.iter().filter(|own| !is_in_layer(&own.entry.name)).map(|own| described(&own.entry)));
            let saved = if tensors.is_empty() { tensors } else { format!(", with {tensors}") };
            return format!(
                "this is an adapter (`adapter_config.json`{saved}), and its sizes must stay those of its base model; \
                 merge the two and resize the result"
            );
        }
        let model_type = self.config.as_ref().map(|config| config.get::<String>(&["model_type"]));
        let cause = match model_type {
            Some(Some(name)) => format!("no axis map is built in for the model type {}", quoted(name)),
            Some(None) => "the config has no `model_type` to choose an axis map by".into(),
            None => "the checkpoint names no axes and has no `config.json`".into(),
        };
        let detail = match self.stated(VOCAB_KEY).filter(|_| axis == "vocab") {
            None => format!("so nothing says which dimensions are {}", quoted(axis)),
            Some(size) => {
                let holders = self.unknown.iter().filter(|own| own.entry.shape.contains(&size));
                match (some(holders.map(|own| described(&own.entry))), some(self.rivals(size))) {
                    (holders, _) if holders.is_empty() => {
                        format!("and no tensor has the config's `{VOCAB_KEY}`, {size}")
                    }
                    (holders, rivals) if rivals.is_empty() => {
                        format!("and {size} may not be the vocabulary in {holders}")
                    }
                    (holders, rivals) => {
                        format!("and {size} is both `{VOCAB_KEY}` and {rivals}, which leaves {holders} in doubt")
                    }
                }
            }
        };
        format!("{cause}, {detail}. {OFFER}")
    }

    /// Refuses an axis that a quantized tensor has, or that an unknown one may have. `others` are
    /// tensors in side files.
    pub fn check_resizable(&self, axis: &str, size: usize, others: &[Entry]) -> Result<()> {
        let module = |name: &str| name.rsplit_once('.').map_or(String::new(), |(module, _)| module.into());
        let has_axis = |name: &str| self.map.find(name).is_some_and(|found| found.0.has(axis));
        let packed = self.tensors.iter().filter(|own| own.dims.is_none() && own.rule.has(axis)).map(Tensor::name);
        // GPTQ and AWQ store `qweight`, `scales` and more in place of a module's `weight`.
        let replaced = self.unknown.iter().map(|own| own.entry.name.as_str()).filter(|name| {
            let weight = format!("{}.weight", module(name));
            self.weights.get(&weight).is_none() && has_axis(&weight)
        });
        let quantized = some(packed.chain(replaced).map(quoted));
        ensure!(
            quantized.is_empty(),
            Checkpoint,
            "{} is an axis of quantized tensors, which can be copied but not resized: {quantized}. Resize the model \
             before it is quantized",
            quoted(axis)
        );

        let mut sizes: HashSet<usize> = (1..=3).map(|parts| size.saturating_mul(parts)).collect();
        for tensor in self.tensors.iter().filter(|tensor| tensor.rule.has(axis)) {
            let dims =
                tensor.rule.dims.iter().flatten().zip(tensor.dims.iter().flatten()).zip(&tensor.stored.entry.shape);
            for ((factors, measured), &size) in dims.filter(|dim| dim.0.0.iter().any(|own| own.axis() == Some(axis))) {
                let told_apart = factors.len() == measured.len() && measured.iter().any(|own| own.name() == axis);
                ensure!(
                    told_apart,
                    Checkpoint,
                    "nothing gives the other sizes that {} is fused with in {}",
                    quoted(axis),
                    quoted(tensor.name())
                );
                sizes.insert(size);
            }
        }
        let is_stack = self.tensors.iter().any(|tensor| tensor.stacks.iter().any(|stack| stack.name() == axis));
        let may_hold = |entry: &&Entry| {
            if let Some(may_have) = self.quantized_may_have(entry, is_in_layer(&entry.name), axis, size) {
                return may_have;
            }
            // A padded or shifted table is a little off the size, and one of distances has 2n - 1 rows.
            let similar = |&own: &usize| {
                sizes.contains(&own) || own.abs_diff(size) <= size / 100 || (axis == "position" && own + 1 == 2 * size)
            };
            let beside_weight =
                || has_axis(&format!("{}.weight", module(&entry.name))) && entry.shape.iter().any(|&own| own > 1);
            entry.shape.iter().any(similar) || (is_stack && is_in_layer(&entry.name)) || beside_weight()
        };
        let doubtful = some(self.unknown.iter().map(|own| &own.entry).filter(may_hold).map(described));
        let source = match self.naming {
            Naming::Map => format!("the axis map ({}) does not know", self.map.name),
            _ => "nothing names the axes of".into(),
        };
        ensure!(
            doubtful.is_empty(),
            Checkpoint,
            "{source} {doubtful}, which may have the axis {}. {OFFER}",
            quoted(axis)
        );
        let fixed = some(
            others
                .iter()
                .filter(|entry| ["embed", "vocab"].contains(&axis) && entry.shape.contains(&size))
                .map(described),
        );
        ensure!(
            fixed.is_empty(),
            Checkpoint,
            "{fixed}, in a module after the model, may have the axis {}",
            quoted(axis)
        );
        Ok(())
    }
}
