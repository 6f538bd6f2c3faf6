//! What a map says about config values that depend on an axis, and about what a resize must not change.

use serde::Deserialize;

use super::entry::{Texts, read};
use super::formula::{Formula, Namespace};
use crate::error::{Result, bail, ensure};
use crate::store::weights::stays_inside;

/// An entry of `[settings]`.
#[derive(Clone, Debug)]
pub(crate) struct SettingRule {
    /// The side file that has it, if the config does not.
    pub file: Option<String>,
    /// Its whole key.
    pub key: String,
    pub when: Option<Formula>,
    pub kind: SettingKind,
}

#[derive(Clone, Debug)]
pub(crate) enum SettingKind {
    /// It has an item for each entry of `axis`. Where it is absent, `default` gives item `i`.
    Per {
        axis: String,
        default: Option<Formula>,
    },
    Indexes(Indexes),
    /// It counts the entries at one end of `axis` that are of one kind.
    Count {
        axis: String,
        from_end: bool,
    },
    /// It picks among the input and the outputs of the layers of `axis`.
    HiddenState {
        axis: String,
    },
    /// While it is absent, it is taken to be this.
    Default(Formula),
    /// This is its value in effect, whatever is written.
    Value(Formula),
    /// It equals this.
    Equals(Formula),
    /// It becomes `value` whenever `axis` changes.
    Set {
        axis: String,
        value: Formula,
    },
}

impl SettingKind {
    /// Whether the value goes by which entries an axis keeps, and not only by how many.
    pub fn names_entries(&self) -> bool {
        matches!(self, Self::Per { .. } | Self::Indexes(_) | Self::Count { .. } | Self::HiddenState { .. })
    }
}

/// A setting that names entries by their numbers.
#[derive(Clone, Debug)]
pub(crate) struct Indexes {
    /// With several, each item is a list with a number for each.
    pub axes: Vec<String>,
    pub default: Option<Formula>,
    /// Whether a new or repeated entry is named if its model is.
    pub inherited: bool,
    /// Whether the entries that it names must be kept.
    pub required: bool,
    /// The number of the first entry.
    pub from: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingFields {
    file: Option<String>,
    when: Option<Formula>,
    per: Option<String>,
    indexes: Option<Texts>,
    first: Option<String>,
    last: Option<String>,
    hidden_state: Option<String>,
    value: Option<Formula>,
    equals: Option<Formula>,
    set: Option<Formula>,
    with: Option<String>,
    default: Option<Formula>,
    inherited: Option<bool>,
    required: Option<bool>,
    from: Option<u16>,
}

impl SettingRule {
    pub(super) fn parse(
        key: &str,
        value: toml::Value,
        namespace: &Namespace,
        rename: &impl Fn(&mut String),
    ) -> Result<Self> {
        let mut fields: SettingFields = read(value)?;
        let formulas = [&mut fields.when, &mut fields.value, &mut fields.equals, &mut fields.set, &mut fields.default];
        formulas.into_iter().flatten().for_each(|formula| formula.namespace = namespace.clone());
        let axes = [&mut fields.per, &mut fields.first, &mut fields.last, &mut fields.hidden_state, &mut fields.with];
        axes.into_iter().flatten().chain(fields.indexes.iter_mut().flat_map(|axes| &mut axes.0)).for_each(rename);

        let SettingFields { file, when, mut default, inherited, required, from, .. } = fields;
        let has_options = inherited.is_some() || required.is_some() || from.is_some();
        ensure!(
            fields.indexes.is_some() || !has_options,
            Checkpoint,
            "`inherited`, `required` and `from` go with `indexes`"
        );
        ensure!(fields.set.is_some() == fields.with.is_some(), Checkpoint, "`set` and `with` go together");
        ensure!(fields.indexes != Some(Texts::default()), Checkpoint, "`indexes` names no axis");
        ensure!(file.as_deref().is_none_or(stays_inside), Checkpoint, "its `file` is outside the model's folder");
        let kinds = [
            fields.per.map(|axis| SettingKind::Per { axis, default: default.take() }),
            fields.indexes.map(|axes| {
                SettingKind::Indexes(Indexes {
                    axes: axes.0,
                    default: default.take(),
                    inherited: inherited.unwrap_or(true),
                    required: required.unwrap_or(false),
                    from: from.map_or(0, i64::from),
                })
            }),
            fields.first.map(|axis| SettingKind::Count { axis, from_end: false }),
            fields.last.map(|axis| SettingKind::Count { axis, from_end: true }),
            fields.hidden_state.map(|axis| SettingKind::HiddenState { axis }),
            fields.value.map(SettingKind::Value),
            fields.equals.map(SettingKind::Equals),
            fields.with.zip(fields.set).map(|(axis, value)| SettingKind::Set { axis, value }),
            default.map(SettingKind::Default),
        ];
        let mut kinds = kinds.into_iter().flatten();
        let (Some(kind), None) = (kinds.next(), kinds.next()) else {
            bail!(
                Checkpoint,
                "it needs exactly one of `per`, `indexes`, `first`, `last`, `hidden_state`, `default`, `value`, \
                 `equals` and `set`"
            );
        };
        Ok(Self { key: if file.is_some() { key.into() } else { namespace.scope.key(key) }, file, when, kind })
    }

    /// The axes that it names outside formulas.
    pub fn axes(&self) -> &[String] {
        match &self.kind {
            SettingKind::Per { axis, .. }
            | SettingKind::Count { axis, .. }
            | SettingKind::HiddenState { axis }
            | SettingKind::Set { axis, .. } => std::slice::from_ref(axis),
            SettingKind::Indexes(indexes) => &indexes.axes,
            SettingKind::Default(_) | SettingKind::Value(_) | SettingKind::Equals(_) => &[],
        }
    }
}

/// An entry of `[invariants]`: a value that must be the same before and after a resize.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Invariant {
    /// The axis whose every entry has a value of its own, which must move with it.
    pub per: Option<String>,
    pub value: Formula,
    pub reason: String,
    /// Whether a change is refused, and not only warned of.
    pub refuses: bool,
}

impl Invariant {
    pub(super) fn parse(value: toml::Value, namespace: &Namespace, rename: &impl Fn(&mut String)) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct SettingRuleFields {
            per: Option<String>,
            value: Formula,
            refuse: Option<String>,
            warn: Option<String>,
        }
        let SettingRuleFields { mut per, mut value, refuse, warn } = read(value)?;
        per.iter_mut().for_each(rename);
        value.namespace = namespace.clone();
        match (refuse, warn) {
            (Some(reason), None) => Ok(Self { per, value, reason, refuses: true }),
            (None, Some(reason)) => Ok(Self { per, value, reason, refuses: false }),
            _ => bail!(Checkpoint, "it needs a reason, under either `refuse` or `warn`"),
        }
    }
}
