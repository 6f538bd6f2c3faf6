//! Parses formulas. Their syntax is a small subset of Python's expressions.

use serde_json::Value;

/// Limits the depth of the syntax tree, and so the stack space that parsing and evaluating need.
const MAX_TOKENS: usize = 256;
const PUNCTUATION: [&str; 17] =
    ["//", "==", "!=", "<=", ">=", "<", ">", "+", "-", "*", "/", "%", "(", ")", "[", "]", ","];
const KEYWORDS: [&str; 6] = ["if", "else", "or", "and", "not", "in"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Or,
    And,
    Equal,
    Less,
    AtMost,
    In,
    Add,
    Subtract,
    Multiply,
    /// Exact division. It has no value if there is a remainder.
    Divide,
    FloorDivide,
    Remainder,
    Min,
    Max,
    /// Indexing: `x[i]`.
    Item,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expression {
    Literal(Value),
    Name(String),
    List(Vec<Self>),
    Not(Box<Self>),
    Len(Box<Self>),
    Binary(Operator, Box<Self>, Box<Self>),
    If { condition: Box<Self>, then: Box<Self>, otherwise: Box<Self> },
}

#[derive(Debug)]
enum FormulaToken {
    /// An operator, a bracket or a keyword.
    Symbol(&'static str),
    Literal(Value),
    Name(String),
}

pub(crate) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_') && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

fn word(text: &str) -> FormulaToken {
    match (KEYWORDS.iter().find(|keyword| **keyword == text), text) {
        (Some(keyword), _) => FormulaToken::Symbol(keyword),
        (_, "true") => FormulaToken::Literal(true.into()),
        (_, "false") => FormulaToken::Literal(false.into()),
        (_, "null") => FormulaToken::Literal(Value::Null),
        _ => FormulaToken::Name(text.into()),
    }
}

/// Formats `name` for use in a formula, adding backticks if it would otherwise not parse as a name.
pub(crate) fn spelled(name: &str) -> String {
    let is_plain = name.split('.').all(is_name) && matches!(word(name), FormulaToken::Name(_));
    if is_plain { name.into() } else { format!("`{name}`") }
}

/// Splits `text` at the next unescaped `quote`, into the unescaped contents and the text after the quote.
fn until(quote: char, text: &str) -> Result<(String, &str), String> {
    let (mut inside, mut rest) = (String::new(), text.chars());
    while let Some(c) = rest.next() {
        match c {
            '\\' => inside.extend(rest.next()),
            _ if c == quote => return Ok((inside, rest.as_str())),
            _ => inside.push(c),
        }
    }
    Err(format!("the closing {quote} is missing"))
}

fn tokens(text: &str) -> Result<Vec<FormulaToken>, String> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let end = rest.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '.').unwrap_or(rest.len());
        let (token, after) = match (PUNCTUATION.iter().find(|sign| rest.starts_with(**sign)), first) {
            (Some(sign), _) => (FormulaToken::Symbol(sign), &rest[sign.len()..]),
            (_, '\'' | '"') => {
                until(first, &rest[1..]).map(|(text, after)| (FormulaToken::Literal(text.into()), after))?
            }
            (_, '`') => until(first, &rest[1..]).map(|(name, after)| (FormulaToken::Name(name), after))?,
            (_, '0'..='9') => {
                let digits = &rest[..end];
                let number = digits.parse::<u64>().map(Value::from).or_else(|_| digits.parse::<f64>().map(Value::from));
                (FormulaToken::Literal(number.map_err(|_| format!("`{digits}` is not a number"))?), &rest[end..])
            }
            _ if end > 0 => (word(&rest[..end]), &rest[end..]),
            _ => return Err(format!("unexpected character `{first}`")),
        };
        tokens.push(token);
        rest = after.trim_start();
    }
    if tokens.len() > MAX_TOKENS {
        Err(format!("it is too long: it has more than {MAX_TOKENS} tokens"))
    } else {
        Ok(tokens)
    }
}

type Parsed = Result<Expression, String>;

/// A recursive-descent parser, with one method for each level of precedence.
struct Parser {
    /// The remaining tokens in reverse order, so that the next one can be popped.
    remaining: Vec<FormulaToken>,
}

fn binary(operator: Operator, left: Expression, right: Expression) -> Expression {
    Expression::Binary(operator, left.into(), right.into())
}

impl Parser {
    /// Consumes the next token if it is `symbol`, and returns whether it was.
    fn take(&mut self, symbol: &str) -> bool {
        self.remaining.pop_if(|next| matches!(next, FormulaToken::Symbol(found) if *found == symbol)).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.take(symbol) { Ok(()) } else { Err(format!("`{symbol}` is missing")) }
    }

