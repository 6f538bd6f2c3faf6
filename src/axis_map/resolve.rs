//! Resolves a map for one config: chooses its variants, mounts its components, and qualifies all names.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use toml::Table;

use super::axis_rule::{AxisRule, Role};
use super::dimension::Factor;
use super::entry::{StringList, read};
use super::formula::syntax::{is_name, spelled};
use super::formula::{Bindings, Formula, Namespace, is_true};
use super::library;
use super::rules::{Mount, Rules};
use super::setting_rule::{Invariant, SettingRule};
use super::source::{Section, Sections};
use super::tensor_rule::{Epsilon, Norm, TensorRule};
use crate::error::{Error, Result, ensure, err};
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::text::quoted;

/// How deeply components may be nested.
const MAX_DEPTH: usize = 8;

/// Which of a map's variants to apply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variants {
    /// Those whose `when` condition is true for the config.
    Matching,
    /// All of them, in order to find mistakes in any.
    All,
}

/// The rules of a map for `config`, or `None` if the config's language model has a type with no map.
pub(super) fn resolve(
    name: &str,
    sections: &[Section],
    config: &ModelConfig,
    variants: Variants,
) -> Result<Option<Rules>> {
    let rules = Rules { name: name.into(), ..Rules::default() };
    let mut resolver = Resolver { config, variants, rules, depth: 0, unmapped: Vec::new() };
    resolver.mount(sections, &Namespace::default(), &[String::new()])?;
    if resolver.unmapped.iter().any(String::is_empty) {
        return Ok(None);
    }
    resolver.declare_unmapped_axes();
    Ok(Some(resolver.rules))
}

/// The keys of a `[components]` entry that say where to mount it, and which map describes it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Component {
    main: bool,
    under: Option<StringList>,
    scope: StringList,
    model_type: Option<String>,
}

/// The name of each component, with its table from each section that mentions it.
type Components = Vec<(String, Vec<Table>)>;

const MOUNTING_KEYS: [&str; 4] = ["main", "under", "scope", "model_type"];

/// Builds the rules, one mounted map at a time.
struct Resolver<'a> {
    config: &'a ModelConfig,
    variants: Variants,
    rules: Rules,
    depth: usize,
    /// The qualifiers of the components whose model type has no map.
    unmapped: Vec<String>,
}

/// The values of the names in a variant's condition. They are all config keys, since no axes exist at that point.
struct VariantBindings<'a> {
    config: &'a ModelConfig,
    defaults: &'a ModelConfig,
}

impl Bindings for VariantBindings<'_> {
    fn value(&self, namespace: &Namespace, name: &str) -> Option<Value> {
        let key = namespace.scope.key(name);
        Some(self.config.get(&key).or_else(|| self.defaults.get(&key)).cloned().unwrap_or_default())
    }
}

/// Returns a function that prefixes an error with the map entry that caused it.
fn within<'a>(kind: &'a str, name: &'a str) -> impl Fn(Error) -> Error + 'a {
    move |error| error.context(format_args!("{kind} {}", quoted(name)))
}

/// Every concatenation of one of `starts` with one of `ends`.
fn joined<'a>(starts: &[String], ends: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
    starts.iter().flat_map(|start| ends.clone().map(move |end| format!("{start}{end}"))).collect()
}

