//! Parses a map's text into sections, follows `extends`, and merges sections.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Table, Value};

use super::entry::{StringList, malformed, read};
use super::formula::Formula;
use super::{format1, library};
use crate::error::{Result, ensure, err};
use crate::store::format::check_format;
use crate::store::text::quoted;

/// The newest format of axis maps.
pub(super) const FORMAT: u64 = 2;

/// The most names that the `{a,b}` choices in one name may expand to.
const MAX_CHOICES: usize = 4096;

/// The entries of one file, or of one of its variants. Later sections are merged over earlier ones.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Section {
    /// The condition of a variant.
    pub when: Option<Formula>,
    pub prefixes: Option<Vec<String>>,
    /// Every file sets this, if only to an empty list, so that it is never inherited.
    pub widens: Option<Vec<String>>,
    pub aliases: BTreeMap<String, String>,
    pub copied: Vec<String>,
    pub defaults: Table,
    pub axes: Table,
    pub tensors: Table,
    pub norms: Table,
    pub settings: Table,
    pub invariants: Table,
    pub components: Table,
    /// Set for format 1, in which an axis replaces an inherited one instead of being merged into it.
    #[serde(skip)]
    replaces_axes: bool,
}

/// Collects a map's sections, preceded by those of the maps that it extends.
#[derive(Default)]
pub(super) struct Sections {
    pub list: Vec<Section>,
    /// The names of the maps that have been added completely.
    added: Vec<String>,
    /// The names of the maps that are being read, outermost first.
    open: Vec<String>,
}

impl Sections {
    /// Adds the map called `name`, and returns whether it exists.
    pub fn add_named(&mut self, name: &str) -> Result<bool> {
        if self.added.iter().any(|added| added == name) {
            return Ok(true);
        }
        // A user's map may extend the built-in map of the same name.
        let times_open = self.open.iter().filter(|open| *open == name).count();
        let text = if times_open == 0 { library::text(name)? } else { library::built_in(name) };
        ensure!(times_open == 0 || (times_open == 1 && text.is_some()), Checkpoint, "{} extends itself", quoted(name));
        let Some(text) = text else { return Ok(false) };
        self.open.push(name.into());
        self.add_text(&text).map_err(|error| error.context(format_args!("the axis map {}", quoted(name))))?;
        self.added.extend(self.open.pop());
        Ok(true)
    }

    pub fn add_text(&mut self, text: &str) -> Result<()> {
        let mut table: Table = text.parse().map_err(|cause: toml::de::Error| {
            let before = &text.as_bytes()[..cause.span().map_or(0, |span| span.start.min(text.len()))];
            malformed(cause).context(format_args!("line {}", before.split(|&byte| byte == b'\n').count()))
        })?;
        // Check the format first, since a newer one may have keys that we do not know.
        let format = table.remove("format").and_then(|format| format.as_integer()?.try_into().ok());
        let format = format
            .ok_or_else(|| err!(Checkpoint, "expected `format = 2` or `format = 1` at the top of the axis map"))?;
        check_format(format, FORMAT)?;
        let mut table = if format == 1 { format1::translate(table)? } else { table };
        table.entry("widens").or_insert(Value::Array(Vec::new()));
        self.add_table(table, format == 1)
    }

    /// Adds the entries that are written directly in a `[components]` table.
    pub fn add_inline(&mut self, table: Table) -> Result<()> {
        self.add_table(table, false)
    }

    fn add_table(&mut self, mut table: Table, replaces_axes: bool) -> Result<()> {
        for name in table.remove("extends").map(read::<StringList>).transpose()?.unwrap_or_default().0 {
            if !self.add_named(&name)? {
                return Err(library::unknown(&name));
            }
        }
        let variants: Option<Vec<Value>> = table.remove("variants").map(read).transpose()?;
        if variants.as_ref().is_some_and(Vec::is_empty) {
            self.list.retain(|inherited| inherited.when.is_none());
        }
        let section = Section::read(table.into())?;
        ensure!(
            section.when.is_none(),
            Checkpoint,
            "`when` is not allowed at the top level; it belongs in one of the `[[variants]]`"
        );
        self.list.push(Section { replaces_axes, ..section });
        for (number, variant) in (1..).zip(variants.unwrap_or_default()) {
            let variant = Section::read(variant).map_err(|error| error.context(format_args!("variant {number}")))?;
            ensure!(
                variant.when.is_some(),
                Checkpoint,
                "variant {number} has no `when`; give it the condition under which it applies"
            );
            self.list.push(variant);
        }
        Ok(())
    }
}

impl Section {
    /// Deserializes a section, and expands the `{a,b}` choices in its tensor and norm names.
    fn read(value: Value) -> Result<Self> {
        let mut section: Self = read(value)?;
        for table in [&mut section.tensors, &mut section.norms] {
            for (name, value) in std::mem::take(table) {
                table.extend(expand(&name)?.into_iter().map(|name| (name, value.clone())));
            }
        }
        Ok(section)
    }

    /// Merges a later section into this one, except for its defaults and components, which the resolver handles.
    pub fn merge(&mut self, later: &Self) {
        self.prefixes = later.prefixes.clone().or(self.prefixes.take());
        self.widens = later.widens.clone().or(self.widens.take());
        self.aliases.extend(later.aliases.clone());
        self.copied.extend(later.copied.iter().cloned());
        for (name, axis) in &later.axes {
            match (self.axes.get_mut(name), axis) {
                (Some(Value::Table(inherited)), Value::Table(fields)) if !later.replaces_axes => {
                    overlay(inherited, fields)
                }
                (_, Value::Table(fields)) => {
                    let mut whole = Table::new();
                    overlay(&mut whole, fields);
                    self.axes.insert(name.clone(), whole.into());
                }
                _ => overlay(&mut self.axes, &Table::from_iter([(name.clone(), axis.clone())])),
            }
        }
        overlay(&mut self.tensors, &later.tensors);
        overlay(&mut self.norms, &later.norms);
        overlay(&mut self.settings, &later.settings);
        overlay(&mut self.invariants, &later.invariants);
    }
}

/// Copies the entries of `later` into `table`. An entry that is `false` removes the key instead.
fn overlay(table: &mut Table, later: &Table) {
    table.extend(later.clone());
    table.retain(|_, value| value.as_bool() != Some(false));
}

/// Expands the choices in a name, so that `{k,v}_proj` gives `k_proj` and `v_proj`.
fn expand(name: &str) -> Result<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], name);
    while !rest.is_empty() {
        let group = rest.strip_prefix('{').and_then(|after| after.split_once('}'));
        let choices: Vec<&str>;
        (choices, rest) = match group.filter(|(inside, _)| inside.contains(',') && !inside.contains('{')) {
            Some((inside, after)) => (inside.split(',').map(str::trim).collect(), after),
            None => {
                // A doubled brace is a literal brace, and does not start a choice.
                let start = if rest.starts_with("{{") { 2 } else { usize::from(rest.starts_with('{')) };
                let (plain, after) = rest.split_at(rest[start..].find('{').map_or(rest.len(), |at| start + at));
                (vec![plain], after)
            }
        };
        ensure!(
            names.len() * choices.len() <= MAX_CHOICES,
            Checkpoint,
            "{} expands to more than {MAX_CHOICES} names; split it into several entries",
            quoted(name)
        );
        names = names.iter().flat_map(|start| choices.iter().map(move |choice| format!("{start}{choice}"))).collect();
    }
    Ok(names)
}
