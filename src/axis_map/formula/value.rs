//! Applies formula operators to JSON values. The rules follow Python, since transformers reads the same configs in
//! Python.

use serde_json::Value;

use super::syntax::Operator;

/// Above this, an f64 cannot represent every integer.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// Python's truthiness.
pub(crate) fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(table) => !table.is_empty(),
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_bool().map(f64::from)).or_else(|| value.as_str()?.parse().ok())
}

/// Whether two values are equal. Numbers compare by value, so `1`, `1.0`, `true` and `"1"` all equal `1`.
pub(crate) fn is_equal(a: &Value, b: &Value) -> bool {
    a == b || (!(a.is_string() && b.is_string()) && number(a).is_some() && number(a) == number(b))
}

/// The items of a list, or the characters of a string.
pub(crate) fn items(value: &Value) -> Option<Vec<Value>> {
    value.as_array().cloned().or_else(|| Some(value.as_str()?.chars().map(|c| c.to_string().into()).collect()))
}

pub(super) fn apply(operator: Operator, left: &Value, right: &Value) -> Option<Value> {
    let numbers = || number(left).zip(number(right));
    let result = match operator {
        Operator::Or => return Some(if is_true(left) { left } else { right }.clone()),
        Operator::And => return Some(if is_true(left) { right } else { left }.clone()),
        Operator::Equal => return Some(is_equal(left, right).into()),
        Operator::In => return contains(right, left).map(Value::from),
        Operator::Item => return item(left, right),
        Operator::Less => return numbers().map(|(a, b)| (a < b).into()),
        Operator::AtMost => return numbers().map(|(a, b)| (a <= b).into()),
        Operator::Add => numbers().map(|(a, b)| a + b),
        Operator::Subtract => numbers().map(|(a, b)| a - b),
        Operator::Multiply => numbers().map(|(a, b)| a * b),
        Operator::Divide => numbers().map(|(a, b)| a / b).filter(|quotient| quotient.fract() == 0.0),
        Operator::FloorDivide => numbers().map(|(a, b)| (a / b).floor()),
        Operator::Remainder => numbers().map(|(a, b)| a - b * (a / b).floor()),
        Operator::Min => numbers().map(|(a, b)| a.min(b)),
        Operator::Max => numbers().map(|(a, b)| a.max(b)),
    };
    let result = result.filter(|result| result.abs() < MAX_EXACT)?;
    Some(if result.fract() == 0.0 { (result as i64).into() } else { result.into() })
}

fn contains(container: &Value, member: &Value) -> Option<bool> {
    match container {
        Value::Null => Some(false),
        Value::Array(items) => Some(items.iter().any(|item| is_equal(item, member))),
        Value::String(text) => Some(text.contains(member.as_str()?)),
        Value::Object(table) => Some(table.keys().any(|key| is_equal(&key.as_str().into(), member))),
        Value::Bool(_) | Value::Number(_) => None,
    }
}

fn item(container: &Value, index: &Value) -> Option<Value> {
    if let Value::Object(table) = container {
        let found = table.iter().find(|(key, _)| is_equal(&key.as_str().into(), index));
        return Some(found.map_or(Value::Null, |(_, value)| value.clone()));
    }
    let (items, index) = (items(container)?, index.as_i64()?);
    let from_start = if index < 0 { index + items.len() as i64 } else { index };
    items.into_iter().nth(from_start.try_into().ok()?)
}