impl Resolver<'_> {
    /// Adds the rules of the map that consists of `sections`. Its tensor names begin with one of the prefixes `under`.
    fn mount(&mut self, sections: &[Section], namespace: &Namespace, under: &[String]) -> Result<()> {
        let (map, components) = self.merged(sections, namespace)?;
        let prefixes = joined(under, map.prefixes.iter().flatten().map(String::as_str).chain([""]));
        let (position, first_axis) = (self.rules.mounts.len(), self.rules.axes.len());
        for (name, tables) in components {
            self.mount_component(&name, tables, namespace, &prefixes).map_err(within("component", &name))?;
        }

        // Qualify only this map's own axes. Any other name is an enclosing map's axis, and is fully qualified already.
        let inner: Vec<String> = self.rules.axes[first_axis..].iter().map(|(name, _)| name.clone()).collect();
        let rename = |axis: &mut String| {
            if map.axes.contains_key(axis) || inner.contains(&namespace.axis(axis)) {
                *axis = namespace.axis(axis);
            }
        };
        for (name, value) in &map.axes {
            ensure!(
                is_name(name),
                Checkpoint,
                "{} is not a valid axis name; use only letters, digits and `_`",
                quoted(name)
            );
            let mut rule: AxisRule = read(value.clone()).map_err(within("axis", name))?;
            let is_settled = !rule.config.iter().any(|key| key == "?");
            ensure!(
                is_settled,
                Checkpoint,
                "the axis {} still has the draft's placeholder `?`; replace it with the config key that holds the \
                 axis's size",
                quoted(name)
            );
            rule.role = rule.role.or_else(|| Role::named(name));
            rule.mount(namespace, &rename);
            let name = namespace.axis(name);
            match self.rules.axes.iter_mut().find(|(declared, _)| *declared == name) {
                Some((_, of_component)) => *of_component = rule,
                None => self.rules.axes.push((name, rule)),
            }
        }
        if let Some(widens) = &map.widens {
            for (name, rule) in &mut self.rules.axes[first_axis..] {
                let is_listed = widens.iter().any(|listed| namespace.axis(listed) == *name);
                rule.widens = Some(is_listed && rule.widens != Some(false));
            }
        }
        let mut rules = Vec::new();
        for (name, value) in map.tensors.iter().chain(&self.add_norms(&map, namespace)?) {
            let rule = TensorRule::parse(name, value, namespace, &rename).map_err(within("tensor", name))?;
            self.add_cases(&rule);
            rules.push(Arc::new(rule));
        }
        for (key, value) in &map.settings {
            let setting = SettingRule::parse(key, value.clone(), namespace, &rename).map_err(within("setting", key))?;
            self.rules.settings.retain(|other| (&other.file, &other.key) != (&setting.file, &setting.key));
            self.rules.settings.push(setting);
        }
        for (name, value) in &map.invariants {
            let invariant = Invariant::parse(value.clone(), namespace, &rename).map_err(within("invariant", name))?;
            self.rules.invariants.push(invariant);
        }
        self.rules.mounts.insert(position, Mount { prefixes, aliases: map.aliases, rules, copied: map.copied });
        Ok(())
    }

    /// Merges the sections that apply into one, and collects their components.
    fn merged(&mut self, sections: &[Section], namespace: &Namespace) -> Result<(Section, Components)> {
        // Add all unconditional defaults first, because a variant's condition also sees those of the maps that extend
        // its own.
        for section in sections.iter().filter(|section| section.when.is_none()) {
            self.add_defaults(&section.defaults, &namespace.scope)?;
        }
        let applicable: Vec<&Section> = sections
            .iter()
            .filter(|section| section.when.as_ref().is_none_or(|when| self.holds(when, namespace)))
            .collect();
        let (mut map, mut components) = (Section::default(), Components::new());
        for section in applicable {
            self.add_defaults(&section.defaults, &namespace.scope)?;
            map.merge(section);
            for (name, value) in &section.components {
                match (value, components.iter_mut().find(|(known, _)| known == name)) {
                    (toml::Value::Boolean(false), _) => components.retain(|(known, _)| known != name),
                    (_, Some((_, tables))) => tables.push(read(value.clone()).map_err(within("component", name))?),
                    (_, None) => {
                        components.push((name.clone(), vec![read(value.clone()).map_err(within("component", name))?]))
                    }
                }
            }
        }
        Ok((map, components))
    }

    /// Whether a variant with this condition applies.
    fn holds(&self, condition: &Formula, namespace: &Namespace) -> bool {
        let mut condition = condition.clone();
        condition.namespace = namespace.clone();
        let keys = VariantBindings { config: self.config, defaults: &self.rules.defaults };
        self.variants == Variants::All || condition.evaluate(&keys).is_some_and(|value| is_true(&value))
    }

    fn add_defaults(&mut self, defaults: &Table, scope: &ConfigScope) -> Result<()> {
        for (key, value) in defaults {
            if let toml::Value::Table(inner) = value {
                self.add_defaults(inner, &scope.inner(key))?;
                continue;
            }
            let value =
                serde_json::to_value(value).map_err(|cause| err!(Checkpoint, "default {}: {cause}", quoted(key)))?;
            self.rules.defaults.set(&scope.key(key), value);
        }
        Ok(())
    }

    /// Adds the norms of `map`. Returns `[tensors]` entries for their weights and biases, where the map lists none.
    fn add_norms(&mut self, map: &Section, namespace: &Namespace) -> Result<Table> {
        let is_width =
            |rule: &AxisRule| rule.role == Some(Role::Embed) && rule.namespace.qualifier == namespace.qualifier;
        let width = self.rules.axes.iter().find(|(_, rule)| is_width(rule));
        let width = width.map_or(Role::Embed.name(), |(name, _)| &name[namespace.qualifier.len()..]);
        let (width, mut tensors) = (spelled(width), Table::new());
        for (name, value) in &map.norms {
            let mut norm: Norm = read(value.clone()).map_err(within("norm", name))?;
            let dims = norm.axes.clone().unwrap_or_else(|| vec![width.clone()]);
            for tensor in ["weight", "bias"].map(|ending| format!("{name}.{ending}")) {
                if !map.tensors.contains_key(&tensor) {
                    tensors.insert(tensor, dims.clone().into());
                }
            }
            if let Epsilon::Key(key) = &mut norm.epsilon {
                *key = namespace.scope.key(key);
            }
            self.rules.norms.push(Norm { name: namespace.axis(name), ..norm });
        }
        Ok(tensors)
    }

    /// Adds an invariant for each of a rule's `cases`. A layer keeps its tensors when it moves, so the config must
    /// still select the same case for it.
    fn add_cases(&mut self, rule: &TensorRule) {
        for (when, _) in &rule.cases {
            let per = rule.pattern.stack_axes().next().map(String::from);
            let reason = format!("the shapes of a layer's tensors depend on whether {when}");
            let invariant = Invariant { per, value: when.clone(), reason, refuses: true };
            if !self.rules.invariants.contains(&invariant) {
                self.rules.invariants.push(invariant);
            }
        }
    }

    /// Mounts one component. `tables` are its entries in each section, and `outer` and `prefixes` belong to the
    /// enclosing map.
    fn mount_component(
        &mut self,
        name: &str,
        mut tables: Vec<Table>,
        outer: &Namespace,
        prefixes: &[String],
    ) -> Result<()> {
        ensure!(is_name(name), Checkpoint, "this is not a valid component name; use only letters, digits and `_`");
        ensure!(self.depth < MAX_DEPTH, Checkpoint, "components are nested deeper than the limit, {MAX_DEPTH}");
        let mut mounting = Table::new();
        for table in &mut tables {
            mounting.extend(MOUNTING_KEYS.iter().filter_map(|&key| Some((key.to_owned(), table.remove(key)?))));
        }
        let component: Component = read(mounting.into())?;
        let scopes = || component.scope.0.iter().map(|key| outer.scope.inner(key));
        let scope = scopes().find(|scope| self.config.object(scope).is_some()).or_else(|| scopes().next());
        let namespace = Namespace {
            qualifier: if component.main { outer.qualifier.clone() } else { format!("{}.", outer.axis(name)) },
            scope: scope.unwrap_or_else(|| outer.scope.clone()),
        };
        let starts = component.under.unwrap_or_else(|| StringList(vec![String::new()])).0;
        let mut under = joined(prefixes, starts.iter().map(String::as_str));
        under.sort_by_key(|prefix| std::cmp::Reverse(prefix.len()));

        let mut sections = Sections::default();
        if let Some(default_type) = &component.model_type {
            // Older configs repeat the whole model's type in their sub-configs. That is not the component's type.
            let is_of_part =
                |candidate: &&str| outer.scope.outward().all(|scope| self.config.model_type(&scope) != Some(candidate));
            let stated = self.config.model_type(&namespace.scope).filter(is_of_part);
            if !sections.add_named(stated.unwrap_or(default_type))? {
                stated.ok_or_else(|| library::unknown(default_type))?;
                under.retain(|prefix| !prefixes.contains(prefix));
                self.rules.mounts.push(Mount { prefixes: under, copied: vec![String::new()], ..Mount::default() });
                self.unmapped.push(namespace.qualifier);
                return Ok(());
            }
        }
        tables.into_iter().try_for_each(|table| sections.add_inline(table))?;
        if namespace.qualifier.is_empty() {
            self.rules.main_scope = namespace.scope.clone();
        }
        self.depth += 1;
        self.mount(&sections.list, &namespace, &under)?;
        self.depth -= 1;
        Ok(())
    }

    /// Declares, as fixed, the axes of unmapped components that other rules refer to, so that those rules remain valid.
    fn declare_unmapped_axes(&mut self) {
        let dims = self.rules.tensors().flat_map(|rule| rule.dims.iter().flatten());
        let in_tensors = dims.flat_map(|factors| Factor::leaves(factors)).filter_map(Factor::axis);
        let in_settings = self.rules.settings.iter().flat_map(SettingRule::axes).map(String::as_str);
        let used: Vec<String> = in_tensors.chain(in_settings).map(String::from).collect();
        for axis in used {
            let Some(qualifier) = self.unmapped.iter().find(|qualifier| axis.starts_with(*qualifier)) else { continue };
            if self.rules.axis(&axis).is_none() {
                let namespace = Namespace { qualifier: qualifier.clone(), ..Namespace::default() };
                let fixed = Some("it belongs to a component whose model type has no axis map".into());
                self.rules.axes.push((axis, AxisRule { fixed, namespace, ..AxisRule::default() }));
            }
        }
    }
}
