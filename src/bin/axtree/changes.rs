//! Parsers for the arguments that change an axis.

use axtree::checkpoint::Change;

/// An axis's name, and what becomes of it.
pub type Named = (String, Change);

fn split<'a>(text: &'a str, example: &str) -> Result<(String, &'a str), String> {
    match text.rsplit_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim().into(), value.trim())),
        _ => Err(format!("expected an axis's name, `=` and a value, as in {example}")),
    }
}

fn number(text: &str) -> Result<usize, String> {
    let digits = text.trim().replace('_', "");
    match !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        true => {
            digits.parse().ok().filter(|&number| number < usize::MAX).ok_or_else(|| format!("{digits} is too large"))
        }
        false => Err(format!("`{}` is not a whole number", text.escape_debug())),
    }
}

fn positive(text: &str) -> Result<usize, String> {
    Some(number(text)?).filter(|&number| number > 0).ok_or_else(|| "it must be at least 1".into())
}

/// `NAME=SIZE`, `NAME=+N` or `NAME=-N`.
pub fn size(text: &str) -> Result<Named, String> {
    let (name, value) = split(text, "vocab=50304 or vocab=+3")?;
    let change = match (value.strip_prefix('+'), value.strip_prefix('-')) {
        (Some(more), _) => Change::Grow(number(more)?),
        (_, Some(fewer)) => Change::Shrink(number(fewer)?),
        _ => Change::To(positive(value)?),
    };
    Ok((name, change))
}

/// `NAME=N`.
pub fn multiple(text: &str) -> Result<Named, String> {
    let (name, value) = split(text, "vocab=64")?;
    Ok((name, Change::MultipleOf(positive(value)?)))
}

/// `NAME=0,2,4-7`, in which a range includes both its ends.
pub fn kept(text: &str) -> Result<Named, String> {
    let (name, value) = split(text, "layer=0,2,4-7")?;
    let run = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (number(first)?, number(last)?);
        if first <= last { Ok(first..last + 1) } else { Err(format!("the range {first}-{last} runs backwards")) }
    };
    Ok((name, Change::Keep(value.split(',').map(run).collect::<Result<_, _>>()?)))
}
