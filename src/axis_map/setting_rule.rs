//! A map's `[settings]`, which are config values that depend on an axis, and its `[invariants]`.

use serde::Deserialize;

use super::entry::{StringList, read};
use super::formula::{Formula, Namespace};
use crate::error::{Result, bail, ensure};
use crate::store::weights::stays_inside;

/// An entry of `[settings]`.
#[derive(Clone, Debug)]
pub(crate) struct SettingRule {
    /// The JSON file that contains the value, or `None` for the config.
    pub file: Option<String>,
    /// The full dotted key.
    pub key: String,
    pub when: Option<Formula>,
    pub kind: SettingKind,
}

/// How a setting depends on the axes. `docs/axis-maps.md` has the syntax of each kind.
#[derive(Clone, Debug)]
pub(crate) enum SettingKind {
    /// The value has an item for each entry of `axis`. If it is absent, `default` gives item `i`.
    Per {
        axis: String,
        default: Option<Formula>,
    },
    Indexes(Indexes),
    /// The value counts the first or last entries of `axis`, which are of a special kind.
    Count {
        axis: String,
        from_end: bool,
    },
    /// The value selects hidden states: the input of the stack `axis`, or the outputs of its layers.
    HiddenState {
        axis: String,
    },
    /// If the key is absent, the model uses this formula.
    Default(Formula),
    /// The model's effective value is this formula, whatever the config contains.
    Value(Formula),
    /// The value must equal this formula.
    Equals(Formula),
    /// The key is set to `value` whenever `axis` changes.
    Set {
        axis: String,
        value: Formula,
    },
}

impl SettingKind {
    /// Whether the value depends on which entries an axis keeps, and not only on how many.
    pub fn names_entries(&self) -> bool {
        matches!(self, Self::Per { .. } | Self::Indexes(_) | Self::Count { .. } | Self::HiddenState { .. })
    }
}

/// A setting that lists entries of an axis by number.
#[derive(Clone, Debug)]
pub(crate) struct Indexes {
    /// If there are several axes, each item is a list with one number for each axis.
    pub axes: Vec<String>,
    pub default: Option<Formula>,
    /// Whether a new or repeated entry is listed too if its template is listed.
    pub inherited: bool,
    /// Whether dropping a listed entry is an error.
    pub required: bool,
    /// The number of the first entry.
    pub from: i64,
}

/// An entry of `[settings]` as it is written in TOML.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingFields {
    file: Option<String>,
    when: Option<Formula>,
    per: Option<String>,
    indexes: Option<StringList>,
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
            "`inherited`, `required` and `from` can only be used together with `indexes`"
        );
        ensure!(fields.set.is_some() == fields.with.is_some(), Checkpoint, "`set` and `with` must be used together");
        ensure!(
            fields.indexes != Some(StringList::default()),
            Checkpoint,
            "`indexes` is empty; name at least one axis"
        );
        ensure!(
            file.as_deref().is_none_or(stays_inside),
            Checkpoint,
            "`file` is outside the model's folder; give a relative path inside it"
        );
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
                "a setting needs exactly one of `per`, `indexes`, `first`, `last`, `hidden_state`, `default`, \
                 `value`, `equals` and `set`"
            );
        };
        Ok(Self { key: if file.is_some() { key.into() } else { namespace.scope.key(key) }, file, when, kind })
    }

    /// The axes that the setting refers to directly, not counting those in its formulas.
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
    /// If set, each entry of this axis has its own value, and must still have it at its new position.
    pub per: Option<String>,
    pub value: Formula,
    pub reason: String,
    /// Whether a change is an error. Otherwise it is a warning.
    pub refuses: bool,
}

impl Invariant {
    pub(super) fn parse(value: toml::Value, namespace: &Namespace, rename: &impl Fn(&mut String)) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct InvariantFields {
            per: Option<String>,
            value: Formula,
            refuse: Option<String>,
            warn: Option<String>,
        }
        let InvariantFields { mut per, mut value, refuse, warn } = read(value)?;
        per.iter_mut().for_each(rename);
        value.namespace = namespace.clone();
        match (refuse, warn) {
            (Some(reason), None) => Ok(Self { per, value, reason, refuses: true }),
            (None, Some(reason)) => Ok(Self { per, value, reason, refuses: false }),
            _ => bail!(Checkpoint, "an invariant needs a reason, under exactly one of `refuse` or `warn`"),
        }
    }
}
