//! Sizes that follow from others: `4 * embed`.

use std::fmt;

use serde::Deserialize;

/// A number or a name, or two of them with `+`, `-`, `*` or `/` between.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Formula {
    left: String,
    rest: Option<(char, String)>,
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_') && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl TryFrom<toml::Value> for Formula {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        let formula = match text.char_indices().find(|found| "+-*/".contains(found.1)) {
            Some((at, sign)) => {
                Self { left: text[..at].trim().into(), rest: Some((sign, text[at + 1..].trim().into())) }
            }
            None => Self { left: text.trim().into(), rest: None },
        };
        let well_formed = formula.terms().all(|term| is_name(term) || term.parse::<usize>().is_ok());
        match well_formed {
            true => Ok(formula),
            false => Err(format!("`{text}` is not a number, a name, or one operation on two such as `4 * embed`")),
        }
    }
}

impl Formula {
    pub fn terms(&self) -> impl Iterator<Item = &str> {
        [&self.left].into_iter().chain(self.rest.as_ref().map(|rest| &rest.1)).map(String::as_str)
    }

    /// The value, if all names are `known` and it is a whole number.
    pub fn value(&self, known: impl Fn(&str) -> Option<usize>) -> Option<usize> {
        let term = |term: &str| term.parse().ok().or_else(|| known(term));
        let left: usize = term(&self.left)?;
        let Some((sign, right)) = &self.rest else { return Some(left) };
        let right = term(right)?;
        match sign {
            '+' => left.checked_add(right),
            '-' => left.checked_sub(right),
            '*' => left.checked_mul(right),
            _ => left.checked_div(right).filter(|_| left.is_multiple_of(right)),
        }
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.left)?;
        self.rest.iter().try_for_each(|(sign, right)| write!(f, " {sign} {right}"))
    }
}
