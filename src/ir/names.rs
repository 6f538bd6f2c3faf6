//! The names of the primitives. Tests use them to check that every primitive has a test case.

use std::collections::BTreeSet;

use strum::VariantNames;

use super::linalg::Linalg;
use super::primitive::{Binary, Compare, Control, Graph, Primitive, Reduction, ScatterMode, Unary};
use super::window::Pooling;

/// The primitives that cover a family of operations, each with the names of its operations.
const FAMILIES: [(&str, &[&str]); 8] = [
    ("Unary", Unary::VARIANTS),
    ("Binary", Binary::VARIANTS),
    ("Compare", Compare::VARIANTS),
    ("Reduce", Reduction::VARIANTS),
    ("Scatter", ScatterMode::VARIANTS),
    ("Linalg", Linalg::VARIANTS),
    ("Pool", Pooling::VARIANTS),
    ("Control", Control::VARIANTS),
];

/// The name of every primitive that is lowered, such as `Gather` or `Unary(Exp)`.
pub fn all_primitives() -> Vec<String> {
    let names = |name: &&str| match FAMILIES.iter().find(|(family, _)| family == name) {
        Some((_, members)) => members.iter().map(|member| format!("{name}({member})")).collect(),
        None => vec![name.to_string()],
    };
    Primitive::VARIANTS.iter().filter(|name| **name != "Effect").flat_map(names).collect()
}

impl Primitive {
    fn name(&self) -> String {
        let (name, member): (&str, &str) = (self.into(), self.member());
        if name == member { name.into() } else { format!("{name}({member})") }
    }

    /// The name of the operation within its family, such as `Exp`. For a primitive without a family, its variant's
    /// name.
    pub fn member(&self) -> &'static str {
        match self {
            Self::Unary(op) => op.into(),
            Self::Binary(op) => op.into(),
            Self::Compare(op) => op.into(),
            Self::Reduce(op, _) => op.into(),
            Self::Scatter(_, mode) => mode.into(),
            Self::Linalg(op, _) => op.into(),
            Self::Pool(op, _) => op.into(),
            Self::Control(control) => control.into(),
            _ => self.into(),
        }
    }
}

impl Graph {
    /// The sorted, distinct names of the primitives in this graph and its subgraphs.
    pub fn primitive_names(&self) -> Vec<String> {
        let mut names = BTreeSet::new();
        self.for_each_equation(&mut |_, equation| names.extend([equation.primitive.name()]));
        names.into_iter().collect()
    }
}