    fn conditional(&mut self) -> Parsed {
        let then = self.disjunction()?;
        if !self.take("if") {
            return Ok(then);
        }
        let condition = self.disjunction()?.into();
        self.expect("else")?;
        Ok(Expression::If { condition, then: then.into(), otherwise: self.conditional()?.into() })
    }

    /// Parses operands that are separated by any of `operators`, associating to the left.
    fn chain(&mut self, operators: &[(&str, Operator)], operand: fn(&mut Self) -> Parsed) -> Parsed {
        let mut left = operand(self)?;
        while let Some(&(_, operator)) = operators.iter().find(|(symbol, _)| self.take(symbol)) {
            left = binary(operator, left, operand(self)?);
        }
        Ok(left)
    }

    fn disjunction(&mut self) -> Parsed {
        self.chain(&[("or", Operator::Or)], |parser| parser.chain(&[("and", Operator::And)], Self::comparison))
    }

    fn comparison(&mut self) -> Parsed {
        if self.take("not") {
            return Ok(Expression::Not(self.comparison()?.into()));
        }
        let left = self.sum()?;
        let symbols = ["==", "!=", "<", ">", "<=", ">=", "in", "not"];
        let Some(symbol) = symbols.into_iter().find(|symbol| self.take(symbol)) else { return Ok(left) };
        if symbol == "not" {
            self.expect("in")?;
        }
        let right = self.sum()?;
        Ok(match symbol {
            "==" => binary(Operator::Equal, left, right),
            "!=" => Expression::Not(binary(Operator::Equal, left, right).into()),
            "<" => binary(Operator::Less, left, right),
            ">" => binary(Operator::Less, right, left),
            "<=" => binary(Operator::AtMost, left, right),
            ">=" => binary(Operator::AtMost, right, left),
            "in" => binary(Operator::In, left, right),
            _ => Expression::Not(binary(Operator::In, left, right).into()),
        })
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&[("+", Operator::Add), ("-", Operator::Subtract)], Self::product)
    }

    fn product(&mut self) -> Parsed {
        use Operator::{Divide, FloorDivide, Multiply, Remainder};
        self.chain(&[("*", Multiply), ("/", Divide), ("//", FloorDivide), ("%", Remainder)], Self::operand)
    }

    fn operand(&mut self) -> Parsed {
        let mut operand = match self.remaining.pop() {
            Some(FormulaToken::Symbol("-")) => {
                return Ok(binary(Operator::Subtract, Expression::Literal(0.into()), self.operand()?));
            }
            Some(FormulaToken::Symbol("(")) => self.conditional().and_then(|inner| self.expect(")").map(|()| inner))?,
            Some(FormulaToken::Symbol("[")) => Expression::List(self.items("]")?),
            Some(FormulaToken::Literal(value)) => Expression::Literal(value),
            Some(FormulaToken::Name(name)) if self.take("(") => self.call(&name)?,
            Some(FormulaToken::Name(name)) => Expression::Name(name),
            Some(FormulaToken::Symbol(symbol)) => {
                return Err(format!("expected a number or a name, but found `{symbol}`"));
            }
            None => return Err("expected a number or a name, but the formula ends".into()),
        };
        while self.take("[") {
            operand = binary(Operator::Item, operand, self.conditional()?);
            self.expect("]")?;
        }
        Ok(operand)
    }

    fn call(&mut self, function: &str) -> Parsed {
        match (function, &self.items(")")?[..]) {
            ("len", [list]) => Ok(Expression::Len(list.clone().into())),
            ("min", [a, b]) => Ok(binary(Operator::Min, a.clone(), b.clone())),
            ("max", [a, b]) => Ok(binary(Operator::Max, a.clone(), b.clone())),
            _ => Err(format!("cannot call `{function}` like this; the functions are len(x), min(a, b) and max(a, b)")),
        }
    }

    fn items(&mut self, end: &str) -> Result<Vec<Expression>, String> {
        let mut items = Vec::new();
        while !self.take(end) {
            items.push(self.conditional()?);
            if !self.take(",") {
                return self.expect(end).map(|()| items);
            }
        }
        Ok(items)
    }
}

impl Expression {
    pub fn parse(text: &str) -> Parsed {
        let mut parser = Parser { remaining: tokens(text)?.into_iter().rev().collect() };
        let expression = parser.conditional()?;
        if parser.remaining.is_empty() {
            Ok(expression)
        } else {
            Err("there is extra text after the end of the expression".into())
        }
    }

    /// The names that the expression uses, from left to right.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Name(name) => vec![name],
            Self::List(items) => items.iter().flat_map(Self::names).collect(),
            Self::Not(inner) | Self::Len(inner) => inner.names(),
            Self::Binary(_, left, right) => [left.names(), right.names()].concat(),
            Self::If { condition, then, otherwise } => [then.names(), condition.names(), otherwise.names()].concat(),
        }
    }
}
